//! A client's end of ACP's transports. It carries text, and knows no more than it must.

use std::collections::VecDeque;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::{Buf, Bytes, BytesMut};
use futures_util::{SinkExt, StreamExt};
use reqwest::Method;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::TcpStream;
use tokio::process::{Child, ChildStdin, ChildStdout};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{
    Connector, MaybeTlsStream, WebSocketStream, connect_async_tls_with_config,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    WebSocket,
    Http1,
    Http2,
}

#[derive(Clone)]
pub struct Endpoint {
    /// With `http` or `https`.
    pub url: String,
    pub token: String,
    /// The one certificate to trust, as PEM.
    pub certificate: Option<Vec<u8>>,
}

impl Endpoint {
    pub fn http(&self, transport: Transport) -> reqwest::Client {
        let builder = reqwest::Client::builder().no_proxy();
        let roots = self
            .certificate
            .iter()
            .map(|pem| reqwest::Certificate::from_pem(pem).expect("it is PEM"));
        let builder = builder.tls_certs_only(roots);
        let builder = if transport == Transport::Http2 {
            builder.http2_prior_knowledge()
        } else {
            builder.http1_only()
        };
        builder.build().expect("the client's settings are valid")
    }

    pub async fn websocket(&self) -> Result<WebSocketStream<MaybeTlsStream<TcpStream>>> {
        let mut request = self.url.replacen("http", "ws", 1).into_client_request()?;
        request.headers_mut().insert("authorization", format!("Bearer {}", self.token).parse()?);
        let mut connector = Connector::Plain;
        if let Some(pem) = &self.certificate {
            let mut roots = rustls::RootCertStore::empty();
            roots.add(CertificateDer::from_pem_slice(pem)?)?;
            let tls = rustls::ClientConfig::builder_with_provider(
                rustls::crypto::aws_lc_rs::default_provider().into(),
            );
            connector = Connector::Rustls(Arc::new(
                tls.with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth(),
            ));
        }
        let config = WebSocketConfig::default()
            .read_buffer_size(32 * 1024)
            .max_frame_size(None)
            .max_message_size(None);
        Ok(connect_async_tls_with_config(request, Some(config), true, Some(connector)).await?.0)
    }
}

pub enum Wire {
    WebSocket(Box<WebSocketStream<MaybeTlsStream<TcpStream>>>),
    Http(Box<Streamable>),
    Stdio(Box<Program>),
}

/// An agent that the client has launched.
pub struct Program {
    pub process: Child,
    pub stdin: Option<ChildStdin>,
    stdout: Lines<BufReader<ChildStdout>>,
}

pub struct Streamable {
    endpoint: Endpoint,
    http: reqwest::Client,
    connection: Option<String>,
    sessions: Vec<String>,
    streams: JoinSet<()>,
    /// Batches of messages. An empty one says that a stream has ended.
    sender: mpsc::Sender<Vec<Bytes>>,
    receiver: mpsc::Receiver<Vec<Bytes>>,
    received: VecDeque<Bytes>,
}

impl Wire {
    pub fn launch(command: std::process::Command) -> Result<Self> {
        let mut command = tokio::process::Command::from(command);
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let stdout =
            BufReader::with_capacity(64 * 1024, process.stdout.take().context("stdout is piped")?)
                .lines();
        Ok(Self::Stdio(Box::new(Program { stdin: process.stdin.take(), stdout, process })))
    }

    pub async fn open(endpoint: &Endpoint, transport: Transport) -> Result<Self> {
        if transport == Transport::WebSocket {
            return Ok(Self::WebSocket(endpoint.websocket().await?.into()));
        }
        let (sender, receiver) = mpsc::channel(4);
        Ok(Self::Http(Box::new(Streamable {
            endpoint: endpoint.clone(),
            http: endpoint.http(transport),
            connection: None,
            sessions: Vec::new(),
            streams: JoinSet::new(),
            sender,
            receiver,
            received: VecDeque::new(),
        })))
    }

    /// Over HTTP, a message for `session` opens that session's stream first.
    pub async fn send(&mut self, message: String, session: Option<&str>) -> Result<()> {
        match self {
            Self::WebSocket(socket) => Ok(socket.send(Message::text(message)).await?),
            Self::Http(streamable) => streamable.post(message, session).await,
            Self::Stdio(program) => Ok(program
                .stdin
                .as_mut()
                .context("stdin is closed")?
                .write_all((message + "\n").as_bytes())
                .await?),
        }
    }

    /// Nothing, once the socket or any stream has ended.
    pub async fn receive(&mut self) -> Option<Bytes> {
        match self {
            Self::WebSocket(socket) => loop {
                match socket.next().await?.ok()? {
                    Message::Text(text) => return Some(text.into()),
                    Message::Close(_) => return None,
                    _ => {}
                }
            },
            Self::Http(streamable) => {
                if streamable.received.is_empty() {
                    streamable.received = streamable.receiver.recv().await?.into();
                }
                streamable.received.pop_front()
            }
            Self::Stdio(program) => Some(program.stdout.next_line().await.ok()??.into()),
        }
    }
}

impl Streamable {
    fn request(&self, method: Method, session: Option<&str>) -> reqwest::RequestBuilder {
        let headers =
            [("acp-connection-id", self.connection.as_deref()), ("acp-session-id", session)];
        let request =
            self.http.request(method, &self.endpoint.url).bearer_auth(&self.endpoint.token);
        headers
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .fold(request, |request, (name, value)| request.header(name, value))
    }

    async fn post(&mut self, message: String, session: Option<&str>) -> Result<()> {
        if let Some(session) =
            session.filter(|session| !self.sessions.iter().any(|known| known == session))
        {
            self.sessions.push(session.into());
            self.listen(Some(session)).await?;
        }
        let response = self
            .request(Method::POST, session)
            .header("content-type", "application/json")
            .body(message)
            .send()
            .await?;
        let status = response.status();
        if self.connection.is_none() && status.is_success() {
            self.connection = Some(
                response
                    .headers()
                    .get("acp-connection-id")
                    .context("no connection id")?
                    .to_str()?
                    .into(),
            );
            self.listen(None).await?;
        }
        // The answer to `initialize`, or to what is not JSON-RPC.
        let body = response.bytes().await?;
        ensure!(status.is_success() || body.starts_with(br#"{"jsonrpc""#), "{status}: {body:?}");
        self.received.extend(Some(body).filter(|body| !body.is_empty()));
        Ok(())
    }

    async fn listen(&mut self, session: Option<&str>) -> Result<()> {
        let request = self.request(Method::GET, session).header("accept", "text/event-stream");
        let (mut response, sender) =
            (request.send().await?.error_for_status()?, self.sender.clone());
        self.streams.spawn(async move {
            let mut buffer = BytesMut::new();
            while let Ok(Some(chunk)) = response.chunk().await {
                let whole = memchr::memrchr(b'\n', &chunk).map_or(0, |end| buffer.len() + end + 1);
                buffer.extend_from_slice(&chunk);
                let (mut lines, mut batch) = (buffer.split_to(whole).freeze(), Vec::new());
                while let Some(end) = memchr::memchr(b'\n', &lines) {
                    batch.extend(lines.starts_with(b"data: ").then(|| lines.slice(6..end)));
                    lines.advance(end + 1);
                }
                if !batch.is_empty() && sender.send(batch).await.is_err() {
                    return;
                }
            }
            sender.send(Vec::new()).await.ok();
        });
        Ok(())
    }
}
