//! Streamable HTTP by hand, for tests of the transport itself.

use super::{Endpoint, Http1, Value, json};

pub(crate) struct Plain {
    pub(crate) endpoint: Endpoint,
    pub(crate) http: reqwest::Client,
    pub(crate) connection: String,
}

impl Plain {
    pub(crate) async fn initialize(endpoint: Endpoint) -> Self {
        let http = endpoint.http(Http1);
        let message = json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": { "protocolVersion": 1 } });
        let response = http
            .post(&endpoint.url)
            .bearer_auth(&endpoint.token)
            .json(&message)
            .send()
            .await
            .unwrap();
        Self {
            connection: response.headers()["acp-connection-id"].to_str().unwrap().into(),
            endpoint,
            http,
        }
    }

    pub(crate) fn request(&self, method: &str) -> reqwest::RequestBuilder {
        let request = self.http.request(method.parse().unwrap(), &self.endpoint.url);
        request.bearer_auth(&self.endpoint.token).header("acp-connection-id", &self.connection)
    }

    pub(crate) async fn post(&self, method: &str, params: Value) -> u16 {
        let message = json!({ "jsonrpc": "2.0", "id": method, "method": method, "params": params });
        self.request("POST").json(&message).send().await.unwrap().status().as_u16()
    }

    pub(crate) async fn stream(&self, headers: &[(&str, &str)]) -> Events {
        let request = self.request("GET").header("accept", "text/event-stream");
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        Events {
            response: request.send().await.unwrap(),
            text: String::new(),
            last_id: String::new(),
        }
    }
}

/// An SSE stream.
pub(crate) struct Events {
    pub(crate) response: reqwest::Response,
    text: String,
    pub(crate) last_id: String,
}

impl Events {
    pub(crate) async fn next(&mut self) -> Value {
        // Keepalives must not put it off.
        let deadline = tokio::time::Instant::now() + acpgate_tests::PATIENCE;
        loop {
            while let Some((event, rest)) = self.text.split_once("\n\n") {
                let field = |name| event.lines().find_map(|line| line.strip_prefix(name));
                let found = field("id: ")
                    .zip(field("data: "))
                    .map(|(id, data)| (id.to_owned(), serde_json::from_str(data).unwrap()));
                self.text = rest.into();
                if let Some((id, message)) = found {
                    self.last_id = id;
                    return message;
                }
            }
            let chunk = tokio::time::timeout_at(deadline, self.response.chunk()).await;
            self.text += str::from_utf8(&chunk.unwrap().unwrap().unwrap()).unwrap();
        }
    }

    /// The messages up to the response with this id.
    pub(crate) async fn until(&mut self, id: &str) -> Vec<Value> {
        let mut messages = vec![self.next().await];
        while messages.last().unwrap()["id"] != id {
            messages.push(self.next().await);
        }
        messages
    }
}
