//! The rules of a session, as a machine that does no I/O: an event and the time go in, and a
//! [`Step`] comes out. Its driver stores the step before it acts on any of it.

mod attach;
mod calls;
mod checkpoint;
mod output;
mod prepare;
mod questions;
mod queue;
mod start;
mod step;
#[cfg(test)]
mod tests;
mod timers;
mod turn;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::Instant;

use calls::Call;
pub(crate) use checkpoint::Checkpoint;
pub(crate) use prepare::{Preparation, Prepared};
use questions::Question;
use queue::Prompt;
use start::Handshake;
pub(crate) use step::{Action, Event, Replay, Request, Response, Step, Ticket};
use timers::{Timer, Timers};
use turn::{Cut, Turn};

use super::memory::Memory;
use crate::acp::schema::{Notice, NoticeSeverity};
use crate::acp::{Frame, Method, write};
use crate::journal::{self, Decider, Head, Kind, State, StateChange};
use crate::permission::ToolCalls;
use crate::settings::{AgentSpec, Limits};
use crate::tail::Tail;
use crate::{Error, Reason, SessionId, agent};

/// Model calls that fail in a row before the client is told.
const MODEL_FAILURES_TO_REPORT: u32 = 2;

#[derive(Debug)]
enum Phase {
    Asleep,
    Acquiring,
    Handshake(Box<Handshake>),
    Ready,
    /// The session was deleted, or never came to be.
    Gone,
}

/// A spell of idleness. Activity begins a new one, with the same reservation.
#[derive(Clone, Copy, Debug)]
struct Idle {
    spell: u64,
    reserved_until: Instant,
}

/// Closes and deletes that wait for the turn to end.
#[derive(Debug, Default)]
struct Ending {
    closes: Vec<Ticket>,
    deletes: Vec<Ticket>,
}

#[derive(Debug)]
pub(crate) struct Machine {
    id: SessionId,
    /// `id` as JSON text.
    id_json: String,
    spec: Arc<AgentSpec>,
    limits: Arc<Limits>,
    memory: Memory,
    head: Head,

    now: Instant,
    step: Step,
    timers: Timers,

    phase: Phase,
    /// The state that the journal last gave.
    reported: State,
    /// The agent's id for this session, as JSON text.
    agent_id_json: String,
    /// The id of the last request to the agent.
    requests: u64,
    /// The agent has loaded its session and has had no prompt, so what it says is its replay.
    muted: bool,
    /// The agent has been given the instructions.
    is_briefed: bool,
    /// The agent was set up to keep asking for permission.
    is_guarded: bool,
    /// When the sandbox reaches `max_lifetime`.
    retires_at: Option<Instant>,
    model_failures: u32,
    stderr: Tail,
    ran_out_of_memory: Option<Instant>,
    idle: Option<Idle>,
    spells: u64,

    /// The `session/new` that waits for the agent, as often as it was sent.
    creating: Vec<Ticket>,
    visits: Vec<Ticket>,
    ending: Option<Ending>,
    turn: Option<Turn>,
    queue: VecDeque<Prompt>,
    calls: Vec<Call>,
    /// By the number of their entry in the journal.
    questions: BTreeMap<u64, Arc<Question>>,
    tool_calls: ToolCalls,
}

impl Machine {
    /// A session that is asleep.
    pub(crate) fn new(
        id: SessionId,
        spec: Arc<AgentSpec>,
        limits: Arc<Limits>,
        memory: Memory,
        head: Head,
        now: Instant,
    ) -> Self {
        Self {
            id,
            id_json: json!(id).to_string(),
            spec,
            limits,
            memory,
            head,
            now,
            step: Step::default(),
            timers: Timers::default(),
            phase: Phase::Asleep,
            reported: State::Asleep,
            agent_id_json: String::new(),
            requests: 0,
            muted: false,
            is_briefed: false,
            is_guarded: false,
            retires_at: None,
            model_failures: 0,
            stderr: Tail::default(),
            ran_out_of_memory: None,
            idle: None,
            spells: 0,
            creating: Vec::new(),
            visits: Vec::new(),
            ending: None,
            turn: None,
            queue: VecDeque::new(),
            calls: Vec::new(),
            questions: BTreeMap::new(),
            tool_calls: ToolCalls::default(),
        }
    }

