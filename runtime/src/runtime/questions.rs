//! Open questions and their answers, for callers who do not speak ACP.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::Runtime;
use crate::acp::{Frame, Method, write};
use crate::session::{Access, Command, Event, Handle};
use crate::{Caller, Reason, Result};

/// A request of the agent's. One for a permission has `toolCall` and `options`.
#[derive(Serialize, JsonSchema)]
pub struct Question {
    id: String,
    /// As ACP names it.
    method: String,
    #[serde(flatten)]
    params: Map<String, Value>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    rename_all_fields = "camelCase",
    expecting = "send allow, an optionId, or a result"
)]
pub enum Answer {
    Plain {
        allow: bool,
        /// For the rest of the session.
        #[serde(default)]
        always: bool,
    },
    Option {
        option_id: String,
    },
    /// For a question that is not about a permission.
    Result {
        result: Map<String, Value>,
    },
}

impl Runtime {
    pub async fn questions(&self, caller: &Caller, session: &str) -> Result<Vec<Question>> {
        let (session, mut open) = (self.find(caller, session, Access::View).await?, Vec::new());
        let (mut share, mut size) = (crate::Share::default(), 0);
        for number in session.look().await?.questions {
            let (question, bytes) = self.question(&session, number).await?;
            size += bytes;
            self.budget(caller.owner()).grow(&mut share, size)?;
            open.push(question);
        }
        Ok(open)
    }

    pub async fn answer(
        &self,
        caller: &Caller,
        session: &str,
        id: &str,
        answer: Answer,
    ) -> Result<()> {
        let session = self.find(caller, session, Access::Drive).await?;
        let open = session.look().await?.questions;
        let number = id.parse().ok().filter(|number| open.contains(number));
        let number = number.ok_or_else(|| Reason::NotFound.because("no such question is open"))?;
        let result = self.question(&session, number).await?.0.result_for(answer)?;
        let frame = Frame::parse(&write::response("0", &result))
            .map_err(|invalid| invalid.error)?
            .into_owned();
        let event =
            Event::Answer { question: number, frame, subject: caller.owner.subject.clone() };
        session.send(Command::Event(event, caller.owner.clone())).await;
        session.look().await.map(drop)
    }

    /// Also returns its size.
    async fn question(&self, session: &Handle, number: u64) -> Result<(Question, usize)> {
        let rows = self.sessions.store.read(session.id, number, 1).await?;
        let page = rows.first().ok_or_else(crate::Error::session_not_found)?.unpack()?;
        let json =
            page.entries().find(|entry| entry.seq == number).map_or(&[][..], |entry| entry.json);
        let mut request: Value = serde_json::from_slice(json).unwrap_or_default();
        let mut params =
            if let Value::Object(params) = request["params"].take() { params } else { Map::new() };
        params.retain(|key, _| !["id", "method", "sessionId"].contains(&key.as_str()));
        let method = request["method"].as_str().unwrap_or_default().into();
        Ok((Question { id: number.to_string(), method, params }, json.len()))
    }
}

impl Question {
    fn result_for(&self, answer: Answer) -> Result<Value> {
        let options = self.params.get("options").and_then(Value::as_array);
        let find = |key: &str, value: &str| {
            options.into_iter().flatten().find(|option| option[key] == value)
        };
        let picked = match (answer, Method::parse(&self.method) == Method::RequestPermission) {
            (Answer::Result { result }, false) => return Ok(result.into()),
            (Answer::Option { option_id }, true) => find("optionId", &option_id),
            (Answer::Plain { allow, always }, true) => {
                let of_kind = |span| {
                    find("kind", &format!("{}_{span}", if allow { "allow" } else { "reject" }))
                };
                match of_kind("always").filter(|_| always).or_else(|| of_kind("once")) {
                    None if !allow => return Ok(json!({ "outcome": { "outcome": "cancelled" } })),
                    found => found,
                }
            }
            _ => None,
        };
        let picked = picked.ok_or_else(|| {
            Reason::InvalidParams.because("the question does not offer that answer")
        })?;
        Ok(json!({ "outcome": { "outcome": "selected", "optionId": picked["optionId"] } }))
    }
}
