//! The task of one live session. It feeds events to the machine, stores each step, and only then
//! acts on it, so whatever a client or the agent has seen is stored.

use std::collections::HashMap;
use std::future::pending;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_util::future::BoxFuture;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{Instant, Sleep, sleep};

use super::machine::{Action, Event, Machine, Request, Response, State, Step, Ticket};
use super::memory::{Memory, Setup};
use super::{Command, LINGER, Sessions};
use crate::acp::Method;
use crate::agent::{Agent, Report};
use crate::connection::{Outbox, Reply};
use crate::journal::{Head, Page};
use crate::sandbox::{Claim, Folder, Signal};
use crate::settings::AgentSpec;
use crate::store::{Change, Record, Row, Summary};
use crate::{Context, Error, Owner, Reason, Result, SessionId};

const SIGNALS: usize = 16;
/// A turn moves the session's `updated_at` only if that is older than this.
const TOUCH_EVERY: Duration = Duration::from_secs(1);

type Inbox = mpsc::Receiver<Box<Command>>;

pub(super) struct Driver {
    all: Arc<Sessions>,
    owner: Owner,
    spec: Arc<AgentSpec>,
    summary: Summary,
    /// Set once the session is in the store.
    folder: Option<Folder>,
    machine: Machine,
    acquiring: Option<(Instant, BoxFuture<'static, Result<Agent>>)>,
    agent: Option<Box<Running>>,
    clients: Vec<Arc<Outbox>>,
    replies: HashMap<Ticket, Reply>,
    /// Log text from before the session was in the store.
    early_log: Vec<u8>,
}

struct Running {
    agent: Agent,
    signals: mpsc::Receiver<Signal>,
}

/// What ended the task's wait.
enum Wake {
    Command(Box<Command>),
    Acquired(Box<Result<Agent>>),
    Output(Result<()>),
    Signal(Signal),
    Deadline,
    Shutdown,
}

impl Driver {
    pub(super) async fn run(
        all: Arc<Sessions>,
        id: SessionId,
        owner: Owner,
        spec: Arc<AgentSpec>,
        new: Option<Box<(Setup, String)>>,
        mut inbox: Inbox,
    ) {
        let driver = match new {
            Some(new) => {
                let summary = Summary { id, cwd: new.1, title: None, updated_at: 0 };
                Ok(Self::new(
                    all.clone(),
                    owner,
                    spec,
                    summary,
                    None,
                    Memory::new(new.0),
                    Head::default(),
                ))
            }
            None => Box::pin(Self::load(all.clone(), id, spec)).await,
        };
        let last_word = match driver {
            Ok(mut driver) => match driver.serve(&mut inbox).await {
                Some(error) => error,
                None => return,
            },
            Err(error) => error,
        };
        all.live.remove(&id);
        inbox.close();
        while let Some(command) = inbox.recv().await {
            if let Command::Request { reply, .. } = *command {
                reply.send(Response::Error(last_word.clone()));
            }
        }
    }

    fn new(
        all: Arc<Sessions>,
        owner: Owner,
        spec: Arc<AgentSpec>,
        summary: Summary,
        folder: Option<Folder>,
        memory: Memory,
        head: Head,
    ) -> Box<Self> {
        let machine = Machine::new(
            summary.id,
            spec.clone(),
            all.limits.clone(),
            memory,
            head,
            Instant::now(),
        );
        Box::new(Self {
            all,
            owner,
            spec,
            summary,
            folder,
            machine,
            acquiring: None,
            agent: None,
            clients: Vec::new(),
            replies: HashMap::new(),
            early_log: Vec::new(),
        })
    }

    async fn load(all: Arc<Sessions>, id: SessionId, spec: Arc<AgentSpec>) -> Result<Box<Self>> {
        let (record, head) = all.store.session(id).await?.ok_or_else(Error::session_not_found)?;
        let memory = all.sealer.open(id, &record.sealed)?;
        let folder = all.sandboxes.folder(record.folder);
        Ok(Self::new(all, record.owner, spec, record.summary, Some(folder), memory, head))
    }

    /// Returns what to tell those who still ask, or nothing if the task has retired with nobody left.
    async fn serve(&mut self, inbox: &mut Inbox) -> Option<Error> {
        let mut timer = pin!(sleep(LINGER));
        let stop = self.all.stop.clone();
        let mut stopped = pin!(stop.cancelled());
        loop {
            let wake = self.wait(inbox, timer.as_mut(), stopped.as_mut()).await;
            let (before, is_last) = (self.machine.state(), matches!(wake, Wake::Shutdown));
            if matches!(wake, Wake::Deadline) {
                if before == State::Asleep && self.retire(inbox) {
                    return None;
                }
                timer.as_mut().reset(Instant::now() + LINGER);
            }
            self.feed(wake);

            let step = self.machine.take_step();
            if let Some(Error { reason, detail, .. }) = &step.loss {
                // The message may quote the agent, so the gateway's log does not get it.
                let (session, tenant) = (self.summary.id, &*self.owner.tenant);
                tracing::warn!(%session, tenant, ?reason, detail, "a session lost its agent");
            }
            let outcome = match self.store(&step).await {
                Ok(()) => self.perform(step.actions).await,
                Err(error) => Box::pin(self.start_over(error)).await,
            };
            match outcome {
                Ok(()) if is_last => return Some(self.end(Error::shutting_down())),
                Ok(()) if self.machine.is_gone() => {
                    return Some(self.end(Error::session_not_found()));
                }
                Ok(()) => {}
                Err(error) => return Some(self.end(error)),
            }

            if self.machine.state() != before {
                tracing::debug!(session = %self.summary.id, state = ?self.machine.state(), "a session changed state");
            }
            // A deadline that moves away, as the heartbeat's does all the time, costs one idle tick.
            if let Some(deadline) =
                self.machine.deadline().filter(|deadline| *deadline < timer.deadline())
            {
                timer.as_mut().reset(deadline);
            }
        }
    }