    pub(crate) fn handle(&mut self, event: Event, now: Instant) {
        self.now = now;
        if matches!(event, Event::Stdout(_) | Event::Stderr(_) | Event::Heartbeat { .. }) {
            if !self.has_agent() {
                return;
            }
            self.timers.set(Timer::Heartbeat, now + self.spec.lifecycle.heartbeat_timeout);
        }
        match event {
            Event::Request(ticket, request) => self.on_request(ticket, request),
            Event::Withdraw(ticket) => self.withdraw(ticket),
            Event::Abandon(ticket) => self.abandon(ticket),
            Event::Cancel => self.cancel(),
            Event::Notify(frame) => self.notify(&frame),
            Event::Answer { question, frame, subject } => self.answer(question, &frame, &subject),
            Event::Acquired { restore, born, spent } => self.begin_handshake(restore, born, spent),
            Event::Prepared(prepared) => self.on_prepared(prepared),
            Event::Refilled => (self.memory.is_refilled, self.step.save) = (true, true),
            Event::Visited => self.reserve_anew(),
            Event::Adopted => self.on_adopted(),
            Event::NotAdopted(error) => self.on_not_adopted(&error),
            Event::FilesLost(error, saved_at) => self.on_files_lost(&error, saved_at),
            Event::Gone(error) => self.lose_agent(error),
            Event::Stdout(lines) => self.on_stdout(lines),
            Event::Stderr(text) => {
                self.stderr.push(text);
                self.step.log.extend_from_slice(text);
            }
            Event::OutOfMemory => {
                self.ran_out_of_memory = Some(now);
                self.log("a process was killed for lack of memory");
            }
            Event::Heartbeat { busy: false } => {}
            Event::Heartbeat { busy: true } | Event::Activity => self.restart_idle_clock(),
            Event::ModelCall(failure) => self.on_model_call(failure),
            Event::Evict { spell } => {
                if self.idle.is_some_and(|idle| idle.spell == spell) {
                    self.stop_agent(&stopped("it was idle"));
                }
            }
            Event::Abort(error) => {
                self.fail_queue(&error);
                self.stop_agent(&error);
                self.end_turn(Response::Error(error));
            }
            Event::Reconfigured(spec) => {
                self.spec = spec;
                self.follow_policy();
            }
            Event::Credentials(credentials) => {
                (self.memory.credentials, self.step.save) = (credentials, true)
            }
            Event::Log(text) => self.log(&text),
            Event::Tick => {
                while let Some(timer) = self.timers.take_due(now) {
                    self.on_timer(timer);
                }
            }
        }
        self.settle();
    }

    /// What the events since the last call have led to.
    pub(crate) fn take_step(&mut self) -> Step {
        std::mem::take(&mut self.step)
    }

    /// When the next [`Event::Tick`] is due.
    pub(crate) fn deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub(crate) fn state(&self) -> State {
        match self.phase {
            Phase::Asleep | Phase::Gone => State::Asleep,
            Phase::Acquiring | Phase::Handshake(_) => State::Starting,
            Phase::Ready if self.turn.is_none() => State::Idle,
            Phase::Ready if self.questions.is_empty() => State::Running,
            Phase::Ready => State::Waiting,
        }
    }

    pub(crate) fn is_gone(&self) -> bool {
        matches!(self.phase, Phase::Gone)
    }

    pub(crate) fn head(&self) -> Head {
        self.head
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.memory
    }

    pub(crate) fn spec(&self) -> &Arc<AgentSpec> {
        &self.spec
    }

    pub(crate) fn open_questions_by_number(&self) -> Vec<u64> {
        self.questions.keys().copied().collect()
    }

    pub(crate) fn has_agent(&self) -> bool {
        matches!(self.phase, Phase::Handshake(_) | Phase::Ready)
    }

    /// Whether the agent has its session, so that another gateway could adopt it.
    pub(crate) fn is_ready(&self) -> bool {
        matches!(self.phase, Phase::Ready)
    }

