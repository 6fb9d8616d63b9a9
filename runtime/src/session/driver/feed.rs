//! Waiting for what can happen to a session, and telling its machine.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep};

use super::{Driver, Inbox, Running};
use crate::acp::Method;
use crate::agent::{Agent, Report};
use crate::connection::Reply;
use crate::sandbox::{Claim, Signal};
use crate::session::{Command, Event, Request, Response};
use crate::{Error, Reason, Result};

const SIGNALS: usize = 16;

/// What ended the task's wait.
pub(super) enum Wake {
    Command(Box<Command>),
    Acquired(Box<Result<Agent>>),
    Output(Result<()>),
    Signal(Signal),
    Deadline,
    Shutdown,
}

impl Driver {
    pub(super) async fn wait(
        &mut self,
        inbox: &mut Inbox,
        timer: Pin<&mut Sleep>,
        stopped: Pin<&mut impl Future>,
    ) -> Wake {
        let acquired = async {
            match &mut self.acquiring {
                Some((_, acquiring)) => acquiring.await,
                None => pending().await,
            }
        };
        let from_agent = async {
            let Some(running) = &mut self.agent else { return pending().await };
            tokio::select! {
                biased;
                Some(signal) = running.signals.recv() => Wake::Signal(signal),
                received = running.agent.receive() => Wake::Output(received),
            }
        };
        // An agent that floods must not keep a cancel or a deadline waiting, so it comes last.
        tokio::select! {
            biased;
            _ = stopped => Wake::Shutdown,
            () = timer => Wake::Deadline,
            Some(command) = inbox.recv() => Wake::Command(command),
            acquired = acquired => Wake::Acquired(acquired.into()),
            wake = from_agent => wake,
        }
    }

    pub(super) async fn feed(&mut self, wake: Wake) {
        let event = match wake {
            Wake::Command(command) => match *command {
                Command::Request(reply, request) => {
                    return Box::pin(self.accept(reply, request)).await;
                }
                Command::Event(event) => event,
                Command::Detach(outbox) => {
                    return self.clients.retain(|client| !Arc::ptr_eq(client, &outbox));
                }
            },
            Wake::Acquired(acquired) => match (self.acquiring.take(), *acquired) {
                (Some((asked, _)), Ok(agent)) => self.take_agent(agent, asked),
                (_, failed) => Event::Gone(failed.err().unwrap_or_else(Error::shutting_down)),
            },
            Wake::Output(Ok(())) => return self.feed_output(),
            Wake::Output(Err(error)) => Event::Gone(error),
            Wake::Signal(Signal::Evict { spell }) => Event::Evict { spell },
            Wake::Signal(Signal::Activity) => Event::Activity,
            Wake::Signal(Signal::ModelCall(failure)) => Event::ModelCall(failure),
            Wake::Signal(Signal::Fault(error)) => Event::Gone(*error),
            Wake::Deadline => {
                // If this task was held up, the heartbeats that it has not read yet still count.
                if self.agent.as_mut().is_some_and(|running| running.agent.has_news()) {
                    self.feed_output();
                }
                Event::Tick
            }
            Wake::Shutdown => {
                Event::Abort(Reason::AgentExited.because("the agent was stopped with the gateway"))
            }
        };
        self.machine.handle(event, Instant::now());
    }

    fn feed_output(&mut self) {
        let (Some(running), now) = (&mut self.agent, Instant::now()) else { return };
        self.machine.handle(Event::Heartbeat { busy: false }, now);
        // What follows the agent's end is not the next agent's output.
        while self.machine.has_agent()
            && let Some(report) = running.agent.next_report()
        {
            let event = match report {
                Report::Stdout(lines) => Event::Stdout(lines),
                Report::Stderr(text) => Event::Stderr(text),
                Report::Heartbeat { busy } => Event::Heartbeat { busy },
                Report::OutOfMemory => Event::OutOfMemory,
                Report::Gone(error) => Event::Gone(error),
            };
            self.machine.handle(event, now);
        }
    }

    async fn accept(&mut self, reply: Reply, request: Request) {
        if let Request::Prompt { sender, .. } = &request
            && let Some(turn_id) = &sender.turn_id
        {
            match self.all.store.turn_result(self.summary.id, turn_id).await {
                Ok(None) => {}
                Ok(Some(line)) => return reply.send(Response::from_line(&line)),
                Err(error) => return reply.send(Response::Error(error)),
            }
        }
        let now = Instant::now();
        // A client that keeps coming back to one turn leaves a request behind each time.
        for (ticket, _) in self.replies.extract_if(|_, reply| reply.outbox().is_closed()) {
            self.machine.handle(Event::Abandon(ticket), now);
        }
        // These two attach their client as they are answered, after any history.
        if !matches!(request, Request::Create | Request::Attach { .. }) {
            self.attach(reply.outbox());
        }
        let ticket = reply.ticket();
        self.replies.insert(ticket, reply);
        self.machine.handle(Event::Request(ticket, request), now);
    }

    fn take_agent(&mut self, mut agent: Agent, asked: Instant) -> Event<'static> {
        let capabilities = &agent.answer.agent_capabilities;
        let resume = capabilities.session_capabilities.resume.as_ref().map(|_| Method::Resume);
        let event = Event::Acquired {
            restore: capabilities.load_session.then_some(Method::Load).or(resume),
            born: agent.born,
            spent: asked.max(agent.born).elapsed(),
        };
        let (claim, signals) = self.claim();
        agent.sandbox.occupancy.claim(claim);
        self.log.extend(agent.prelude.take());
        let source = if agent.born < asked { "warm" } else { "started" };
        self.hold(agent, signals, source);
        event
    }

    pub(super) fn claim(&self) -> (Claim, mpsc::Receiver<Signal>) {
        let (signals, receiver) = mpsc::channel(SIGNALS);
        (
            Claim {
                session: self.summary.id,
                budget: self.all.budget.of(&self.owner.tenant),
                signals,
            },
            receiver,
        )
    }

    /// Makes a claimed agent the session's.
    pub(super) fn hold(&mut self, mut agent: Agent, signals: mpsc::Receiver<Signal>, source: &str) {
        tracing::info!(
            session = %self.summary.id,
            tenant = &*self.owner.tenant,
            agent = self.spec.name,
            sandbox = %agent.sandbox.occupancy.sandbox,
            source,
            "a session got an agent",
        );
        agent.link.budget = self.all.budget.of(&self.owner.tenant);
        self.agent = Some(Box::new(Running { agent, signals }));
    }
}
