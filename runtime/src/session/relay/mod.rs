//! A session that another node owns. Its handle leads to a task that passes commands to the owner, and
//! puts what comes back into the client's outbox. So connections are written once, for both cases, and
//! a client that lags reads the store as it would at the owner.

mod serve;
mod wire;

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use wire::{Ask, Nudge, Tell, Wire};

use super::{Acl, COMMANDS, Command, Event, Handle, Response, Sessions, Snapshot, Ticket};
use crate::cluster::Traffic;
use crate::connection::{Outbox, Reply};
use crate::journal::Page;
use crate::{Error, NodeId, Reason, Result, SessionId};

const RETRY: Duration = Duration::from_millis(200);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

type Inbox = mpsc::Receiver<Box<Command>>;

struct Relay {
    session: SessionId,
    acl: Arc<Acl>,
    /// A handle serves one caller.
    outbox: Option<Arc<Outbox>>,
    replies: HashMap<Ticket, Reply>,
    /// The owner answers these in order.
    looks: VecDeque<oneshot::Sender<Snapshot>>,
    errands: VecDeque<oneshot::Sender<Result<()>>>,
}

pub(super) fn open(
    all: &Arc<Sessions>,
    node: NodeId,
    id: SessionId,
    acl: Arc<Acl>,
    agent: &str,
) -> Handle {
    let (commands, inbox) = mpsc::channel(COMMANDS);
    let mut handle = Handle::new(id, agent.into(), acl.clone(), commands);
    handle.elsewhere = Some(node);
    let relay = Relay {
        session: id,
        acl,
        outbox: None,
        replies: HashMap::new(),
        looks: VecDeque::new(),
        errands: VecDeque::new(),
    };
    all.tasks.spawn(relay.run(all.clone(), node, inbox));
    handle
}

impl Relay {
    async fn run(mut self, all: Arc<Sessions>, node: NodeId, mut inbox: Inbox) {
        // Many a handle is only looked at, and needs no stream.
        let Some(Some(first)) = all.stop.run_until_cancelled(inbox.recv()).await else { return };
        let mut first = Some(*first);
        let relaying = async {
            let (mut wire, node) = connect(&all, node, self.session).await?;
            let cluster = all.cluster.as_ref().expect("only a cluster has relays");
            tokio::select! {
                carried = self.carry(&mut wire, first.take(), &mut inbox) => carried.map_err(|_| moved()),
                () = cluster.until_gone(node) => Err(moved()),
            }
        };
        let Err(error) =
            all.stop.run_until_cancelled(Box::pin(relaying)).await.unwrap_or_else(|| Err(moved()))
        else {
            return;
        };
        inbox.close();
        for command in first
            .into_iter()
            .chain(std::iter::from_fn(|| inbox.try_recv().ok().map(|command| *command)))
        {
            self.note(command);
        }
        self.errands.drain(..).for_each(|waiter| drop(waiter.send(Err(error.clone()))));
        let is_waited_for = !self.replies.is_empty();
        self.replies.drain().for_each(|(_, reply)| reply.send(Response::Error(error.clone())));
        match self.outbox {
            Some(outbox) if error.reason == Reason::SessionNotFound => outbox.forget(self.session),
            // As at a restart, the client connects again and loads what it has missed.
            Some(outbox) if is_waited_for || outbox.attached(self.session).is_some() => {
                outbox.end()
            }
            _ => {}
        }
    }

    async fn carry(
        &mut self,
        wire: &mut Wire,
        first: Option<Command>,
        inbox: &mut Inbox,
    ) -> io::Result<()> {
        let mut command = first;
        while let Some(ask) = command.and_then(|command| self.note(command)) {
            wire.writer.send(&ask, &[]).await?;
            command = loop {
                tokio::select! {
                    told = wire.reader.receive() => self.obey(told?),
                    command = inbox.recv() => break command.map(|command| *command),
                }
            };
        }
        timeout(CLOSE_TIMEOUT, wire.close()).await.ok();
        Ok(())
    }

