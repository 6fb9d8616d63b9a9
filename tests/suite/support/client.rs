//! An ACP client for tests. It checks every message that it gets against the ACP schema, and that
//! no request is answered twice.

use std::collections::HashMap;

use acpgate_tests::{Endpoint, PATIENCE, Transport, Wire};
use serde_json::{Value, json};

/// A result, or an error object.
pub(crate) type Outcome = Result<Value, Value>;

pub(crate) struct Client {
    pub(crate) wire: Wire,
    /// The result of `initialize`.
    pub(crate) agent: Value,
    /// Messages that have come, and that no call has taken yet.
    pub(crate) inbox: Vec<Value>,
    /// The methods of the open requests.
    open: HashMap<u64, String>,
    requests: u64,
}

impl Client {
    pub(crate) async fn uninitialized(endpoint: &Endpoint, transport: Transport) -> Self {
        Self::on(Wire::open(endpoint, transport).await.unwrap())
    }

    pub(crate) fn on(wire: Wire) -> Self {
        Self { wire, agent: Value::Null, inbox: Vec::new(), open: HashMap::new(), requests: 0 }
    }

    pub(crate) async fn initialized(mut self, capabilities: Value) -> Self {
        let params = json!({ "protocolVersion": 1, "clientCapabilities": capabilities });
        self.agent = self.call("initialize", params).await.unwrap();
        self
    }

    pub(crate) async fn with_capabilities(
        endpoint: &Endpoint,
        transport: Transport,
        capabilities: Value,
    ) -> Self {
        Self::uninitialized(endpoint, transport).await.initialized(capabilities).await
    }

    /// A client that has opted in to the gateway's extensions.
    pub(crate) async fn extended(endpoint: &Endpoint, transport: Transport) -> Self {
        Self::with_capabilities(endpoint, transport, json!({ "_meta": { "acpgate": {} } })).await
    }

    pub(crate) async fn connect(endpoint: &Endpoint, transport: Transport) -> Self {
        Self::with_capabilities(endpoint, transport, json!({})).await
    }

    pub(crate) async fn with_session(endpoint: &Endpoint, transport: Transport) -> (Self, String) {
        let mut client = Self::connect(endpoint, transport).await;
        let session = client.new_session().await.unwrap();
        (client, session)
    }

