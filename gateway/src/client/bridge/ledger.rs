//! What each side of a bridge has had, so that a new socket can go on where the last one ended. It
//! does no I/O.
//!
//! A session's updates are numbered, so it is loaded `after` the last one. A request is sent again
//! until it is answered, under a key that keeps it from running twice.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::message::{
    Body, Incoming, OWN, cancel_request, connection_lost, extension, failure, fill, own_request,
};

/// Sending one of these twice does no harm, with the keys that the bridge adds.
const REPEATABLE: [&str; 11] = [
    "initialize",
    "session/new",
    "session/load",
    "session/resume",
    "session/list",
    "session/close",
    "session/delete",
    "session/prompt",
    "session/set_mode",
    "session/set_model",
    "session/set_config_option",
];
/// The ticks for which a `shutting_down` is held back. If the socket lives on, the agent said it.
const REFUSAL_TICKS: u32 = 3;
/// No gateway refuses a smaller message for its size.
const SMALL: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Ledger {
    /// The parameters of the editor's `initialize`, once that has been answered.
    initialize: Option<Value>,
    /// The editor has opted in to the gateway's extensions itself.
    passes_extensions: bool,
    sessions: BTreeMap<String, Session>,
    /// The editor's open requests, oldest first.
    requests: Vec<Request>,
    /// The questions that are open at the gateway, by id, with the editor's answer if it has given one.
    questions: HashMap<String, Option<String>>,
    /// The bridge's own requests on this socket that have not been answered.
    unattached: usize,
    /// The first messages of a journal entry whose last has not come.
    partial: String,
    for_gateway: Vec<String>,
    for_editor: String,
}

struct Session {
    /// As the editor set it up.
    params: Value,
    /// The `seq` of the last entry that the editor has had.
    cursor: u64,
    is_in_turn: bool,
    /// The editor has cancelled the turn, and it has not ended.
    is_cancelled: bool,
}

struct Request {
    message: Value,
    /// The editor has cancelled it.
    is_withdrawn: bool,
    is_repeat: bool,
    /// For a load, where the session's cursor stood before.
    cursor: Option<u64>,
    /// A `shutting_down`, and the ticks since it came.
    refusal: Option<(String, u32)>,
}

impl Request {
    fn is(&self, method: &str, session: &str) -> bool {
        self.message["method"] == method && self.message["params"]["sessionId"] == session
    }
}

impl Ledger {
    pub(super) fn take_for_gateway(&mut self) -> Vec<String> {
        std::mem::take(&mut self.for_gateway)
    }

    pub(super) fn has_for_gateway(&self) -> bool {
        !self.for_gateway.is_empty()
    }

    pub(super) fn take_for_editor(&mut self) -> Option<String> {
        Some(std::mem::take(&mut self.for_editor)).filter(|lines| !lines.is_empty())
    }

    /// Whether the socket has come to serve every session.
    pub(super) fn is_attached(&self) -> bool {
        self.initialize.is_some() && self.unattached == 0
    }

    pub(super) fn on_editor(&mut self, line: String) {
        // What makes no sense here is the gateway's to refuse.
        let message: Value = serde_json::from_str(&line).unwrap_or_default();
        let (params, id) = (&message["params"], &message["id"]);
        let session = params["sessionId"].as_str().unwrap_or_default();
        match message["method"].as_str() {
            Some(_) if !id.is_null() => return self.on_request(message, line),
            Some("session/cancel") => {
                let prompts = self
                    .requests
                    .iter_mut()
                    .filter(|request| request.is("session/prompt", session));
                prompts.for_each(|prompt| prompt.is_withdrawn = true);
                if let Some(session) = self.sessions.get_mut(session) {
                    session.is_cancelled = session.is_in_turn;
                }
            }
            Some("$/cancel_request") => {
                let named = self
                    .requests
                    .iter_mut()
                    .find(|request| request.message["id"] == params["requestId"]);
                named.into_iter().for_each(|request| request.is_withdrawn = true);
            }
            Some(_) => {}
            None => {
                if let Some(answer) = id.as_str().and_then(|id| self.questions.get_mut(id)) {
                    *answer = Some(line.clone());
                }
            }
        }
        self.for_gateway.push(line);
    }

