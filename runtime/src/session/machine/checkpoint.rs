//! What a machine holds that a later gateway needs, to go on where this one stopped. Whatever may
//! be large is left in the journal, and named by its number.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::calls::Delivery;
use super::questions::Question;
use super::queue::{Prompt, Waiting};
use super::timers::{Deadline, Timer};
use super::turn::{Cut, Turn};
use super::{Machine, Phase, Response};
use crate::acp::schema::{Notice, NoticeSeverity};
use crate::acp::{Frame, Update};
use crate::journal::{self, Head, Kind, Page, Sender, State};
use crate::{Error, Reason, ledger};

/// The default is that of a session that is asleep.
#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Checkpoint {
    /// Set if the agent has its session. One that is still starting is not worth adopting.
    agent: Option<SavedAgent>,
    turn: Option<SavedTurn>,
    /// The `Queued` entries of the prompts that wait.
    queue: Vec<u64>,
}

#[derive(Debug, PartialEq, Deserialize, Serialize)]
struct SavedAgent {
    requests: u64,
    muted: bool,
    is_briefed: bool,
    is_guarded: bool,
    retires_at: Option<Deadline>,
    questions: BTreeMap<u64, Arc<Question>>,
    /// The first entry about a tool call that has not ended.
    tool_calls: Option<u64>,
}

#[derive(Debug, Default, PartialEq, Deserialize, Serialize)]
struct SavedTurn {
    /// Its `Prompt` entry.
    seq: u64,
    sender: Sender,
    /// The id under which it went to the agent.
    sent: Option<u64>,
    cut: Option<Cut>,
    time_left: Option<Duration>,
    deadline: Option<Deadline>,
}

impl Checkpoint {
    /// Stands in for one that cannot be read, so that the turn which the journal has open can be ended.
    pub(crate) fn of_open_turn(head: Head) -> Self {
        let turn = head.open_turn.map(|seq| SavedTurn { seq, ..SavedTurn::default() });
        Self { turn, ..Self::default() }
    }

    pub(crate) fn state(&self) -> State {
        match (&self.agent, &self.turn) {
            (None, _) => State::Starting,
            (Some(_), None) => State::Idle,
            (Some(agent), Some(_)) if agent.questions.is_empty() => State::Running,
            (Some(_), Some(_)) => State::Waiting,
        }
    }

    /// The first entry at or after `seq` that [`Machine::recall`] needs.
    pub(crate) fn next_needed(&self, seq: u64) -> Option<u64> {
        let held = self.turn.iter().filter(|turn| turn.sent.is_none()).map(|turn| turn.seq);
        let updates = self.tool_calls().map(|first| first.max(seq));
        self.queue.iter().copied().chain(held).chain(updates).filter(|needed| *needed >= seq).min()
    }

    fn tool_calls(&self) -> Option<u64> {
        self.agent.as_ref()?.tool_calls
    }
}

impl Machine {
    pub(crate) fn checkpoint(&self) -> Checkpoint {
        let agent = self.is_ready().then(|| SavedAgent {
            requests: self.requests,
            muted: self.muted,
            is_briefed: self.is_briefed,
            is_guarded: self.is_guarded,
            retires_at: self.retires_at.map(Deadline),
            questions: self.questions.clone(),
            tool_calls: self.tool_calls.since(),
        });
        let turn = self.turn.as_ref().zip(self.head.open_turn).map(|(turn, seq)| SavedTurn {
            seq,
            sender: turn.waiting.sender.clone(),
            sent: turn.delivery.sent(),
            cut: turn.cut,
            time_left: turn.time_left,
            deadline: self.timers.get(Timer::Turn).map(Deadline),
        });
        Checkpoint { agent, turn, queue: self.queue.iter().map(|prompt| prompt.seq).collect() }
    }