    fn on_request(&mut self, ticket: Ticket, request: Request) {
        match request {
            _ if self.is_gone() => self.fail(ticket, Error::session_not_found()),
            Request::Create => self.create(ticket),
            Request::Attach { setup, replay, may_wake } => {
                self.attach(ticket, setup, replay, may_wake)
            }
            Request::Prompt { frame, sender, refusal } => {
                self.enqueue(ticket, frame, sender, refusal)
            }
            Request::Call(frame) => self.accept_call(ticket, frame),
            Request::Visit => self.visits.push(ticket),
            Request::Close => {
                self.cancel();
                self.ending.get_or_insert_default().closes.push(ticket);
            }
            Request::Delete => {
                self.cancel();
                self.ending.get_or_insert_default().deletes.push(ticket);
            }
        }
    }

    fn withdraw(&mut self, ticket: Ticket) {
        if self.creating.contains(&ticket) {
            self.stop_agent(&cancelled());
        }
        self.withdraw_prompt(ticket);
        self.withdraw_call(ticket);
    }

    fn on_timer(&mut self, timer: Timer) {
        let lifecycle = &self.spec.lifecycle;
        match timer {
            Timer::Start => self.lose_agent(agent::start_timed_out(lifecycle.start_timeout)),
            Timer::Heartbeat => self.lose_agent(agent::unresponsive(lifecycle.heartbeat_timeout)),
            Timer::Turn => self.cut_turn(Cut::TimedOut),
            Timer::CancelGrace => self.stop_agent(&stopped("it ignored a cancel")),
            Timer::Question => self.expire_questions(),
            // The sandbox goes as the machine settles, or at the end of the turn.
            Timer::Lifetime => {}
        }
    }

    fn on_model_call(&mut self, failure: Option<String>) {
        self.restart_idle_clock();
        let Some(failure) = failure else {
            self.model_failures = 0;
            return;
        };
        self.log(&format!("a model call failed: {failure}"));
        self.model_failures = self.model_failures.saturating_add(1);
        if self.model_failures == MODEL_FAILURES_TO_REPORT && self.is_ready() {
            self.notice(format!(
                "The model keeps failing: {failure}. The agent may go on retrying."
            ));
        }
    }

    /// Does whatever has become possible. Every event ends here, so no rule has to know who waits.
    fn settle(&mut self) {
        while self.turn.is_none() || self.has_deliverable_prompt() {
            if self.turn.is_none() {
                self.between_turns();
                let Some(prompt) = self.queue.pop_front() else { break };
                self.begin_turn(prompt);
            } else if self.must_begin_again() {
                self.begin_again();
            } else {
                // A mode that was set before the prompt must reach the agent before it.
                self.deliver_calls();
                self.deliver_prompt();
            }
        }
        self.deliver_calls();
        if self.is_ready() && !self.visits.is_empty() {
            std::mem::take(&mut self.visits)
                .into_iter()
                .for_each(|ticket| self.respond(ticket, Response::empty()));
            self.reserve_anew();
        }
        if !(self.creating.is_empty()
            && self.turn.is_none()
            && self.calls.is_empty()
            && self.visits.is_empty())
        {
            self.wake();
        }
        self.run_turn_clock();
        self.report_state();

        match (self.state() == State::Idle, self.idle) {
            (true, None) => self.begin_spell(self.now + self.spec.lifecycle.reuse_grace),
            (false, Some(_)) => {
                self.idle = None;
                self.step.actions.push(Action::Busy);
            }
            _ => {}
        }
    }

    fn report_state(&mut self) {
        let state = self.state();
        if state != self.reported && self.exists() {
            self.reported = state;
            let turn_id = self.turn.as_ref().and_then(|turn| turn.waiting.sender.turn_id.clone());
            self.record(Kind::State, journal::json(&StateChange { state, turn_id }));
        }
    }

    /// Whether the session has been created, and not deleted.
    pub(crate) fn exists(&self) -> bool {
        self.memory.agent_session.is_some() && self.creating.is_empty() && !self.is_gone()
    }

    fn between_turns(&mut self) {
        if let Some(Ending { closes, deletes }) = self.ending.take() {
            self.stop_agent(&stopped("its session was closed"));
            for ticket in closes {
                self.respond(ticket, Response::empty());
            }
            if !deletes.is_empty() {
                self.fail_queue(&Error::session_not_found());
                self.phase = Phase::Gone;
                self.step.actions.push(Action::Erase(deletes));
            }
        } else if self.is_ready() && self.retires_at.is_some_and(|at| at <= self.now) {
            self.stop_agent(&stopped("its sandbox was due to be replaced"));
        }
    }

