//! Turns: the queue of prompts, their delivery, cancelling, and the one way in which they end.

use std::time::Duration;

use crate::acp::schema::ErrorCode;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;

use super::calls::Delivery;
use super::timers::Timer;
use super::{Machine, Response, Ticket};
use crate::acp::{Frame, Method, write};
use crate::journal::{self, Decider, Kind, TurnEnd, TurnOutcome};
use crate::{Error, Reason, agent};

#[derive(Debug)]
pub(super) struct Prompt {
    pub(super) ticket: Ticket,
    pub(super) frame: Frame,
    pub(super) origin: u64,
}

#[derive(Debug)]
pub(super) struct Turn {
    ticket: Ticket,
    delivery: Delivery,
    cut: Option<Cut>,
    /// What is left of `turn_timeout`, while its clock stands still.
    time_left: Option<Duration>,
}

/// Why the agent was told to stop. It decides the answer, whatever the agent then does.
#[derive(Clone, Copy, Debug)]
pub(super) enum Cut {
    Cancelled,
    TimedOut,
}

impl Machine {
    pub(super) fn enqueue(&mut self, prompt: Prompt) {
        let limit = self.limits.queued_prompts;
        if self.turn.is_some() && self.queue.len() >= limit {
            self.fail(
                prompt.ticket,
                Error::at_capacity(format!("this session has {limit} prompts queued already")),
            );
        } else {
            self.queue.push_back(prompt);
        }
    }

    pub(super) fn begin_turn(&mut self, Prompt { ticket, frame, origin }: Prompt) {
        #[derive(Deserialize)]
        struct Params<'a> {
            #[serde(borrow)]
            prompt: Vec<&'a RawValue>,
        }
        let blocks = match self.check_journal().and_then(|()| frame.params()) {
            Ok(Params { prompt }) if prompt.iter().all(|block| block.get().starts_with('{')) => {
                prompt
            }
            Ok(_) => {
                return self.fail(
                    ticket,
                    Reason::InvalidParams.because("a prompt is a list of content blocks"),
                );
            }
            Err(error) => return self.fail(ticket, error),
        };
        // An earlier gateway may have died in a turn.
        self.record_turn_end(error_outcome(
            &Reason::AgentExited.because("the gateway stopped during the turn"),
        ));
        self.step.save |= self.memory.title_from(&blocks);
        self.record(Kind::Prompt, journal::json(&journal::Prompt { origin, blocks }));
        self.step.touched = true;
        let time_left = Some(self.spec.lifecycle.turn_timeout);
        self.turn = Some(Turn { ticket, delivery: Delivery::Held(frame), cut: None, time_left });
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
            turn.delivery = Delivery::Sent(self.forward(frame));
        }
        self.turn = Some(turn);
        (self.muted, self.model_failures) = (false, 0);
        self.step.save |= !std::mem::replace(&mut self.memory.prompted, true);
    }

    /// Whether the agent's response with this id ends the turn.
    pub(super) fn ends_turn(&self, id: u64) -> bool {
        matches!(self.turn, Some(Turn { delivery: Delivery::Sent(sent), .. }) if sent == id)
    }

    pub(super) fn is_cut(&self) -> bool {
        self.turn.as_ref().is_some_and(|turn| turn.cut.is_some())
    }

    /// Cancels the turn and every prompt behind it.
    pub(super) fn cancel(&mut self) {
        self.cut_turn(Cut::Cancelled);
        for prompt in std::mem::take(&mut self.queue) {
            self.respond(prompt.ticket, cancelled());
        }
    }

    pub(super) fn withdraw_prompt(&mut self, ticket: Ticket) {
        if self.turn.as_ref().is_some_and(|turn| turn.ticket == ticket) {
            self.cut_turn(Cut::Cancelled);
        } else if let Some(at) = self.queue.iter().position(|prompt| prompt.ticket == ticket) {
            self.queue.remove(at);
            self.respond(ticket, cancelled());
        }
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
        self.close_questions(|| Decider::Cancel);
        self.timers.set(Timer::CancelGrace, self.now + self.spec.lifecycle.cancel_grace);
    }

    pub(super) fn end_turn(&mut self, response: Response) {
        let Some(turn) = self.turn.take() else { return };
        self.timers.stop(Timer::Turn);
        self.timers.stop(Timer::CancelGrace);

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
                    (Response::Agent(frame), TurnOutcome::StopReason(stop_reason))
                }
                _ => (cancelled(), TurnOutcome::StopReason(CANCELLED.into())),
            },
            _ => (cancelled(), TurnOutcome::StopReason(CANCELLED.into())),
        };
        self.record_turn_end(outcome);
        self.step.touched = true;
        self.respond(turn.ticket, response);
    }

    fn record_turn_end(&mut self, outcome: TurnOutcome) {
        if let Some(turn) = self.head.open_turn {
            self.record(Kind::TurnEnd, journal::json(&TurnEnd { turn, outcome }));
        }
    }

    pub(super) fn fail_queue(&mut self, error: &Error) {
        for prompt in std::mem::take(&mut self.queue) {
            self.fail(prompt.ticket, error.clone());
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

fn cancelled() -> Response {
    Response::Result(json!({ "stopReason": CANCELLED }))
}

fn failed(error: Error) -> (Response, TurnOutcome) {
    let outcome = error_outcome(&error);
    (Response::Error(error), outcome)
}

fn error_outcome(error: &Error) -> TurnOutcome {
    TurnOutcome::Error(write::error_object(error))
}
