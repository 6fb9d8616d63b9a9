//! The entries that the gateway writes itself. Their JSON is part of the stored format.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::acp::schema::{self, ToolKind};
use crate::acp::{Frame, write};
use crate::permission::Choice;

/// A `session/prompt` request, whole, so that a later gateway can still send it.
#[derive(Deserialize)]
pub(crate) struct Prompt<'a> {
    pub(crate) sender: Sender,
    #[serde(borrow)]
    pub(crate) request: &'a RawValue,
}

impl Prompt<'_> {
    pub(crate) fn write(sender: &Sender, request: &Frame, out: &mut Vec<u8>) {
        out.extend_from_slice(br#"{"sender":"#);
        write::json_into(sender, out);
        out.extend_from_slice(br#","request":"#);
        request.splice_into(Some("0"), None, out);
        out.push(b'}');
    }
}

/// Who sent a prompt, and so needs no echo of it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Sender {
    /// Marks the connection.
    pub(crate) origin: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) turn_id: Option<Arc<str>>,
}

/// The answer to an agent's request.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Decision {
    /// Unset if nobody was asked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) question: Option<u64>,
    #[serde(flatten)]
    pub(crate) by: Decider,
    /// These two are set if it was about a permission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) tool_call: Option<Tool>,
    #[serde(flatten)]
    pub(crate) choice: Option<Choice>,
}

/// Names the tool call that a decision is about.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Tool {
    pub(crate) tool_call_id: String,
    /// As the broker took it.
    pub(crate) kind: ToolKind,
    pub(crate) title: Option<String>,
}

/// Who or what made a decision.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "by", rename_all = "snake_case")]
pub(crate) enum Decider {
    /// Rules are counted from 1.
    Rule {
        rule: usize,
    },
    /// An earlier "always".
    Memory {
        subject: String,
    },
    Policy,
    Person {
        subject: String,
    },
    Timeout,
    Cancel,
    /// The session had too many open questions.
    Limit,
    /// It withdrew the question, or stopped.
    Agent,
}

/// A session's state, as users know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(rename = "SessionState")]
pub(crate) enum State {
    Starting,
    Running,
    Waiting,
    Idle,
    Asleep,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StateChange {
    pub(crate) state: State,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) turn_id: Option<Arc<str>>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct TurnEnd {
    pub(crate) turn: u64,
    pub(crate) sender: Sender,
    /// The state that it leaves the session in.
    pub(crate) state: State,
    #[serde(flatten)]
    pub(crate) outcome: TurnOutcome,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum TurnOutcome {
    StopReason(String),
    Error(schema::Error),
}