    fn on_request(&mut self, mut message: Value, line: String) {
        let method = message["method"].as_str().unwrap_or_default().to_owned();
        let (mut cursor, mut is_changed) = (None, true);
        let key = || json!(hex::encode(rand::random::<[u8; 16]>()));
        match (&*method, message.get_mut("params").filter(|params| params.is_object())) {
            ("initialize", Some(params)) => {
                self.passes_extensions =
                    params.pointer("/clientCapabilities/_meta/acpgate").is_some();
                extension(&mut params["clientCapabilities"]);
            }
            ("session/new", Some(params)) => fill(&mut extension(params)["idempotencyKey"], key),
            ("session/prompt", Some(params)) => {
                fill(&mut extension(params)["turnId"], key);
                // It follows the cancel, so that one must not be repeated.
                let session = params["sessionId"].as_str().and_then(|id| self.sessions.get_mut(id));
                session.into_iter().for_each(|session| session.is_cancelled = false);
            }
            ("session/load", Some(params)) => {
                let after =
                    params.pointer("/_meta/acpgate/after").and_then(Value::as_u64).unwrap_or(0);
                let id = params["sessionId"].as_str().unwrap_or_default().to_owned();
                cursor = self
                    .sessions
                    .insert(id, Session::new(params, after))
                    .map(|before| before.cursor);
            }
            _ => is_changed = false,
        }
        self.for_gateway.push(if is_changed { message.to_string() } else { line });
        self.requests.push(Request {
            message,
            is_withdrawn: false,
            is_repeat: false,
            cursor,
            refusal: None,
        });
    }

    /// Fails if the socket is of no more use.
    pub(super) fn on_gateway(&mut self, text: &str) -> Result<()> {
        let message = Incoming::read(text);
        match (message.method.as_deref(), message.id.as_str()) {
            // The decision that follows it withdraws the question.
            (Some("$/cancel_request"), _) => {}
            (Some(_), Some(id)) => match self.questions.get(id) {
                Some(answer) => self.for_gateway.extend(answer.clone()),
                None => {
                    self.questions.insert(id.into(), None);
                    self.tell_editor(text);
                }
            },
            (Some(method), None) => self.on_notification(method, &message.params, text),
            (None, Some(id)) if id.starts_with(OWN) => {
                return self.on_attached(&id[OWN.len()..], &message);
            }
            (None, _) => self.on_response(&message, text),
        }
        Ok(())
    }

    fn on_notification(&mut self, method: &str, params: &Body, text: &str) {
        let (id, tag) = (&*params.session_id, &params.meta.acpgate);
        let is_extension = method.starts_with("_acpgate/");
        // The editor shows its own prompt, and gets that one's response. In a history it has neither.
        let is_echo = tag.turn_id.as_deref().is_some_and(|turn| {
            self.requests
                .iter()
                .any(|request| request.message["params"]["_meta"]["acpgate"]["turnId"] == turn)
                && !self.requests.iter().any(|request| request.is("session/load", id))
        });
        if !is_echo && (!is_extension || self.passes_extensions) {
            let lines = if tag.more || !self.partial.is_empty() {
                &mut self.partial
            } else {
                &mut self.for_editor
            };
            lines.extend([text, "\n"]);
        }
        if tag.more {
            return;
        }
        self.for_editor += &std::mem::take(&mut self.partial);
        if let Some((session, seq)) = self.sessions.get_mut(id).zip(tag.seq) {
            session.cursor = seq;
        }
        if is_extension {
            self.on_extension(
                id,
                &serde_json::from_str::<Value>(text).unwrap_or_default()["params"],
            );
        }
    }

    fn on_extension(&mut self, session: &str, params: &Value) {
        if let Some((session, state)) = self.sessions.get_mut(session).zip(params["state"].as_str())
        {
            session.note(state);
        }
        if let Some(None) = params["requestId"].as_str().and_then(|id| self.questions.remove(id)) {
            self.tell_editor(&cancel_request(&params["requestId"]));
        }
    }

    fn on_response(&mut self, message: &Incoming, text: &str) {
        let Some(at) = self.requests.iter().position(|request| request.message["id"] == message.id)
        else {
            return match message.reason() {
                // The gateway did not read far enough to know the id, and is about to close.
                Some("message_too_large") => self.drop_largest(&message.error),
                Some("at_capacity") => {}
                _ => self.tell_editor(text),
            };
        };
        if message.reason() == Some("shutting_down") && is_repeatable(&self.requests[at]) {
            return self.requests[at].refusal = Some((text.into(), 0));
        }
        let Request { message: mut request, is_repeat, cursor, .. } = self.requests.remove(at);
        let (params, tag) = (request["params"].take(), &message.result.meta.acpgate);
        let id = params["sessionId"].as_str().unwrap_or(&message.result.session_id).to_owned();
        match (request["method"].as_str().unwrap_or_default(), message.error.is_null()) {
            ("initialize", true) => self.initialize = Some(params),
            ("session/new" | "session/load" | "session/resume", true) => {
                let mut session = Session::new(&params, tag.seq.unwrap_or(0));
                session.note(tag.state.as_deref().unwrap_or_default());
                self.sessions.insert(id, session);
            }
            ("session/load", false) => match self.sessions.get_mut(&id).zip(cursor) {
                Some((session, before)) => session.cursor = before,
                None => drop(self.sessions.remove(&id)),
            },
            ("session/close" | "session/delete", true) => drop(self.sessions.remove(&id)),
            // The first try did it.
            ("session/delete", false)
                if is_repeat && message.reason() == Some("session_not_found") =>
            {
                return self.tell_editor(
                    &json!({ "jsonrpc": "2.0", "id": message.id, "result": {} }).to_string(),
                );
            }
            _ => {}
        }
        self.tell_editor(text);
    }

