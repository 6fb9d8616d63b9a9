//! What each side of a bridge has had, so that a new socket can go on where the last one ended. It
//! does no I/O.
//!
//! A session's updates are numbered, so it is loaded `after` the last one. A request is sent again
//! until it is answered, under a key that keeps it from running twice.

use std::collections::{BTreeMap, HashMap};

use serde_json::{Value, json};

use super::message::{
    Body, Incoming, OWN, cancel, cancel_request, cancelled, connection_lost, extension, failure,
    fill, own_request, parse, too_large,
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
const MAX_WAITING: usize = 256;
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
    is_connected: bool,
    /// The gateway has answered `initialize` on this socket.
    is_attached: bool,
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
    load: Load,
    is_in_turn: bool,
    /// The editor has cancelled the turn, and it has not ended.
    is_cancelled: bool,
}

/// Until a load is answered, a session's live messages are left out, since its replay has them.
#[derive(Clone, Copy, PartialEq)]
enum Load {
    Done,
    Sent,
    /// The bridge sends another at the next tick.
    Failed,
}

struct Request {
    message: Value,
    /// The editor has cancelled it.
    is_withdrawn: bool,
    /// On how many sockets it has been sent.
    sockets: u32,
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

    pub(super) fn is_attached(&self) -> bool {
        self.is_attached
    }

    /// Whether it takes more from the editor while there is no socket.
    pub(super) fn has_room(&self) -> bool {
        self.requests.len() + self.for_gateway.len() < MAX_WAITING
    }