    async fn wait(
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

    fn feed(&mut self, wake: Wake) {
        let now = Instant::now();
        let event = match wake {
            Wake::Command(command) => match *command {
                Command::Request { reply, request, replay } => self.accept(reply, request, replay),
                Command::Event(event) => event,
                Command::Detach(outbox) => {
                    return self.clients.retain(|client| !Arc::ptr_eq(client, &outbox));
                }
            },
            Wake::Acquired(acquired) => match (self.acquiring.take(), *acquired) {
                (Some((asked, _)), Ok(agent)) => self.adopt(agent, asked),
                (_, failed) => Event::Gone(failed.err().unwrap_or_else(Error::shutting_down)),
            },
            Wake::Output(Ok(())) => return self.feed_output(now),
            Wake::Output(Err(error)) => Event::Gone(error),
            Wake::Signal(Signal::Evict { spell }) => Event::Evict { spell },
            Wake::Signal(Signal::Activity) => Event::Activity,
            Wake::Signal(Signal::ModelCall(failure)) => Event::ModelCall(failure),
            Wake::Signal(Signal::Fault(error)) => Event::Gone(*error),
            Wake::Deadline => {
                // If this task was held up, the heartbeats that it has not read yet still count.
                if self.agent.as_mut().is_some_and(|running| running.agent.has_news()) {
                    self.feed_output(now);
                }
                Event::Tick
            }
            Wake::Shutdown => Event::Shutdown,
        };
        self.machine.handle(event, now);
    }

    fn feed_output(&mut self, now: Instant) {
        let Some(running) = &mut self.agent else { return };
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

    fn accept(&mut self, reply: Reply, request: Request, replay: bool) -> Event<'static> {
        let outbox = reply.outbox();
        if replay {
            outbox.push_history(self.summary.id, self.machine.head().seq);
        }
        self.clients.retain(|client| !client.is_closed() && !Arc::ptr_eq(client, outbox));
        self.clients.push(outbox.clone());
        let ticket = reply.ticket();
        self.replies.insert(ticket, reply);
        Event::Request(ticket, request)
    }

    fn adopt(&mut self, mut agent: Agent, asked: Instant) -> Event<'static> {
        let (sender, signals) = mpsc::channel(SIGNALS);
        let budget = self.all.budget.of(&self.owner.tenant);
        agent.link.budget = budget.clone();
        agent.sandbox.occupancy.claim(Claim { session: self.summary.id, budget, signals: sender });
        self.early_log.extend(agent.prelude.take());
        let capabilities = &agent.answer.agent_capabilities;
        let resume = capabilities.session_capabilities.resume.as_ref().map(|_| Method::Resume);
        let event = Event::Acquired {
            restore: capabilities.load_session.then_some(Method::Load).or(resume),
            born: agent.born,
            spent: asked.max(agent.born).elapsed(),
        };
        tracing::info!(
            session = %self.summary.id,
            tenant = &*self.owner.tenant,
            agent = self.spec.name,
            sandbox = %agent.sandbox.occupancy.sandbox,
            warm = agent.born < asked,
            "a session got an agent",
        );
        self.agent = Some(Box::new(Running { agent, signals }));
        event
    }

    async fn store(&mut self, step: &Step) -> Result<()> {
        let is_new = self.folder.is_none();
        self.early_log.extend_from_slice(&step.log);
        if is_new && !self.keep_folder(step)? {
            self.early_log.drain(
                ..self.early_log.len().saturating_sub(self.all.limits.log.as_u64() as usize),
            );
            self.with_agent(|_, agent| agent.link.acknowledge());
            return Ok(());
        }

        let pages = step.actions.iter().filter_map(|action| match action {
            Action::Record(page) => Some(Row::pack(page)),
            _ => None,
        });
        let change = Change {
            session: self.summary.id,
            rows: pages.collect(),
            record: self.record(step),
            link_offset: self.agent.as_ref().map_or(0, |running| running.agent.link.offset()),
            log: std::mem::take(&mut self.early_log),
        };
        if change.size() > 0 {
            let urgent = step.actions.iter().any(|action| {
                matches!(action, Action::Respond(..) | Action::Send(_) | Action::Stop)
            });
            let committed = self.all.committer.commit(change, urgent).await;
            if is_new && committed.is_err() {
                self.folder.take().map(|folder| folder.disown());
            }
            committed?;
        }
        if let Some(running) = &mut self.agent {
            running.agent.link.acknowledge();
        }
        Ok(())
    }