    pub(crate) async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.wire.send(message.to_string(), message["params"]["sessionId"].as_str()).await.unwrap();
    }

    /// Sends a request, and returns its id.
    pub(crate) async fn start(&mut self, method: &str, params: Value) -> u64 {
        self.requests += 1;
        self.open.insert(self.requests, method.into());
        self.send(json!({ "id": self.requests, "method": method, "params": params })).await;
        self.requests
    }

    /// Reads one more message into the inbox. Returns false if the connection has ended.
    pub(crate) async fn read(&mut self) -> bool {
        let received = tokio::time::timeout(PATIENCE, self.wire.receive()).await;
        let Some(text) =
            received.unwrap_or_else(|_| panic!("nothing came after {:?}", self.inbox.last()))
        else {
            return false;
        };
        let message: Value = serde_json::from_slice(&text).expect("every message is JSON");
        let id = message["id"].as_u64().filter(|_| message["method"].is_null());
        let answers = id.map(|id| self.open.remove(&id).expect("a request gets one response"));
        super::schema::check(&message, answers.as_deref());
        self.inbox.push(message);
        true
    }

    /// Takes the first message that is `wanted`, waiting for it if need be.
    pub(crate) async fn take(&mut self, wanted: impl Fn(&Value) -> bool) -> Value {
        for at in 0.. {
            assert!(
                at < self.inbox.len() || self.read().await,
                "the connection ended after {:?}",
                self.inbox.last()
            );
            if wanted(&self.inbox[at]) {
                return self.inbox.remove(at);
            }
        }
        unreachable!()
    }

    pub(crate) async fn finish(&mut self, id: u64) -> Outcome {
        let mut response =
            self.take(|message| message["id"] == id && message["method"].is_null()).await;
        if response["error"].is_null() {
            Ok(response["result"].take())
        } else {
            Err(response["error"].take())
        }
    }

    pub(crate) async fn call(&mut self, method: &str, params: Value) -> Outcome {
        let id = self.start(method, params).await;
        self.finish(id).await
    }

    /// A request whose only parameter is the session.
    pub(crate) async fn call_on(&mut self, method: &str, session: &str) -> Outcome {
        self.call(method, json!({ "sessionId": session })).await
    }

    pub(crate) async fn new_session(&mut self) -> Result<String, Value> {
        let result =
            self.call("session/new", json!({ "cwd": "/project", "mcpServers": [] })).await?;
        Ok(result["sessionId"].as_str().unwrap().into())
    }

    pub(crate) async fn load(&mut self, session: &str) -> Outcome {
        self.call(
            "session/load",
            json!({ "sessionId": session, "cwd": "/project", "mcpServers": [] }),
        )
        .await
    }

    pub(crate) async fn load_after(&mut self, session: &str, after: u64) -> Outcome {
        let meta = json!({ "acpgate": { "after": after } });
        self.call(
            "session/load",
            json!({ "sessionId": session, "cwd": "/project", "mcpServers": [], "_meta": meta }),
        )
        .await
    }

    pub(crate) async fn start_prompt_as(
        &mut self,
        session: &str,
        turn_id: &str,
        text: &str,
    ) -> u64 {
        let (prompt, meta) = (
            json!([{ "type": "text", "text": text }]),
            json!({ "acpgate": { "turnId": turn_id } }),
        );
        self.start(
            "session/prompt",
            json!({ "sessionId": session, "prompt": prompt, "_meta": meta }),
        )
        .await
    }

    /// Takes the first chunk that has this text in it.
    pub(crate) async fn until_said(&mut self, text: &str) -> Value {
        self.take(|message| {
            message["params"]["update"]["content"]["text"]
                .as_str()
                .is_some_and(|said| said.contains(text))
        })
        .await
    }

    /// Takes the parameters of the notifications with this method that have come.
    pub(crate) fn notifications(&mut self, method: &str) -> Vec<Value> {
        let messages = self.inbox.extract_if(.., |message| message["method"] == method);
        messages.map(|mut message| message["params"].take()).collect()
    }

    /// The `seq` of the last message in the inbox that has one.
    pub(crate) fn cursor(&self) -> u64 {
        self.inbox
            .iter()
            .rev()
            .find_map(|message| message["params"]["_meta"]["acpgate"]["seq"].as_u64())
            .unwrap()
    }

    pub(crate) async fn list(&mut self) -> Vec<Value> {
        self.call("session/list", json!({})).await.unwrap()["sessions"].as_array().unwrap().clone()
    }

    pub(crate) async fn start_prompt(&mut self, session: &str, text: &str) -> u64 {
        self.start(
            "session/prompt",
            json!({ "sessionId": session, "prompt": [{ "type": "text", "text": text }] }),
        )
        .await
    }

    /// Starts a turn, and returns once the agent is about to run `script`.
    pub(crate) async fn start_turn(&mut self, session: &str, script: &str) -> u64 {
        let id = self.start_prompt(session, &format!("say begun\n{script}")).await;
        self.until_said("begun").await;
        id
    }

    /// The stop reason of a prompt.
    pub(crate) async fn stop_reason(&mut self, id: u64) -> Result<String, Value> {
        Ok(self.finish(id).await?["stopReason"].as_str().unwrap().into())
    }

    pub(crate) async fn prompt(&mut self, session: &str, text: &str) -> Result<String, Value> {
        let id = self.start_prompt(session, text).await;
        self.stop_reason(id).await
    }

    /// Runs a turn that must end well, and returns what the agent has said.
    pub(crate) async fn run(&mut self, session: &str, text: &str) -> String {
        assert_eq!(self.prompt(session, text).await.unwrap(), "end_turn");
        self.said().concat()
    }

    /// Runs a turn in which the agent says one JSON value.
    pub(crate) async fn run_json(&mut self, session: &str, text: &str) -> Value {
        serde_json::from_str(&self.run(session, text).await).unwrap()
    }

    pub(crate) async fn cancel(&mut self, session: &str) {
        self.send(json!({ "method": "session/cancel", "params": { "sessionId": session } })).await;
    }

    pub(crate) async fn question(&mut self) -> Value {
        self.take(|message| message["method"] == "session/request_permission").await
    }

    /// Picks the option of this kind.
    pub(crate) async fn answer(&mut self, question: &Value, kind: &str) {
        let options = question["params"]["options"].as_array().unwrap();
        let option = &options.iter().find(|option| option["kind"] == kind).unwrap()["optionId"];
        self.send(json!({ "id": question["id"], "result": { "outcome": { "outcome": "selected", "optionId": option } } })).await;
    }

    /// Runs a turn that must end well, allowing all that is asked. Returns the questions.
    pub(crate) async fn run_allowing(&mut self, session: &str, text: &str) -> Vec<Value> {
        let (id, mut questions) = (self.start_prompt(session, text).await, Vec::new());
        loop {
            let message = self
                .take(|message| {
                    message["id"] == id || message["method"] == "session/request_permission"
                })
                .await;
            if message["id"] == id {
                assert_eq!(message["result"]["stopReason"], "end_turn", "{message}");
                return questions;
            }
            self.answer(&message, "allow_once").await;
            questions.push(message);
        }
    }

    /// Takes the updates of this kind that have come.
    pub(crate) fn updates(&mut self, kind: &str) -> Vec<Value> {
        let messages = self
            .inbox
            .extract_if(.., |message| message["params"]["update"]["sessionUpdate"] == kind);
        messages.map(|mut message| message["params"]["update"].take()).collect()
    }

    /// Takes the texts of the chunks of this kind that have come.
    pub(crate) fn texts(&mut self, kind: &str) -> Vec<String> {
        self.updates(kind)
            .iter()
            .map(|update| update["content"]["text"].as_str().unwrap().into())
            .collect()
    }

    pub(crate) fn said(&mut self) -> Vec<String> {
        self.texts("agent_message_chunk")
    }

    /// Takes the numbers of the chunks of `stream` commands that have come.
    pub(crate) fn numbers(&mut self) -> Vec<usize> {
        self.said()
            .iter()
            .flat_map(|text| text.as_bytes().chunks(200))
            .map(|chunk| str::from_utf8(&chunk[..9]).unwrap().parse().unwrap())
            .collect()
    }
}

/// The reason of an outcome that must be an error.
#[track_caller]
pub(crate) fn reason<T: std::fmt::Debug>(outcome: &Result<T, Value>) -> &str {
    let error = outcome.as_ref().unwrap_err();
    error["data"]["reason"].as_str().unwrap_or_else(|| panic!("{error} has no reason"))
}
