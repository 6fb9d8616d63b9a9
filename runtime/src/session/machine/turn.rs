//! A turn: its start, its delivery, its clock, and the one way in which it ends.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::calls::Delivery;
use super::queue::{Prompt, Waiting};
use super::timers::Timer;
use super::{Machine, Response};
use crate::acp::schema::ErrorCode;
use crate::acp::{Method, write};
use crate::journal::{self, Decider, Kind, Sender, TurnEnd, TurnOutcome};
use crate::{Error, Reason, agent};

/// A response is stored beside the journal. Of a larger one, only its stop reason is kept.
const MAX_RESULT: usize = 64 * 1024;

#[derive(Debug)]
pub(super) struct Turn {
    pub(super) waiting: Waiting,
    pub(super) delivery: Delivery,
    pub(super) cut: Option<Cut>,
    /// What is left of `turn_timeout`, while its clock stands still.
    pub(super) time_left: Option<Duration>,
}

/// Why the agent was told to stop. It decides the answer, whatever the agent then does.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(super) enum Cut {
    Cancelled,
    TimedOut,
}

impl Machine {
    pub(super) fn begin_turn(&mut self, Prompt { mut waiting, frame, .. }: Prompt) {
        if let Err(error) = self.check_journal() {
            return self.answer_prompt(waiting, Response::Error(error), false);
        }
        self.step.save |= self.memory.title_from(&frame);
        waiting.turn = Some(
            self.record(Kind::Prompt, |out| journal::Prompt::write(&waiting.sender, &frame, out)),
        );
        self.step.touched = true;
        let time_left = Some(self.spec.lifecycle.turn_timeout);
        self.turn = Some(Turn { waiting, delivery: Delivery::Held(frame), cut: None, time_left });
    }

    pub(super) fn has_deliverable_prompt(&self) -> bool {
        self.is_ready() && matches!(self.turn, Some(Turn { delivery: Delivery::Held(_), .. }))
    }

    pub(super) fn deliver_prompt(&mut self) {
        if std::mem::take(&mut self.memory.context_lost) {
            self.step.save = true;
            let message = "the agent could not restore this conversation; the next prompt starts a new one on the same files";
            return self.end_turn(Response::Error(Reason::ContextLost.because(message)));
        }
        let Some(mut turn) = self.turn.take() else { return };
        if let Delivery::Held(frame) = &turn.delivery {
            let briefed = self.brief(frame);
            turn.delivery = Delivery::Sent(self.forward(briefed.as_ref().unwrap_or(frame)));
        }
        self.turn = Some(turn);
        (self.muted, self.model_failures, self.memory.has_had_turn) = (false, 0, true);
        self.step.save |= !std::mem::replace(&mut self.memory.prompted, true);
    }

    /// Whether the agent's response with this id ends the turn.
    pub(super) fn ends_turn(&self, id: u64) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.delivery.sent() == Some(id))
    }

    pub(crate) fn is_cut(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.cut.is_some())
    }

    pub(super) fn cut_turn(&mut self, cut: Cut) {
        let Some(turn) = self.turn.as_mut().filter(|turn| turn.cut.is_none()) else { return };
        turn.cut = Some(cut);
        if let Delivery::Held(_) = turn.delivery {
            return self.end_turn(cancelled());
        }
        self.send(write::notification(
            Method::Cancel,
            &json!({ "sessionId": self.memory.agent_session }),
        ));
        self.close_questions(&Decider::Cancel);
        self.timers.set(Timer::CancelGrace, self.now + self.spec.lifecycle.cancel_grace);
    }

    pub(super) fn end_turn(&mut self, response: Response) {
        let Some(turn) = self.turn.take() else { return };
        self.timers.stop(Timer::Turn);
        self.timers.stop(Timer::CancelGrace);
        if turn.cut.is_some() {
            // Agents do not report the end of the calls that they give up.
            self.tool_calls = Default::default();
        }

        let (response, outcome) = match (turn.cut, response) {
            (Some(Cut::TimedOut), _) => {
                let limit = humantime::format_duration(self.spec.lifecycle.turn_timeout);
                failed(Reason::TurnTimeout.because(format!("the turn took longer than {limit}")))
            }
            (None, Response::Error(error)) => failed(error),
            (cut, Response::Agent(frame)) => match (cut, frame.result::<Stop>()) {
                (None, Err(error)) if error.code == ErrorCode::AuthRequired => {
                    failed(agent::refusal(&self.spec, &error))
                }
                (None, Err(error)) => (Response::Agent(frame), TurnOutcome::Error(error)),
                (_, Ok(Stop { stop_reason })) if cut.is_none() || stop_reason == CANCELLED => {
                    let response = match turn.waiting.sender.turn_id {
                        Some(_) if frame.text().len() > MAX_RESULT => {
                            Response::Result(json!({ "stopReason": stop_reason }))
                        }
                        _ => Response::Agent(frame),
                    };
                    (response, TurnOutcome::StopReason(stop_reason))
                }
                _ => (cancelled(), TurnOutcome::StopReason(CANCELLED.into())),
            },
            _ => (cancelled(), TurnOutcome::StopReason(CANCELLED.into())),
        };
        self.step.turns += u64::from(turn.delivery.sent().is_some());
        self.record_turn_end(turn.waiting.sender.clone(), outcome);
        self.answer_prompt(turn.waiting, response, turn.delivery.sent().is_some());
    }

    fn record_turn_end(&mut self, sender: Sender, outcome: TurnOutcome) {
        if let Some(turn) = self.head.open_turn {
            (self.reported, self.step.touched) = (self.state(), true);
            self.record(
                Kind::TurnEnd,
                journal::json(&TurnEnd { turn, sender, state: self.reported, outcome }),
            );
        }
    }

    /// Runs the clock of `turn_timeout`, except while a person is being waited for.
    pub(super) fn run_turn_clock(&mut self) {
        let Some(turn) = &mut self.turn else { return };
        if !self.questions.is_empty() {
            turn.time_left =
                turn.time_left.or(self.timers.stop(Timer::Turn).map(|at| at - self.now));
        } else if let Some(left) = turn.time_left.take() {
            self.timers.set(Timer::Turn, self.now + left);
        }
    }

    pub(super) fn check_journal(&self) -> Result<(), Error> {
        let limit = self.limits.journal;
        if self.head.bytes > limit.as_u64() {
            return Err(Reason::QuotaExceeded
                .because(format!("the session's journal passed the limit of {limit}")));
        }
        Ok(())
    }
}

const CANCELLED: &str = "cancelled";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Stop {
    stop_reason: String,
}

pub(super) fn cancelled() -> Response {
    Response::Result(json!({ "stopReason": CANCELLED }))
}

fn failed(error: Error) -> (Response, TurnOutcome) {
    let outcome = TurnOutcome::Error(write::error_object(&error));
    (Response::Error(error), outcome)
}