    pub(super) fn on_editor(&mut self, line: String) {
        // What makes no sense here is the gateway's to refuse.
        let message = parse(&line);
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
        // With no socket, the marks above say all that the next one needs of a cancel.
        if self.is_connected
            || !matches!(message["method"].as_str(), Some("session/cancel" | "$/cancel_request"))
        {
            self.for_gateway.push(line);
        }
        let is_unsent = |request: &mut Request| {
            request.is_withdrawn
                && request.sockets == 0
                && request.message["method"] == "session/prompt"
        };
        for request in self.requests.extract_if(.., is_unsent) {
            self.for_editor.extend([&cancelled(&request.message), "\n"]);
        }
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
                    .insert(id, Session::new(params, after, Load::Sent))
                    .map(|before| before.cursor);
            }
            _ => is_changed = false,
        }
        if self.is_connected {
            self.for_gateway.push(if is_changed { message.to_string() } else { line });
        }
        self.requests.push(Request {
            message,
            is_withdrawn: false,
            sockets: self.is_connected.into(),
            cursor,
            refusal: None,
        });
    }

    pub(super) fn on_gateway(&mut self, text: &str) {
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
            (None, Some(id)) if id.starts_with(OWN) => self.on_attached(&id[OWN.len()..], &message),
            (None, _) => self.on_response(&message, text),
        }
    }

    fn on_notification(&mut self, method: &str, params: &Body, text: &str) {
        let (id, tag) = (&*params.session_id, &params.meta.acpgate);
        if !tag.replayed && self.sessions.get(id).is_some_and(|session| session.load != Load::Done)
        {
            return;
        }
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
            self.on_extension(id, &parse(text)["params"]);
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
                Some("message_too_large" | "at_capacity") => {}
                _ => self.tell_editor(text),
            };
        };
        if message.reason() == Some("shutting_down") && is_repeatable(&self.requests[at]) {
            return self.requests[at].refusal = Some((text.into(), 0));
        }
        let Request { message: mut request, sockets, cursor, .. } = self.requests.remove(at);
        let (params, tag) = (request["params"].take(), &message.result.meta.acpgate);
        let id = params["sessionId"].as_str().unwrap_or(&message.result.session_id).to_owned();
        match (request["method"].as_str().unwrap_or_default(), message.error.is_null()) {
            ("initialize", true) => (self.initialize, self.is_attached) = (Some(params), true),
            ("session/new" | "session/load" | "session/resume", true) => {
                let mut session = Session::new(&params, tag.seq.unwrap_or(0), Load::Done);
                session.note(tag.state.as_deref().unwrap_or_default());
                self.sessions.insert(id, session);
            }
            ("session/load", false) => match self.sessions.get_mut(&id).zip(cursor) {
                Some((session, before)) => (session.cursor, session.load) = (before, Load::Failed),
                None => drop(self.sessions.remove(&id)),
            },
            ("session/close" | "session/delete", true) => drop(self.sessions.remove(&id)),
            // The first try did it.
            ("session/delete", false)
                if sockets > 1 && message.reason() == Some("session_not_found") =>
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
    fn on_attached(&mut self, id: &str, response: &Incoming) {
        match (self.sessions.get_mut(id), response.reason()) {
            (Some(session), None) => {
                (session.cursor, session.load) =
                    (response.result.meta.acpgate.seq.unwrap_or(session.cursor), Load::Done);
                self.for_gateway.extend(session.is_cancelled.then(|| cancel(id)));
            }
            (Some(_), Some("session_not_found")) => drop(self.sessions.remove(id)),
            // The gateway has less than the editor has seen, as after a power cut.
            (Some(session), Some("invalid_params")) if session.cursor > 0 => {
                eprintln!("acpgate: the gateway has lost the last events of session {id}");
                (session.cursor, session.load) = (0, Load::Done);
                self.for_gateway.push(own_request(
                    id,
                    "session/resume",
                    session.params_for(id, None),
                ));
            }
            (Some(session), Some(_)) => session.load = Load::Failed,
            (None, reason) => self.is_attached |= reason.is_none(),
        }
    }

    pub(super) fn on_drop(&mut self) {
        (self.is_connected, self.is_attached) = (false, false);
        self.partial.clear();
        self.for_gateway.clear();
        let lost = connection_lost(
            "the connection was lost, and the request may or may not have been carried out",
        );
        for request in self.requests.extract_if(.., |request| !is_repeatable(request)) {
            self.for_editor.extend([&failure(&request.message, &lost), "\n"]);
        }
    }

    /// There is a new socket. The gateway takes messages in order, so none waits for an answer.
    pub(super) fn on_connect(&mut self) {
        self.is_connected = true;
        let meanwhile = self.take_for_gateway();
        self.for_gateway
            .extend(self.initialize.clone().map(|params| own_request("", "initialize", params)));
        for (id, session) in &mut self.sessions {
            match self.requests.iter_mut().find(|request| request.is("session/load", id)) {
                Some(load) if session.cursor > 0 => {
                    extension(&mut load.message["params"])["after"] = session.cursor.into()
                }
                Some(_) => {}
                None => self.for_gateway.push(session.load_again(id)),
            }
        }
        for request in &mut self.requests {
            (request.sockets, request.refusal) = (request.sockets + 1, None);
            self.for_gateway.push(request.message.to_string());
            self.for_gateway
                .extend(request.is_withdrawn.then(|| cancel_request(&request.message["id"])));
        }
        self.for_gateway.extend(meanwhile);
    }

    /// Some seconds have passed on a socket that lives.
    pub(super) fn on_tick(&mut self) {
        let failed = self.sessions.iter_mut().filter(|(_, session)| session.load == Load::Failed);
        self.for_gateway.extend(failed.map(|(id, session)| session.load_again(id)));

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

    /// The socket was closed over a message's size. That one would be refused on every other too.
    pub(super) fn on_too_large(&mut self) {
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
            self.tell_editor(&failure(&request.message, &too_large()));
        }
    }

    fn tell_editor(&mut self, message: &str) {
        self.for_editor.extend([message, "\n"]);
    }
}

impl Session {
    fn new(params: &Value, cursor: u64, load: Load) -> Self {
        Self { params: params.clone(), cursor, load, is_in_turn: false, is_cancelled: false }
    }

    /// Follows its state. The end of a turn is always reported with one that is outside any.
    fn note(&mut self, state: &str) {
        self.is_in_turn = matches!(state, "running" | "waiting");
        self.is_cancelled &= self.is_in_turn;
    }

    fn load_again(&mut self, id: &str) -> String {
        self.load = Load::Sent;
        own_request(id, "session/load", self.params_for(id, Some(self.cursor)))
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
