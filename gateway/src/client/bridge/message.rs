//! The little that the bridge reads of messages, and writes into them.

use std::borrow::Cow;
use std::sync::LazyLock;

use agent_client_protocol::Error;
use regex::{Captures, Regex};
use serde::Deserialize;
use serde_json::{Value, json};

/// Begins the ids of the bridge's own requests. A session's id follows, or nothing for `initialize`.
pub(super) const OWN: &str = "acpgate-bridge:";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Incoming<'a> {
    pub(super) id: Value,
    #[serde(borrow)]
    pub(super) method: Option<Cow<'a, str>>,
    #[serde(borrow)]
    pub(super) params: Body<'a>,
    #[serde(borrow)]
    pub(super) result: Body<'a>,
    pub(super) error: Value,
}

/// Parameters or a result.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Body<'a> {
    #[serde(borrow)]
    pub(super) session_id: Cow<'a, str>,
    #[serde(rename = "_meta")]
    pub(super) meta: Meta,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Meta {
    pub(super) acpgate: Tag,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Tag {
    pub(super) seq: Option<u64>,
    pub(super) replayed: bool,
    pub(super) more: bool,
    pub(super) turn_id: Option<String>,
    pub(super) state: Option<String>,
}

impl<'a> Incoming<'a> {
    pub(super) fn read(text: &'a str) -> Self {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Envelope {
            id: Value,
            method: Option<String>,
        }
        // What the gateway writes itself has the shape above. An agent's own message can have any.
        serde_json::from_str(text).unwrap_or_else(|_| {
            let Envelope { id, method } = serde_json::from_str(text).unwrap_or_default();
            Self { id, method: method.map(Cow::from), ..Self::default() }
        })
    }

    /// Why the gateway refused a request, if it did.
    pub(super) fn reason(&self) -> Option<&str> {
        self.error["data"]["reason"].as_str()
    }
}

/// Makes `value` an object, if it is none.
fn object(value: &mut Value) -> &mut Value {
    if !value.is_object() {
        *value = json!({});
    }
    value
}

/// The object at `_meta.acpgate`.
pub(super) fn extension(params: &mut Value) -> &mut Value {
    object(&mut object(&mut object(params)["_meta"])["acpgate"])
}

pub(super) fn fill(place: &mut Value, make: impl FnOnce() -> Value) {
    if place.is_null() {
        *place = make();
    }
}

pub(super) fn own_request(session: &str, method: &str, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": format!("{OWN}{session}"), "method": method, "params": params })
        .to_string()
}

pub(super) fn cancel(session: &str) -> String {
    json!({ "jsonrpc": "2.0", "method": "session/cancel", "params": { "sessionId": session } })
        .to_string()
}

pub(super) fn cancelled(prompt: &Value) -> String {
    json!({ "jsonrpc": "2.0", "id": prompt["id"], "result": { "stopReason": "cancelled" } })
        .to_string()
}

pub(super) fn too_large() -> Value {
    json!(
        Error::new(-32600, "the message is too large for the gateway")
            .data(json!({ "reason": "message_too_large" }))
    )
}

pub(super) fn cancel_request(id: &Value) -> String {
    json!({ "jsonrpc": "2.0", "method": "$/cancel_request", "params": { "requestId": id } })
        .to_string()
}

pub(super) fn connection_lost(why: &str) -> Value {
    json!(
        Error::new(-32603, format!("acpgate: {why}")).data(json!({ "reason": "connection_lost" }))
    )
}

pub(super) fn failure(request: &Value, error: &Value) -> String {
    json!({ "jsonrpc": "2.0", "id": request["id"], "error": error }).to_string()
}

/// Reads a message, or gives null. JavaScript writes half a surrogate pair where it has cut a text,
/// which no Rust string can hold, so that becomes U+FFFD.
pub(in crate::client) fn parse(json: &str) -> Value {
    static ESCAPE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?i)\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)|\\.")
            .expect("the pattern is valid")
    });
    let mend = |escape: &Captures| escape.get(1).map_or(&escape[0], |_| r"\ufffd").to_owned();
    serde_json::from_str(json)
        .or_else(|_| serde_json::from_str(&ESCAPE.replace_all(json, mend)))
        .unwrap_or_default()
}
