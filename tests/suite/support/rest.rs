//! Someone with a token, calling the gateway.

use super::{Client, Endpoint, Gateway, Http1, Value, WebSocket};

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
