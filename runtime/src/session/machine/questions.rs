//! An agent's requests. The broker answers those that it can, and the rest wait for a person. The
//! first answer wins.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::timers::{Deadline, Timer};
use super::{Machine, cancelled};
use crate::acp::schema::{
    RequestPermissionOutcome as Outcome, RequestPermissionResponse, ToolKind,
};
use crate::acp::{Frame, Method, write};
use crate::journal::{self, Decider, Decision, Kind, Tool};
use crate::permission::{Choice, Key, Offer, Patch, Verdict};
use crate::session::memory::shorten;
use crate::session::question_id;
use crate::{Reason, Result};

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(super) struct Question {
    /// The agent's id for its request, as JSON text.
    id: String,
    topic: Topic,
    deadline: Deadline,
}

#[derive(Debug, PartialEq, Eq, Deserialize, Serialize)]
enum Topic {
    Permission {
        tool: Tool,
        offer: Offer,
        /// Under which an "always" is remembered.
        key: Option<Key>,
    },
    Elicitation,
    Extension,
}

/// What the agent is to get.
enum Answer<'a> {
    Choice(Choice),
    /// A person's response, as it is.
    Passed(&'a Frame),
    /// Whatever grants nothing.
    Refusal,
}

impl Machine {
    pub(super) fn ask(&mut self, method: Method, frame: &Frame<&str>) {
        let (topic, decided) = match method {
            Method::RequestPermission => match self.judge(frame) {
                Ok(judged) => judged,
                Err(error) => return self.send(write::error_response(frame.id(), &error)),
            },
            Method::Elicit => (Topic::Elicitation, None),
            _ => (Topic::Extension, None),
        };
        let deadline = Deadline(self.now + self.spec.permissions.timeout);
        let question = Question { id: frame.id().into(), topic, deadline };
        let (answer, by) = match decided {
            _ if self.is_cut() => (Answer::Refusal, Decider::Cancel),
            Some((choice, by)) => (Answer::Choice(choice), by),
            None if self.questions.len() >= self.limits.open_questions => {
                (Answer::Refusal, Decider::Limit)
            }
            None => {
                let id = json!(question_id::name(self.id, self.head.seq + 1)).to_string();
                let request = |out: &mut _| frame.splice_into(Some(&id), Some(&self.id_json), out);
                let number = self.step.record(&mut self.head, Kind::Question, request);
                self.questions.insert(number, Arc::new(question));
                return self.set_question_timer();
            }
        };
        self.decide(None, &question, answer, by);
    }

    /// Puts a permission request to the broker.
    fn judge(&self, frame: &Frame<&str>) -> Result<(Topic, Option<(Choice, Decider)>)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Params<'a> {
            #[serde(borrow)]
            tool_call: Patch<'a>,
            options: Offer,
        }
        let Params { tool_call, options } = frame.params()?;
        let call = self.tool_calls.patched(tool_call);
        let guard = self.memory.guard(&self.spec);
        let forbidden = guard.map(|guard| self.memory.settings.forbidden_modes(guard));
        let offer = options.vetted(|id, is_for_always| {
            forbidden.as_ref().is_some_and(|modes| {
                (is_for_always && call.kind() == ToolKind::SwitchMode)
                    || modes.contains(&&Value::from(id))
            })
        })?;

        let (key, decided) =
            match self.spec.permissions.judge(&call, &offer, &self.memory.remembered) {
                Verdict::Decided(choice, by) => (None, Some((choice, by))),
                Verdict::Ask(key) => (key, None),
            };
        let tool = Tool {
            tool_call_id: shorten(&call.id),
            kind: call.kind(),
            title: call.title.as_deref().map(shorten),
        };
        Ok((Topic::Permission { tool, offer, key }, decided))
    }

    pub(super) fn answer(&mut self, number: u64, frame: &Frame, subject: &str) {
        let Some(question) = self.questions.remove(&number) else { return };
        let answer = match &question.topic {
            Topic::Permission { offer, key, .. } => {
                match frame.result().map(|response: RequestPermissionResponse| response.outcome) {
                    Ok(Outcome::Selected(picked)) => {
                        let (choice, always) = offer.picked(&picked.option_id.0);
                        if let Some(key) = key.clone().filter(|_| always) {
                            self.memory.remembered.insert(key, choice.approved, subject);
                            self.step.save = true;
                        }
                        Answer::Choice(choice)
                    }
                    Ok(_) => Answer::Choice(Choice::CANCELLED),
                    Err(_) => Answer::Refusal,
                }
            }
            Topic::Elicitation | Topic::Extension => Answer::Passed(frame),
        };
        self.decide(Some(number), &question, answer, Decider::Person { subject: subject.into() });
    }

    /// The agent has sent `$/cancel_request`.
    pub(super) fn withdraw_question(&mut self, frame: &Frame<&str>) {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Params<'a> {
            #[serde(borrow)]
            request_id: &'a RawValue,
        }
        if let Ok(Params { request_id }) = frame.params() {
            self.refuse_where(|question| question.id == request_id.get(), &Decider::Agent);
        }
    }

    pub(super) fn expire_questions(&mut self) {
        let now = self.now;
        self.refuse_where(|question| question.deadline.0 <= now, &Decider::Timeout);
    }

    pub(super) fn close_questions(&mut self, by: &Decider) {
        self.refuse_where(|_| true, by);
    }

    fn refuse_where(&mut self, applies: impl Fn(&Question) -> bool, by: &Decider) {
        let refused: Vec<_> =
            self.questions.extract_if(.., |_, question| applies(question)).collect();
        for (number, question) in refused {
            self.decide(Some(number), &question, Answer::Refusal, by.clone());
        }
    }

    /// Journals the decision, and tells the agent. `number` is set if people were asked.
    fn decide(&mut self, number: Option<u64>, question: &Question, answer: Answer, by: Decider) {
        // After a rejection the turn goes on. Anything else says that the request no longer matters.
        let rejects = !matches!(by, Decider::Cancel | Decider::Agent);
        let (id, mut decision) =
            (&question.id, Decision { question: number, by, tool_call: None, choice: None });
        let line = match (&question.topic, answer) {
            (_, Answer::Passed(frame)) => frame.splice(Some(id), None),
            (Topic::Permission { tool, offer, .. }, answer) => {
                let choice = decision.choice.insert(match answer {
                    Answer::Choice(choice) => choice,
                    _ if rejects => offer.rejection(),
                    _ => Choice::CANCELLED,
                });
                decision.tool_call = Some(tool.clone());
                write::response(id, &RequestPermissionResponse::new(choice.outcome.clone()))
            }
            (Topic::Elicitation, _) => write::response(
                id,
                &json!({ "action": if rejects { "decline" } else { "cancel" } }),
            ),
            (Topic::Extension, _) if rejects => {
                write::error_response(id, &Reason::RequestCancelled.because("nobody answered"))
            }
            (Topic::Extension, _) => write::error_response(id, &cancelled()),
        };
        self.record(Kind::Decision, journal::json(&decision));
        self.send(line);
        self.set_question_timer();
    }

    pub(super) fn set_question_timer(&mut self) {
        self.timers.set(
            Timer::Question,
            self.questions.values().map(|question| question.deadline.0).min(),
        );
    }
}
