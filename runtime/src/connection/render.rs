//! Turns journal entries into the messages that one client gets.

use serde_json::json;
use serde_json::value::RawValue;

use crate::SessionId;
use crate::acp::capabilities::Gates;
use crate::acp::schema::Notice;
use crate::acp::{Frame, Method, Update, write};
use crate::journal::{Decision, Entry, Kind, Prompt};
use crate::session::question_id;

/// One client's view of one session.
pub(super) struct View<'a> {
    pub(super) session: SessionId,
    pub(super) gates: Gates,
    /// Marks the client's own prompts.
    pub(super) origin: u64,
    /// These entries are the answer to a load. Their questions are settled, and their notices stale.
    pub(super) is_history: bool,
    /// The questions that the client has been asked, and has not answered.
    pub(super) asked: &'a mut Vec<u64>,
}

impl View<'_> {
    pub(super) fn render(&mut self, entry: &Entry, sink: &mut impl FnMut(&[u8])) {
        let admitted = || Frame::parse(entry.json).ok().filter(|frame| self.gates.admit(frame));
        match entry.kind {
            Kind::Update => sink(entry.json),
            Kind::Gated => {
                if admitted()
                    .is_some_and(|frame| !(self.is_history && frame.update() == Update::Notice))
                {
                    sink(entry.json);
                }
            }
            Kind::Prompt => {
                let prompt = serde_json::from_slice::<Prompt>(entry.json).ok();
                for block in prompt
                    .filter(|prompt| self.is_history || prompt.origin != self.origin)
                    .into_iter()
                    .flat_map(|prompt| prompt.blocks)
                {
                    sink(
                        &self.update(&Chunk {
                            session_update: "user_message_chunk",
                            content: block,
                        }),
                    );
                }
            }
            _ if self.is_history => {}
            Kind::Notice => {
                if let Ok(notice) = serde_json::from_slice(entry.json) {
                    sink(&self.notice(notice));
                }
            }
            Kind::Question => {
                if !self.asked.contains(&entry.seq) && admitted().is_some() {
                    self.asked.push(entry.seq);
                    sink(entry.json);
                }
            }
            Kind::Decision => {
                let Ok(Decision { question, .. }) = serde_json::from_slice(entry.json) else {
                    return;
                };
                if self.asked.extract_if(.., |asked| *asked == question).count() > 0 {
                    let id = question_id::format(self.session, question);
                    sink(&write::notification(
                        Method::CancelRequest,
                        &json!({ "requestId": id.trim_matches('"') }),
                    ));
                }
            }
            // The prompt's response says it.
            Kind::TurnEnd => {}
        }
    }

    /// ACP lets an agent fall back on a message for a client that takes no notices.
    fn notice(&self, notice: Notice) -> Vec<u8> {
        self.update(&match self.gates.notices {
            true => json!({ "sessionUpdate": "notice", "severity": notice.severity, "title": notice.title }),
            false => json!({
                "sessionUpdate": "agent_message_chunk",
                "content": { "type": "text", "text": format!("[acpgate] {}\n\n", notice.title) },
                "_meta": { "acpgate": { "notice": true } },
            }),
        })
    }

    fn update(&self, update: &impl serde::Serialize) -> Vec<u8> {
        #[derive(serde::Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Params<U> {
            session_id: SessionId,
            update: U,
        }
        write::notification(Method::Update, &Params { session_id: self.session, update })
    }
}

#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Chunk<'a> {
    session_update: &'static str,
    content: &'a RawValue,
}
