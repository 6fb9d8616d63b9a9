//! What people have chosen "always" for, in one session.

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ToolCall;
use crate::acp::schema::ToolKind;
use crate::journal::Decider;

/// Past this many, the oldest is forgotten, and asked about again.
const MAX_ANSWERS: usize = 256;

/// Names the requests that one "always" covers. It is a hash, since a title can be a whole script.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Key(String);

impl Key {
    /// All edits are alike. Other calls are alike if their titles are.
    pub(super) fn of(call: &ToolCall) -> Option<Self> {
        let title = match call.kind() {
            _ if call.is_opaque => return None,
            ToolKind::Edit => None,
            _ => Some(call.title.as_deref().filter(|title| !title.is_empty())?),
        };
        let hash = digest(&SHA256, json!([call.kind(), title]).to_string().as_bytes());
        Some(Self(hex::encode(&hash.as_ref()[..16])))
    }
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Remembered(Vec<Answer>);

#[derive(Clone, Debug, Deserialize, Serialize)]
struct Answer {
    key: Key,
    approved: bool,
    subject: String,
}

impl Remembered {
    pub(crate) fn insert(&mut self, key: Key, approved: bool, subject: &str) {
        self.0.retain(|answer| answer.key != key);
        self.0.push(Answer { key, approved, subject: subject.into() });
        self.0.drain(..self.0.len().saturating_sub(MAX_ANSWERS));
    }

    /// Whether such requests are approved, and on whose word.
    pub(super) fn find(&self, key: &Key) -> Option<(bool, Decider)> {
        let answer = self.0.iter().find(|answer| answer.key == *key)?;
        Some((answer.approved, Decider::Memory { subject: answer.subject.clone() }))
    }
}
