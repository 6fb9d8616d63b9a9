//! Waiting for what can happen to a session, and telling its machine.

use std::future::pending;
use std::pin::Pin;
use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep};

use super::keep::Kept;
use super::{Acquired, Driver, Inbox, Running};
use crate::acp::Method;
use crate::agent::{Agent, Report};
use crate::journal::State;
use crate::sandbox::{Claim, Signal};
use crate::session::machine::Prepared;
use crate::session::{Command, Event};
use crate::settings::AgentSpec;
use crate::tenant::Place;
use crate::{Error, Reason, Result};

const SIGNALS: usize = 16;

/// What ended the task's wait.
pub(super) enum Wake {
    Command(Box<Command>),
    Acquired(Box<Acquired>),
    Prepared(Box<Prepared>),
    Output(Result<()>),
    Signal(Signal),
    Kept(Box<Kept>),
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
        let awaited = async {
            match (&mut self.acquiring, &mut self.preparing) {
                (Some((_, acquiring)), _) => Wake::Acquired(acquiring.await.into()),
                (_, Some(preparing)) => Wake::Prepared(preparing.await.into()),
                _ => pending().await,
            }
        };
        let kept = async {
            let Some(keeper) = &mut self.keeper else { return pending().await };
            Wake::Kept(Box::pin(keeper.next()).await.into())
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
            wake = kept => wake,
            wake = awaited => wake,
            wake = from_agent => wake,
        }
    }

    pub(super) async fn feed(&mut self, wake: Wake) {
        let event = match wake {
            Wake::Command(command) => return Box::pin(self.obey(*command)).await,
            Wake::Acquired(acquired) => match (self.acquiring.take(), *acquired) {
                (Some((asked, _)), Ok((agent, place))) => {
                    match Box::pin(self.name_in_lease(&agent)).await {
                        Ok(()) => self.take_agent(agent, place, asked),
                        Err(error) => Event::Gone(error),
                    }
                }
                (_, failed) => Event::Gone(failed.err().unwrap_or_else(Error::shutting_down)),
            },
            Wake::Prepared(prepared) => {
                self.preparing = None;
                Event::Prepared(*prepared)
            }
            Wake::Output(Ok(())) => return self.feed_output(),
            Wake::Output(Err(error)) => match Box::pin(self.relink()).await {
                Some(()) => return,
                None => Event::Gone(error),
            },
            Wake::Kept(kept) => return self.on_kept(*kept),
            Wake::Signal(Signal::Evict { spell })
                if self.keeper.is_some() && self.machine.state() == State::Idle =>
            {
                return self.save_soon(Some(spell));
            }
            Wake::Signal(Signal::Evict { spell }) => Event::Evict { spell },
            Wake::Signal(Signal::Activity) => Event::Activity,
            Wake::Signal(Signal::Visit) => Event::Visited,
            Wake::Signal(Signal::ModelCall(failure)) => Event::ModelCall(failure),
            Wake::Signal(Signal::Log(line)) => Event::Log(line),
            Wake::Signal(Signal::Measured(size)) => return self.note_size(size),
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
                Report::Heartbeat { busy } => Event::Heartbeat {
                    busy: self.keeper.as_ref().is_none_or(|keeper| !keeper.has_worked()) && busy,
                },
                Report::OutOfMemory => Event::OutOfMemory,
                Report::Gone(error) => Event::Gone(error),
            };
            self.machine.handle(event, now);
        }
    }

    /// Gives the machine the current configuration and terms, if they have changed. An agent that
    /// runs keeps all but the permissions that it was started with.
    pub(super) fn follow_terms(&mut self) {
        let terms = self.account.tenant.terms.load();
        if Arc::ptr_eq(&terms, &self.terms) && self.agent.is_some() {
            return;
        }
        let current = self.all.spec(&self.spec.name).unwrap_or_else(|| self.spec.clone());
        if Arc::ptr_eq(&terms, &self.terms) && Arc::ptr_eq(&current, &self.spec) {
            return;
        }
        self.terms = terms.clone();
        self.spec = match self.agent {
            Some(_) => Arc::new(AgentSpec {
                permissions: current.permissions.clone(),
                ..AgentSpec::clone(&self.spec)
            }),
            None => current,
        };
        let served = super::load::serving(&self.spec, &self.terms, self.machine.memory());
        self.account.follow(self.machine.memory(), &served);
        self.machine.handle(Event::Reconfigured(served), Instant::now());
    }

    fn take_agent(&mut self, mut agent: Agent, place: Place, asked: Instant) -> Event<'static> {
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
        self.hold(agent, signals, Some(place), source);
        event
    }

    pub(super) fn claim(&self) -> (Claim, mpsc::Receiver<Signal>) {
        let (signals, receiver) = mpsc::channel(SIGNALS);
        (Claim { account: self.account.clone(), signals }, receiver)
    }

    /// Makes a claimed agent the session's.
    pub(super) fn hold(
        &mut self,
        mut agent: Agent,
        signals: mpsc::Receiver<Signal>,
        place: Option<Place>,
        source: &str,
    ) {
        tracing::info!(
            session = %self.summary.id,
            tenant = &*self.acl.owner.tenant,
            agent = self.spec.name,
            sandbox = %agent.sandbox.occupancy.sandbox,
            source,
            "a session got an agent",
        );
        agent.link.budget = self.account.budget.clone();
        self.agent = Some(Box::new(Running { agent, signals, place, metered: Instant::now() }));
    }
}