    /// Takes over the agent's folder if `step` creates the session. Returns whether it does.
    fn keep_folder(&mut self, step: &Step) -> Result<bool> {
        if let Some(running) = self.agent.as_ref().filter(|_| step.save && !self.machine.is_gone())
        {
            running.agent.sandbox.folder.keep()?;
            self.folder = Some(running.agent.sandbox.folder.clone());
        }
        Ok(self.folder.is_some())
    }

    /// The session's record, if `step` changes it.
    fn record(&mut self, step: &Step) -> Option<Box<Record>> {
        if !step.save && !step.touched {
            return None;
        }
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        if !step.save && now < self.summary.updated_at + TOUCH_EVERY.as_millis() as u64 {
            return None;
        }
        if step.touched || self.summary.updated_at == 0 {
            self.summary.updated_at = now;
        }
        let memory = self.machine.memory();
        self.summary.title.clone_from(&memory.title);
        Some(Box::new(Record {
            owner: self.owner.clone(),
            agent: self.spec.name.clone(),
            folder: self.folder.as_ref()?.id,
            summary: self.summary.clone(),
            sealed: self.all.sealer.seal(self.summary.id, memory),
        }))
    }

    async fn perform(&mut self, actions: Vec<Action>) -> Result<()> {
        let mut asks = Vec::new();
        for action in actions {
            match action {
                Action::Record(page) => self.publish(page),
                Action::Ask(page) => asks.push(page),
                Action::Respond(ticket, response) => {
                    let Some(reply) = self.replies.remove(&ticket) else { continue };
                    let outbox = reply.outbox().clone();
                    reply.send(response);
                    for page in asks.drain(..) {
                        outbox.push_page(self.summary.id, &Arc::new(page));
                    }
                }
                Action::Acquire => {
                    let (spec, tenant) = (self.spec.clone(), self.owner.tenant.clone());
                    let acquiring =
                        self.all.pool.clone().acquire(spec, tenant, self.folder.clone());
                    self.acquiring = Some((Instant::now(), Box::pin(acquiring)));
                }
                Action::Stop => Box::pin(self.stop()).await,
                Action::Erase(tickets) => Box::pin(self.erase(tickets)).await?,
                Action::Send(line) => self.with_agent(|_, agent| agent.link.send_input(&line)),
                Action::Busy => self.with_agent(|all, agent| all.pool.busy(agent)),
                Action::Idle { spell, reserved_until } => {
                    let ttl = self.spec.lifecycle.idle_ttl;
                    self.with_agent(|all, agent| all.pool.idle(agent, spell, reserved_until, ttl));
                }
            }
        }
        Ok(())
    }

    fn with_agent(&mut self, act: impl FnOnce(&Sessions, &mut Agent)) {
        if let Some(running) = &mut self.agent {
            act(&self.all, &mut running.agent);
        }
    }

    fn publish(&mut self, page: Page) {
        let page = Arc::new(page);
        self.clients.retain(|client| client.push_page(self.summary.id, &page));
    }

    async fn stop(&mut self) {
        self.acquiring = None;
        if let Some(running) = self.agent.take() {
            tracing::info!(session = %self.summary.id, "a session's agent is stopped");
            self.all.pool.release(running.agent).await;
        }
    }

    async fn erase(&mut self, tickets: Vec<Ticket>) -> Result<()> {
        if let Some(folder) = &self.folder {
            self.all.store.erase(self.summary.id).await?;
            folder
                .disown()
                .or_fail(Reason::StoreFailed, "the session's files could not be erased")?;
            folder.erase_if_unowned().await;
        }
        tracing::info!(session = %self.summary.id, "a session was deleted");
        for reply in tickets.iter().filter_map(|ticket| self.replies.remove(ticket)) {
            reply.send(Response::Result(json!({})));
        }
        Ok(())
    }

    /// The machine is ahead of the store, so it is thrown away, as if the gateway had died.
    async fn start_over(&mut self, error: Error) -> Result<()> {
        tracing::error!(session = %self.summary.id, %error, "a session's step could not be stored");
        self.stop().await;
        self.fail_all(&error);
        let stored = Self::load(self.all.clone(), self.summary.id, self.spec.clone()).await?;
        (self.machine, self.summary) = (stored.machine, stored.summary);
        Ok(())
    }

    fn fail_all(&mut self, error: &Error) {
        for (_, reply) in self.replies.drain() {
            reply.send(Response::Error(error.clone()));
        }
    }

    fn end(&mut self, error: Error) -> Error {
        self.fail_all(&error);
        for client in self.clients.drain(..) {
            client.forget(self.summary.id);
        }
        error
    }

    /// Leaves the table of live sessions, unless someone holds a handle or has sent a command.
    fn retire(&self, inbox: &Inbox) -> bool {
        self.all
            .live
            .remove_if(&self.summary.id, |_, _| {
                inbox.sender_strong_count() == 1 && inbox.is_empty()
            })
            .is_some()
    }
}