    fn begin_spell(&mut self, reserved_until: Instant) {
        self.spells += 1;
        self.idle = Some(Idle { spell: self.spells, reserved_until });
        self.step.actions.push(Action::Idle { spell: self.spells, reserved_until });
    }

    /// An idle agent begins another spell as the machine settles.
    fn reserve_anew(&mut self) {
        if self.state() == State::Idle {
            self.idle = None;
        }
    }

    fn restart_idle_clock(&mut self) {
        if let Some(idle) = self.idle {
            self.begin_spell(idle.reserved_until);
        }
    }

    fn wake(&mut self) {
        if matches!(self.phase, Phase::Asleep) {
            self.phase = Phase::Acquiring;
            self.step.actions.push(Action::Acquire);
        }
    }

    /// The agent failed by itself.
    fn lose_agent(&mut self, error: Error) {
        let mut error = self.stderr.explain(error);
        if !self.is_ready() {
            error = agent::failed_to_start(error);
            self.note_failed_start();
            // Each would only try the same start again.
            self.fail_queue(&error);
        }
        self.stop_agent(&error);
        self.step.loss = Some(error);
    }

    /// Puts the session to sleep. Whatever waited for this agent gets `error`.
    fn stop_agent(&mut self, error: &Error) {
        if matches!(self.phase, Phase::Asleep | Phase::Gone) {
            return;
        }
        self.log(&error.message);
        self.step.actions.push(Action::Stop);
        self.phase = Phase::Asleep;
        self.timers = Timers::default();
        (self.idle, self.retires_at, self.model_failures) = (None, None, 0);
        self.tool_calls = ToolCalls::default();
        (self.stderr, self.ran_out_of_memory) = (Tail::default(), None);

        self.close_questions(&Decider::Agent);
        self.end_turn(Response::Error(error.clone()));
        self.fail_calls(error);
        std::mem::take(&mut self.visits)
            .into_iter()
            .for_each(|ticket| self.fail(ticket, error.clone()));
        for ticket in std::mem::take(&mut self.creating) {
            self.phase = Phase::Gone;
            self.fail(ticket, error.clone());
        }
    }

    /// Adds an entry to the journal, and returns its number.
    fn record(&mut self, kind: Kind, write: impl FnOnce(&mut Vec<u8>)) -> u64 {
        self.step.record(&mut self.head, kind, write)
    }

    /// A passing remark, which a later load leaves out.
    fn notice(&mut self, text: String) {
        self.record(Kind::Notice, journal::json(&Notice::new(NoticeSeverity::Warning, text)));
    }

    fn log(&mut self, text: &str) {
        self.step.log.extend_from_slice(format!("acpgate: {text}\n").as_bytes());
    }

    fn respond(&mut self, ticket: Ticket, response: Response) {
        self.step.actions.push(Action::Respond(ticket, response));
    }

    fn fail(&mut self, ticket: Ticket, error: Error) {
        self.respond(ticket, Response::Error(error));
    }

    fn send(&mut self, line: Vec<u8>) {
        if self.has_agent() {
            self.step.actions.push(Action::Send(line));
        }
    }

    /// Sends the agent a request of the gateway's own, and returns its id.
    fn request(&mut self, method: Method, params: &impl serde::Serialize) -> u64 {
        self.requests += 1;
        self.send(write::request(self.requests, method, params));
        self.requests
    }

    /// Sends the agent a client's request, and returns its new id.
    fn forward(&mut self, frame: &Frame) -> u64 {
        self.requests += 1;
        self.send(frame.splice(Some(&self.requests.to_string()), Some(&self.agent_id_json)));
        self.requests
    }
}

fn stopped(why: &str) -> Error {
    Reason::AgentExited
        .because(format!("the agent was stopped because {why}"))
        .retry_after(Duration::ZERO)
}

fn cancelled() -> Error {
    Reason::RequestCancelled.because("the request was cancelled")
}
