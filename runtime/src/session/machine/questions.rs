//! An agent's requests that wait for a person. The first answer wins.

use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::timers::Timer;
use super::{Action, Machine, cancelled};
use crate::Reason;
use crate::acp::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome as Outcome,
    RequestPermissionResponse, SelectedPermissionOutcome,
};
use crate::acp::{Frame, Method, write};
use crate::journal::{self, Decider, Decision, Head, Kind, Page};
use crate::session::question_id;

#[derive(Debug)]
pub(super) struct Question {
    /// The agent's id for its request, as JSON text.
    id: String,
    topic: Topic,
    /// The request as clients get it.
    request: Vec<u8>,
    deadline: Instant,
}

#[derive(Debug)]
enum Topic {
    Permission(Vec<PermissionOption>),
    Elicitation,
    Extension,
}

impl Machine {
    pub(super) fn ask(&mut self, method: Method, frame: &Frame<&str>) {
        #[derive(Deserialize)]
        struct Params {
            options: Vec<PermissionOption>,
        }
        let topic = match method {
            Method::RequestPermission => match frame.params() {
                Ok(Params { options }) => Topic::Permission(options),
                Err(error) => return self.send(write::error_response(frame.id(), &error)),
            },
            Method::Elicit => Topic::Elicitation,
            _ => Topic::Extension,
        };
        if self.is_cut() || self.questions.len() >= self.limits.open_questions {
            return self.send(topic.refusal(frame.id(), &Decider::Cancel).0);
        }

        let number = self.head.seq + 1;
        let request =
            frame.splice(Some(&question_id::format(self.id, number)), Some(&self.id_json));
        self.record(Kind::Question, |out| out.extend_from_slice(&request));
        let deadline = self.now + self.spec.question_timeout;
        self.questions.insert(number, Question { id: frame.id().into(), topic, request, deadline });
        self.set_question_timer();
    }

    pub(super) fn ask_again(&mut self) {
        for (number, question) in &self.questions {
            let mut page = Page::after(Head { seq: number - 1, ..Head::default() });
            page.push_with(Kind::Question, |out| out.extend_from_slice(&question.request));
            self.step.actions.push(Action::Ask(page));
        }
    }

    pub(super) fn answer(&mut self, number: u64, frame: &Frame, subject: &str) {
        let Some(question) = self.questions.get(&number) else { return };
        let by = Decider::Person(subject.into());
        let Topic::Permission(options) = &question.topic else {
            return self.decide(number, by, (frame.splice(Some(&question.id), None), None));
        };
        let is_offered = |outcome: &Outcome| match outcome {
            Outcome::Selected(chosen) => {
                options.iter().any(|option| option.option_id == chosen.option_id)
            }
            _ => true,
        };
        let reply = match frame.result::<RequestPermissionResponse>() {
            Ok(response) if is_offered(&response.outcome) => {
                (frame.splice(Some(&question.id), None), Some(response.outcome))
            }
            // An error, or an option that was not offered, approves nothing.
            _ => question.topic.refusal(&question.id, &by),
        };
        self.decide(number, by, reply);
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
            self.refuse_where(|question| question.id == request_id.get(), || Decider::Agent);
        }
    }

    pub(super) fn expire_questions(&mut self) {
        let now = self.now;
        self.refuse_where(|question| question.deadline <= now, || Decider::Timeout);
    }

    pub(super) fn close_questions(&mut self, by: impl Fn() -> Decider) {
        self.refuse_where(|_| true, by);
    }

    fn refuse_where(&mut self, applies: impl Fn(&Question) -> bool, by: impl Fn() -> Decider) {
        while let Some((&number, question)) =
            self.questions.iter().find(|(_, question)| applies(question))
        {
            let reply = question.topic.refusal(&question.id, &by());
            self.decide(number, by(), reply);
        }
    }

    fn decide(&mut self, question: u64, by: Decider, (line, outcome): Reply) {
        self.questions.remove(&question);
        self.record(Kind::Decision, journal::json(&Decision { question, by, outcome }));
        self.send(line);
        self.set_question_timer();
    }

    fn set_question_timer(&mut self) {
        self.timers
            .set(Timer::Question, self.questions.values().next().map(|oldest| oldest.deadline));
    }
}

/// The line for the agent, and its outcome if it answers a permission request.
type Reply = (Vec<u8>, Option<Outcome>);

impl Topic {
    /// The answer that grants nothing. After a rejection the turn goes on.
    fn refusal(&self, id: &str, by: &Decider) -> Reply {
        let rejects = matches!(by, Decider::Timeout | Decider::Person(_));
        match self {
            Self::Permission(options) => {
                let rejection =
                    [PermissionOptionKind::RejectOnce, PermissionOptionKind::RejectAlways]
                        .iter()
                        .find_map(|kind| options.iter().find(|option| option.kind == *kind))
                        .filter(|_| rejects);
                let outcome = rejection.map_or(Outcome::Cancelled, |option| {
                    Outcome::Selected(SelectedPermissionOutcome::new(option.option_id.clone()))
                });
                (
                    write::response(id, &RequestPermissionResponse::new(outcome.clone())),
                    Some(outcome),
                )
            }
            Self::Elicitation => (
                write::response(
                    id,
                    &json!({ "action": if rejects { "decline" } else { "cancel" } }),
                ),
                None,
            ),
            Self::Extension if rejects => (
                write::error_response(id, &Reason::RequestCancelled.because("nobody answered")),
                None,
            ),
            Self::Extension => (write::error_response(id, &cancelled()), None),
        }
    }
}
