//! Someone with a token, calling the gateway.

use super::{Client, Endpoint, Gateway, Http1, Value, WebSocket, json};

#[derive(Clone)]
pub(crate) struct User {
    pub(crate) endpoint: Endpoint,
    url: String,
}

impl User {
    pub(crate) fn new(gateway: &Gateway, tenant: &str, subject: &str, scope: &str) -> Self {
        Self::with_token(gateway, gateway.token_for(tenant, subject, "1h", scope))
    }

    pub(crate) fn with_token(gateway: &Gateway, token: String) -> Self {
        Self {
            endpoint: Endpoint { token, ..gateway.endpoint("scripted") },
            url: gateway.url.clone(),
        }
    }

    pub(crate) fn of(url: &str, agent: &str, token: &str) -> Self {
        Self {
            endpoint: Endpoint {
                url: format!("{url}/agents/{agent}/acp"),
                token: token.into(),
                certificate: None,
            },
            url: url.into(),
        }
    }

    /// The same person, at another address.
    pub(crate) fn at(&self, url: &str) -> Self {
        Self {
            endpoint: Endpoint {
                url: self.endpoint.url.replace(&self.url, url),
                ..self.endpoint.clone()
            },
            url: url.into(),
        }
    }

    pub(crate) fn operator(gateway: &Gateway) -> Self {
        Self::new(gateway, "ops", "olga", "operator")
    }

    /// `line` is a method and a path.
    pub(crate) fn request(&self, line: &str) -> reqwest::RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        let request = self
            .endpoint
            .http(Http1)
            .request(method.parse().unwrap(), format!("{}{path}", self.url));
        if self.endpoint.token.is_empty() {
            request
        } else {
            request.bearer_auth(&self.endpoint.token)
        }
    }

    /// The status, and the body if it is JSON.
    pub(crate) async fn send(&self, line: &str, body: Value) -> (u16, Value) {
        let request = self.request(line);
        let response =
            if body.is_null() { request } else { request.json(&body) }.send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap_or_default())
    }

    pub(crate) async fn must(&self, line: &str, body: Value) -> Value {
        let (status, answer) = self.send(line, body).await;
        assert!(status < 300, "{line}: {answer}");
        answer
    }

    pub(crate) async fn status(&self, line: &str) -> u16 {
        self.send(line, Value::Null).await.0
    }

    /// All the items of a list, fetched a few at a time. `path` has a query.
    pub(crate) async fn all(&self, path: &str) -> Vec<Value> {
        let (mut items, mut cursor) = (Vec::new(), String::new());
        loop {
            let page = self.must(&format!("GET {path}&limit=3{cursor}"), Value::Null).await;
            items.extend(page["items"].as_array().unwrap().clone());
            if page["hasMore"] == false {
                return items;
            }
            cursor = format!("&cursor={}", page["nextCursor"].as_str().unwrap());
        }
    }

    pub(crate) async fn connect(&self) -> Client {
        Client::connect(&self.endpoint, WebSocket).await
    }

    pub(crate) async fn session(&self) -> (Client, String) {
        Client::with_session(&self.endpoint, WebSocket).await
    }
}

/// A session, as a caller of REST has it.
pub(crate) struct RestSession {
    pub(crate) user: User,
    pub(crate) id: String,
}

impl RestSession {
    /// One of ann's.
    pub(crate) async fn create(gateway: &Gateway, setup: Value) -> Self {
        Self::create_as(User::with_token(gateway, gateway.token.clone()), setup).await
    }

    pub(crate) async fn create_as(user: User, setup: Value) -> Self {
        let id = user.must("POST /v1/sessions", setup).await["id"].as_str().unwrap().into();
        Self { user, id }
    }

    pub(crate) fn at(&self, url: &str) -> Self {
        Self { user: self.user.at(url), id: self.id.clone() }
    }

    /// `line` is a method, and what follows the session's own path.
    pub(crate) fn line(&self, line: &str) -> String {
        let (method, rest) = line.split_once(' ').unwrap_or((line, ""));
        format!("{method} /v1/sessions/{}{rest}", self.id)
    }

    pub(crate) async fn must(&self, line: &str, body: Value) -> Value {
        self.user.must(&self.line(line), body).await
    }

    pub(crate) async fn get(&self, rest: &str) -> Value {
        self.must(&format!("GET {rest}"), Value::Null).await
    }

    /// The status and the body.
    pub(crate) async fn bytes(&self, line: &str, body: impl Into<reqwest::Body>) -> (u16, Vec<u8>) {
        let response = self.user.request(&self.line(line)).body(body).send().await.unwrap();
        (response.status().as_u16(), response.bytes().await.unwrap().into())
    }

    /// The status, a space, and the body.
    pub(crate) async fn text(&self, line: &str, body: impl Into<reqwest::Body>) -> String {
        let (status, body) = self.bytes(line, body).await;
        format!("{status} {}", String::from_utf8_lossy(&body))
    }

    /// Returns the turn, once it has ended or waits for an answer.
    pub(crate) async fn turn(&self, text: &str) -> Value {
        let turn = self.must("POST /prompts", json!({ "text": text })).await;
        self.until_rest(&turn).await
    }

    pub(crate) async fn until_rest(&self, turn: &Value) -> Value {
        self.get(&format!("/turns/{}?waitMs=80000", turn["id"].as_str().unwrap())).await
    }

    /// Runs a command that must succeed, and returns its stdout.
    pub(crate) async fn sh(&self, command: &str) -> String {
        let ran = self.must("POST /exec", json!({ "command": ["sh", "-ec", command] })).await;
        assert_eq!(ran["exitCode"], 0, "{ran}");
        ran["stdout"].as_str().unwrap().into()
    }

    pub(crate) async fn sleep(&self) {
        self.must("POST /close", Value::Null).await;
        assert_eq!(self.get("").await["state"], "asleep");
    }
}