    /// Makes a new machine go on from `saved`. It must then [`recall`](Self::recall) what that
    /// needs. If it [`is_ready`](Self::is_ready), it must also be told whether its agent is adopted.
    pub(crate) fn restore(&mut self, saved: &Checkpoint) {
        if let Some(agent) = &saved.agent {
            self.phase = Phase::Ready;
            self.agent_id_json = json!(self.memory.agent_session).to_string();
            (self.requests, self.muted, self.is_guarded) =
                (agent.requests, agent.muted, agent.is_guarded);
            self.retires_at = agent.retires_at.map(|at| at.0);
            (self.questions, self.is_briefed) = (agent.questions.clone(), agent.is_briefed);
            self.set_question_timer();
        }
        if let Some(turn) = &saved.turn {
            self.timers.set(Timer::Turn, turn.deadline.map(|at| at.0));
            self.turn = turn.sent.map(|id| turn.restored(turn.sender.clone(), Delivery::Sent(id)));
        }
        self.reported = self.state();
    }

    /// Takes from `page` what `saved` names. Pages must come in order.
    pub(crate) fn recall(&mut self, saved: &Checkpoint, page: &Page) {
        for entry in page.entries() {
            let prompt = || {
                let journal::Prompt { sender, request } =
                    serde_json::from_slice(entry.json).ok()?;
                Some((sender, Frame::parse(request.get().as_bytes()).ok()?.into_owned()))
            };
            match (entry.kind, &saved.turn) {
                (Kind::Prompt, Some(turn)) if turn.seq == entry.seq && turn.sent.is_none() => {
                    self.turn = prompt()
                        .map(|(sender, frame)| turn.restored(sender, Delivery::Held(frame)));
                }
                (Kind::Queued, _) if saved.queue.contains(&entry.seq) => {
                    self.queue.extend(prompt().map(|(sender, frame)| Prompt {
                        waiting: Waiting { sender, tickets: Vec::new(), turn: None },
                        frame,
                        seq: entry.seq,
                    }));
                }
                (Kind::Update, _) if saved.tool_calls().is_some_and(|first| first <= entry.seq) => {
                    if let Ok(frame) = Frame::parse(entry.json)
                        && frame.update() == Update::ToolCall
                    {
                        self.tool_calls.note(entry.seq, &frame);
                    }
                }
                _ => {}
            }
        }
    }

    /// The agent gets its full time again, since it may not have been heard, or have heard a cancel.
    pub(super) fn on_adopted(&mut self) {
        let lifecycle = &self.spec.lifecycle;
        self.timers.set(Timer::Heartbeat, self.now + lifecycle.heartbeat_timeout);
        self.timers.set(Timer::Lifetime, self.retires_at);
        self.timers
            .set(Timer::CancelGrace, self.is_cut().then(|| self.now + lifecycle.cancel_grace));
        self.follow_policy();
    }

    /// `saved_at` is the time of the snapshot that the session goes on from, if it has one.
    pub(super) fn on_files_lost(&mut self, error: &Error, saved_at: Option<u64>) {
        let rest = match saved_at {
            Some(at) => format!(
                "Its files and its agent's memory are as they were at {}; what came after is lost",
                ledger::rfc3339(at)
            ),
            None => "It had no snapshot yet, so its files and its agent's memory are lost".into(),
        };
        if saved_at.is_none() {
            (self.memory.base_commit, self.memory.is_set_up, self.step.save) = (None, false, true);
        }
        let text =
            format!("The session's files could not be saved, because {}. {rest}.", error.message);
        self.log(&text);
        self.record(Kind::Notice, journal::json(&Notice::new(NoticeSeverity::Error, text)));
    }

    pub(super) fn on_not_adopted(&mut self, error: &Error) {
        let message = format!("the gateway was restarted, and {}", error.message);
        let error = Error { message, ..error.clone() };
        if self.turn.is_none() && error.reason == Reason::AgentIncompatible {
            let text = format!("The session was put to sleep: {}.", error.message);
            self.record(Kind::Notice, journal::json(&Notice::new(NoticeSeverity::Error, text)));
        }
        // The last gateway may have failed these already, without being able to store that.
        self.fail_queue(&error.clone().retry_after(Duration::ZERO));
        self.stop_agent(&error);
        self.end_turn(Response::Error(error.clone()));
        self.step.loss = Some(error);
    }
}

impl SavedTurn {
    fn restored(&self, sender: Sender, delivery: Delivery) -> Turn {
        let waiting = Waiting { sender, tickets: Vec::new(), turn: Some(self.seq) };
        Turn { waiting, delivery, cut: self.cut, time_left: self.time_left }
    }
}