    /// The gateway has answered the bridge's own `initialize`, or its load of the session `id`.
    fn on_attached(&mut self, id: &str, response: &Incoming) -> Result<()> {
        match (self.sessions.get_mut(id), response.reason()) {
            (Some(session), None) => {
                session.cursor = response.result.meta.acpgate.seq.unwrap_or(session.cursor);
                if session.is_cancelled {
                    let cancel = json!({ "jsonrpc": "2.0", "method": "session/cancel", "params": { "sessionId": id } });
                    self.for_gateway.push(cancel.to_string());
                }
            }
            (None, None) => {}
            (_, Some("session_not_found")) => drop(self.sessions.remove(id)),
            // The gateway has less than the editor has seen, as after a power cut.
            (Some(session), Some("invalid_params")) if session.cursor > 0 => {
                eprintln!("acpgate: the gateway has lost the last events of session {id}");
                session.cursor = 0;
                self.for_gateway.push(own_request(
                    id,
                    "session/resume",
                    session.params_for(id, None),
                ));
                return Ok(());
            }
            _ => bail!("a session could not be attached again: {}", response.error["message"]),
        }
        self.unattached = self.unattached.saturating_sub(1);
        Ok(())
    }

    /// The socket is gone. What is now due to the gateway is for the next.
    pub(super) fn on_drop(&mut self) {
        self.partial.clear();
        let lost = "the connection was lost, and the request may or may not have been carried out";
        for request in self.requests.extract_if(.., |request| !is_repeatable(request)) {
            self.for_editor.extend([&failure(&request.message, &connection_lost(lost)), "\n"]);
        }

        let is_loading =
            |id: &str| self.requests.iter().any(|request| request.is("session/load", id));
        let loads = self.sessions.iter().filter(|(id, _)| !is_loading(id));
        let loads = loads.map(|(id, session)| {
            own_request(id, "session/load", session.params_for(id, Some(session.cursor)))
        });
        let initialize =
            self.initialize.iter().map(|params| own_request("", "initialize", params.clone()));
        self.for_gateway = initialize.chain(loads).collect();
        self.unattached = self.for_gateway.len();

        for request in &mut self.requests {
            (request.is_repeat, request.refusal) = (true, None);
            let loading = self
                .sessions
                .iter()
                .find(|(id, session)| request.is("session/load", id) && session.cursor > 0);
            if let Some((_, session)) = loading {
                extension(&mut request.message["params"])["after"] = session.cursor.into();
            }
            self.for_gateway.push(request.message.to_string());
            self.for_gateway
                .extend(request.is_withdrawn.then(|| cancel_request(&request.message["id"])));
        }
    }

    /// Some seconds have passed on a socket that lives.
    pub(super) fn on_tick(&mut self) {
        let is_stale = |request: &mut Request| {
            request.refusal.as_mut().is_some_and(|(_, ticks)| {
                *ticks += 1;
                *ticks > REFUSAL_TICKS
            })
        };
        for (line, _) in
            self.requests.extract_if(.., is_stale).filter_map(|request| request.refusal)
        {
            self.for_editor.extend([&line, "\n"]);
        }
    }

    pub(super) fn give_up(&mut self, why: &str) {
        for request in std::mem::take(&mut self.requests) {
            self.tell_editor(&failure(&request.message, &connection_lost(why)));
        }
    }

    /// Gives up what would otherwise be sent, and refused, on every socket.
    fn drop_largest(&mut self, error: &Value) {
        let answers = self
            .questions
            .values_mut()
            .filter(|answer| answer.as_ref().is_some_and(|line| line.len() > SMALL));
        if answers.map(Option::take).count() > 0 {
            return;
        }
        let sizes = self.requests.iter().map(|request| request.message.to_string().len()).zip(0..);
        if let Some((_, at)) = sizes.filter(|(size, _)| *size > SMALL).max() {
            let request = self.requests.remove(at);
            self.tell_editor(&failure(&request.message, error));
        }
    }

    fn tell_editor(&mut self, message: &str) {
        self.for_editor.extend([message, "\n"]);
    }
}

impl Session {
    fn new(params: &Value, cursor: u64) -> Self {
        Self { params: params.clone(), cursor, is_in_turn: false, is_cancelled: false }
    }

    /// Follows its state. The end of a turn is always reported with one that is outside any.
    fn note(&mut self, state: &str) {
        self.is_in_turn = matches!(state, "running" | "waiting");
        self.is_cancelled &= self.is_in_turn;
    }

    fn params_for(&self, id: &str, after: Option<u64>) -> Value {
        let mut params = self.params.clone();
        *extension(&mut params) = json!({ "after": after });
        params["sessionId"] = id.into();
        params
    }
}

fn is_repeatable(request: &Request) -> bool {
    REPEATABLE.iter().any(|method| request.message["method"] == *method)
}
