//! A client with one session. It parses as little as it can, and checks every chunk's number.

use std::sync::LazyLock;

use acpgate_tests::Wire;
use anyhow::{Context, Result, ensure};
use memchr::memmem::Finder;
use serde_json::{Value, json};

use crate::server::Server;

static TEXT: LazyLock<Finder> = LazyLock::new(|| Finder::new(r#""text":""#));

pub(crate) struct Client {
    wire: Wire,
    pub(crate) session: Option<String>,
    requests: u64,
}

impl Client {
    pub(crate) async fn open(server: &Server) -> Result<Self> {
        Self::on(server.open().await?, None).await
    }

    /// With that session, or else a new one.
    pub(crate) async fn on(wire: Wire, mut session: Option<String>) -> Result<Self> {
        let mut client = Self { wire, session: None, requests: 0 };
        client.send("initialize", json!({ "protocolVersion": 1 })).await?;
        client.response().await?;
        if session.is_none() {
            client.send("session/new", json!({ "cwd": "/", "mcpServers": [] })).await?;
            session = Some(
                client.response().await?["sessionId"].as_str().context("no session id")?.into(),
            );
        }
        Ok(Self { session, ..client })
    }

    pub(crate) async fn send(&mut self, method: &str, mut params: Value) -> Result<()> {
        self.requests += 1;
        if let Some(session) = &self.session {
            params["sessionId"] = session.as_str().into();
        }
        let request = format!(
            r#"{{"jsonrpc":"2.0","id":{},"method":"{method}","params":{params}}}"#,
            self.requests
        );
        self.wire.send(request, self.session.as_deref()).await
    }

    pub(crate) async fn load(&mut self) -> Result<()> {
        self.send("session/load", json!({ "cwd": "/", "mcpServers": [] })).await?;
        // The prompt comes first.
        self.message().await.map(drop)
    }

    pub(crate) async fn prompt(&mut self, script: &str) -> Result<()> {
        self.send("session/prompt", json!({ "prompt": [{ "type": "text", "text": script }] })).await
    }

    pub(crate) async fn message(&mut self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.wire.receive().await.context("the connection ended")?)?)
    }

    pub(crate) async fn response(&mut self) -> Result<Value> {
        let mut message = self.message().await?;
        ensure!(
            message["id"] == self.requests && message["error"].is_null(),
            "not the response: {message}"
        );
        Ok(message["result"].take())
    }

    /// Reads the chunks of a `stream` command. Fails if one is lost, doubled or out of order.
    pub(crate) async fn chunks(&mut self, count: usize) -> Result<()> {
        for expected in 0..count {
            let message = self.wire.receive().await.context("the connection ended")?;
            let digits = TEXT
                .find(&message)
                .and_then(|at| message.get(at + TEXT.needle().len()..)?.get(..9));
            let number = digits.and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
            ensure!(number == Some(expected), "chunk {expected} was due, not {message:?}");
        }
        Ok(())
    }

    /// Runs a turn of `count` chunks, `gap` microseconds apart.
    pub(crate) async fn stream(&mut self, count: usize, gap: u64) -> Result<()> {
        self.prompt(&format!("stream {count} {gap}")).await?;
        self.chunks(count).await?;
        self.response().await.map(drop)
    }
}
