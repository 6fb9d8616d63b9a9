//! The task of one live session. It feeds events to the machine, stores each step, and only then
//! acts on it, so whatever a client or the agent has seen is stored.

mod books;
mod command;
mod feed;
mod keep;
mod load;
mod perform;
mod persist;
mod prepare;
mod webhooks;

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use books::Books;
use feed::Wake;
use keep::Keeper;
pub(super) use load::Beginning;

use super::machine::{Action, Checkpoint, Event, Machine, Prepared, Request, Response, Ticket};
use super::{Acl, Command, Errand, LINGER, Sessions};
use crate::agent::Agent;
use crate::cluster::Lease;
use crate::connection::{Outbox, Reply};
use crate::journal::State;
use crate::ledger::Line;
use crate::sandbox::{Folder, Signal};
use crate::settings::AgentSpec;
use crate::store::Summary;
use crate::tenant::{Place, Terms};
use crate::{Account, Error, Reason, Result, SessionId};

/// The audit's name for a deletion.
pub(crate) const DELETE: &str = "session.delete";

/// When some node tries again to go on with a session that this one could not open.
const RETRY_UNREADABLE: Duration = Duration::from_secs(5);

type Inbox = mpsc::Receiver<Box<Command>>;
/// An agent, with its place among the tenant's active sessions.
type Acquired = Result<(Agent, Place)>;
type Waiter = oneshot::Sender<Result<()>>;

pub(super) struct Driver {
    all: Arc<Sessions>,
    acl: Arc<Acl>,
    account: Arc<Account>,
    /// The agent as it is configured, or as it was when the running one started.
    spec: Arc<AgentSpec>,
    /// Those that the machine goes by.
    terms: Arc<Terms>,
    books: Books,
    summary: Summary,
    /// Set once the session is in the store.
    folder: Option<Folder>,
    machine: Machine,
    /// The one that is in the store, unless that cannot be read.
    checkpoint: Option<Checkpoint>,
    /// The store has failed, and the machine's step says what followed from that.
    is_behind: bool,
    acquiring: Option<(Instant, BoxFuture<'static, Acquired>)>,
    preparing: Option<BoxFuture<'static, Prepared>>,
    /// The one that its handles show.
    shown: State,
    agent: Option<Box<Running>>,
    /// Set in a cluster.
    keeper: Option<Box<Keeper>>,
    clients: Vec<Arc<Outbox>>,
    replies: HashMap<Ticket, Reply>,
    /// The errands that wait for the next commit, and those that wait for the session's erasure.
    storing: Vec<Waiter>,
    erasing: Vec<Waiter>,
    /// Log text that is not stored yet.
    log: Vec<u8>,
}

struct Running {
    agent: Agent,
    signals: mpsc::Receiver<Signal>,
    place: Option<Place>,
    /// Its time up to here is in the ledger.
    metered: Instant,
}

impl Driver {
    pub(super) async fn run(
        all: Arc<Sessions>,
        id: SessionId,
        acl: Arc<Acl>,
        agent: String,
        (beginning, lease): (Beginning, Option<Arc<Lease>>),
        mut inbox: Inbox,
    ) {
        let begun =
            Box::pin(Self::begin(all.clone(), id, acl, &agent, (beginning, lease.clone()))).await;
        let is_unreadable = begun.is_err();
        let last_word = match begun {
            Ok(mut driver) => driver.serve(&mut inbox).await,
            Err(error) => Some(error),
        };
        if let Some(last_word) = last_word {
            Box::pin(Self::refuse_the_rest(&all, id, last_word, is_unreadable, inbox)).await;
        }
        if let Some(lease) = lease {
            Box::pin(lease.release(if is_unreadable { RETRY_UNREADABLE } else { Duration::ZERO }))
                .await;
        }
    }

    async fn refuse_the_rest(
        all: &Sessions,
        id: SessionId,
        last_word: Error,
        is_unreadable: bool,
        mut inbox: Inbox,
    ) {
        all.live.remove(&id);
        // Whoever has just been given a handle must still learn why the session cannot be opened.
        if !is_unreadable {
            inbox.close();
        }
        while let Some(command) = inbox.recv().await {
            // A session that cannot be opened can still be got rid of.
            let settle = async |deletes: bool, audit: Option<Line>| match deletes && is_unreadable {
                true => Box::pin(all.erase(id, Vec::from_iter(audit))).await,
                false => Err(last_word.clone()),
            };
            match *command {
                Command::Request(reply, request) => {
                    reply.outbox().forget(id);
                    let actor = reply.outbox().caller.owner();
                    let audit = Line::audit(actor, &actor.tenant, Some(id), DELETE, Value::Null);
                    let outcome = settle(matches!(request, Request::Delete), Some(audit)).await;
                    reply.send(outcome.map_or_else(Response::Error, |()| Response::empty()));
                }
                Command::Errand(errand, audit, waiter) => {
                    waiter
                        .send(
                            settle(matches!(errand, Errand::Delete | Errand::Expire { .. }), audit)
                                .await,
                        )
                        .ok();
                }
                _ => {}
            }
        }
    }