    /// Unset if the client has left.
    fn note(&mut self, command: Command) -> Option<Ask> {
        Some(match command {
            Command::Request(reply, request) => {
                let (ticket, outbox) = (reply.ticket(), self.outbox.insert(reply.outbox().clone()));
                self.replies.insert(ticket, reply);
                Ask::Request {
                    bearer: outbox.caller.bearer(),
                    origin: outbox.origin,
                    ticket,
                    request,
                }
            }
            Command::Event(event, actor) => Ask::Nudge(
                actor,
                match event {
                    Event::Withdraw(ticket) => Nudge::Withdraw(ticket),
                    Event::Notify(frame) => Nudge::Notify(frame),
                    Event::Answer { question, frame, subject } => {
                        Nudge::Answer { question, frame, subject }
                    }
                    _ => Nudge::Cancel,
                },
            ),
            Command::Look(sender) => {
                self.looks.push_back(sender);
                Ask::Look
            }
            Command::Errand(errand, audit, waiter) => {
                self.errands.push_back(waiter);
                Ask::Errand(errand, audit)
            }
            Command::Detach(_) | Command::Measured(_) => return None,
        })
    }

    fn obey(&mut self, (told, body): (Tell, Vec<u8>)) {
        match (told, &self.outbox) {
            (Tell::Page { first, head }, Some(outbox)) => {
                _ = outbox.push_page(self.session, &Arc::new(Page { first, head, lines: body }))
            }
            (Tell::Span(span), Some(outbox)) => outbox.push_spans(self.session, [span]),
            (Tell::Response(ticket), _) => self
                .replies
                .remove(&ticket)
                .into_iter()
                .for_each(|reply| reply.send(Response::from_line(&body))),
            (Tell::Seen(seen), _) => self
                .looks
                .pop_front()
                .zip(seen)
                .into_iter()
                .for_each(|(sender, seen)| _ = sender.send(*seen)),
            (Tell::Done(outcome), _) => {
                drop(self.errands.pop_front().map(|waiter| waiter.send(outcome)))
            }
            (Tell::Grants(grants), _) => self.acl.replace(grants),
            (Tell::Expelled, Some(outbox)) => outbox.expel(self.session),
            (Tell::Erased, Some(outbox)) => outbox.forget(self.session),
            _ => {}
        }
    }
}

/// The owner may have died, and by the time that the others know, this node may be the owner itself.
async fn connect(
    all: &Arc<Sessions>,
    mut node: NodeId,
    session: SessionId,
) -> Result<(Wire, NodeId)> {
    let cluster = all.cluster.as_ref().expect("only a cluster has relays");
    let deadline = cluster.takeover_deadline();
    loop {
        let greeting = async {
            let mut wire = Wire::new(cluster.dial(node, Traffic::Relay).await.ok()??);
            wire.writer.send(&session, &[]).await.ok()?;
            matches!(wire.reader.receive().await, Ok((Tell::Welcome, _))).then_some(wire)
        };
        let welcomed = tokio::select! {
            wire = timeout_at(deadline, greeting) => wire.ok().flatten(),
            () = cluster.until_gone(node) => None,
        };
        if let Some(wire) = welcomed {
            return Ok((wire, node));
        }
        if Instant::now() > deadline {
            return Err(Error::at_capacity("the node that has this session does not answer"));
        }
        sleep(RETRY).await;
        node = reach(all.clone(), session).await?.elsewhere.unwrap_or(cluster.node());
    }
}

/// It is boxed, since reaching a session may open a relay.
fn reach(
    all: Arc<Sessions>,
    session: SessionId,
) -> futures_util::future::BoxFuture<'static, Result<Handle>> {
    Box::pin(
        async move { all.reach(session, |_| true).await?.ok_or_else(Error::session_not_found) },
    )
}

fn moved() -> Error {
    Reason::ShuttingDown.because(
        "the session is moving to another node, and goes on there; connect again and load it",
    )
}