    /// Returns what to tell those who still ask, or nothing if the task has retired with nobody left.
    async fn serve(&mut self, inbox: &mut Inbox) -> Option<Error> {
        let mut timer = pin!(sleep(LINGER));
        let stop = self.all.stop.clone();
        let mut stopped = pin!(stop.cancelled());
        let mut is_last = false;
        loop {
            match self.take_step().await {
                Ok(()) if is_last => return Some(Box::pin(self.finish()).await),
                Ok(()) if self.machine.is_gone() => {
                    return Some(self.end(Error::session_not_found()));
                }
                Ok(()) => {}
                Err(error) => return Some(self.end(error)),
            }
            // A deadline that moves away, as the heartbeat's does all the time, costs one idle tick.
            if let Some(deadline) =
                self.machine.deadline().filter(|deadline| *deadline < timer.deadline())
            {
                timer.as_mut().reset(deadline);
            }

            match self.wait(inbox, timer.as_mut(), stopped.as_mut()).await {
                Wake::Shutdown if self.all.hands_over.load(Ordering::Relaxed) => {
                    return Some(Box::pin(self.hand_over()).await);
                }
                Wake::Deadline if self.retire(inbox) => return None,
                wake => {
                    is_last = matches!(wake, Wake::Shutdown);
                    if matches!(wake, Wake::Deadline) {
                        timer.as_mut().reset(Instant::now() + LINGER);
                    }
                    self.follow_terms();
                    self.feed(wake).await;
                }
            }
        }
    }

    /// Stores what the machine has done since the last step, and acts on it.
    async fn take_step(&mut self) -> Result<()> {
        let mut step = self.machine.take_step();
        if let Some(Error { reason, detail, .. }) = &step.loss {
            // The message may quote the agent, so the gateway's log does not get it.
            let (session, tenant) = (self.summary.id, &*self.acl.owner.tenant);
            tracing::warn!(%session, tenant, ?reason, detail, "a session lost its agent");
        }
        // Deleting is how room is made on a full disk.
        let erases = step.actions.iter().any(|action| matches!(action, Action::Erase(_)));
        match self.persist(&mut step).await {
            Err(error) if !erases => Box::pin(self.start_over(error)).await,
            _ => {
                self.is_behind = false;
                self.publish();
                self.storing.drain(..).for_each(|waiter| drop(waiter.send(Ok(()))));
                self.let_go().await?;
                self.perform(step.actions).await
            }
        }
    }

    fn publish(&mut self) {
        self.account.turn.store(self.machine.head().open_turn.unwrap_or(0), Ordering::Relaxed);
        if self.shown != self.machine.state()
            && let Some(handle) = self.all.live.get(&self.summary.id)
        {
            self.shown = self.machine.state();
            *handle.state.lock() = self.shown;
        }
    }

    /// The machine is ahead of the store, so it is thrown away, as if the gateway had died. The one
    /// that takes its place gives up the session's work, and that is stored with its next step.
    async fn start_over(&mut self, error: Error) -> Result<()> {
        tracing::error!(session = %self.summary.id, %error, "a session's step could not be stored");
        self.stop().await;
        self.fail_all(&error);
        Box::pin(self.load()).await?;
        self.machine.handle(Event::Abort(error), Instant::now());
        self.is_behind = true;
        Ok(())
    }

    /// Stops as if the gateway had been killed, so that the next one goes on from the checkpoint.
    async fn hand_over(&mut self) -> Error {
        self.books.is_closing = true;
        self.take_step().await.ok();
        if let Some(running) = self.agent.as_ref().filter(|_| self.machine.is_ready()) {
            running.agent.sandbox.leave();
        }
        // Sending the request again could run it twice, so this one is not marked as worth retrying.
        let message =
            "the gateway is restarting and the session goes on; connect again and load it";
        self.end(Reason::ShuttingDown.because(message));
        Error::shutting_down()
    }

    /// Stops for good, once its files are safe.
    async fn finish(&mut self) -> Error {
        let error = self.end(Error::shutting_down());
        if let Some(keeper) = self.keeper.as_mut().filter(|keeper| keeper.is_parting()) {
            let kept = keeper.next().await;
            self.on_kept(kept);
            self.take_step().await.ok();
        }
        error
    }

    fn fail_all(&mut self, error: &Error) {
        for (_, reply) in self.replies.drain() {
            reply.send(Response::Error(error.clone()));
        }
        for waiter in self.storing.drain(..).chain(self.erasing.drain(..)) {
            waiter.send(Err(error.clone())).ok();
        }
    }

    fn end(&mut self, error: Error) -> Error {
        self.fail_all(&error);
        for client in self.clients.drain(..) {
            client.forget(self.summary.id);
        }
        error
    }

    /// Leaves the table of live sessions, unless there is work, a handle or a command.
    fn retire(&self, inbox: &Inbox) -> bool {
        let is_unused = |_: &_, _: &_| inbox.sender_strong_count() == 1 && inbox.is_empty();
        self.machine.state() == State::Asleep
            && !self.is_behind
            && self.keeper.as_ref().is_none_or(|keeper| !keeper.is_parting())
            && self.all.live.remove_if(&self.summary.id, is_unused).is_some()
    }
}
