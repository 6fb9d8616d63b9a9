//! The edge: Pingora's listener, and what happens to each request: authenticate, route, hand over.

mod respond;
mod streamable;
mod websocket;

use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Error, Reason, Runtime};
use async_trait::async_trait;
use http::{Method, StatusCode, header};
use pingora::apps::{
    HttpPersistentSettings, HttpServerApp, HttpServerOptions, ReusedHttpStream, ServerApp,
};
use pingora::listeners::tls::TlsSettings;
use pingora::listeners::{ListenerConfig, TcpSocketOptions};
use pingora::protocols::http::ServerSession;
use pingora::protocols::http::v2::server::{H2Options, default_h2_options};
use pingora::protocols::l4::stream::L4BufferSettings;
use pingora::protocols::{Stream, TcpKeepalive};
use pingora::server::{Fds, ShutdownWatch};
use pingora::services::Service as _;
use pingora::services::listening::Service;
use rustls::sign::SingleCertAndKey;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use respond::{ERROR, status_of};
use respond::{Refusal, Response};
use streamable::Connections;

use crate::auth::{Principal, Tokens};
use crate::config::Config;

/// How long a connection may wait for its next request. A balancer should give up first, at 60 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a client may take over one read or write of a request.
const IO_TIMEOUT: Duration = Duration::from_secs(60);
/// How long streams have to send their last messages at a shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long one message may take to arrive, while it holds a share of the budget.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(300);
const READY_TIMEOUT: Duration = Duration::from_secs(2);
/// Each SSE stream takes one, and POSTs must not wait behind them.
const HTTP2_STREAMS: u32 = 1024;

pub(crate) struct Edge {
    runtime: Arc<Runtime>,
    tokens: Tokens,
    default_agent: Option<String>,
    /// The longest silence on a stream.
    keepalive: Duration,
    connections: Connections,
    options: HttpServerOptions,
    streams: TaskTracker,
    stopping: CancellationToken,
    listening: watch::Sender<bool>,
}

/// What a request is answered with.
enum Outcome {
    Respond(Response),
    WebSocket(Box<websocket::Upgrade>),
    Events(Box<streamable::Events>),
}

/// Marks an HTTP/1 connection that has served a request.
struct KeptAlive;

impl Edge {
    pub(crate) fn start(
        listener: TcpListener,
        config: Config,
        tokens: Tokens,
        runtime: Arc<Runtime>,
    ) -> anyhow::Result<Arc<Self>> {
        let mut options = HttpServerOptions::default();
        options.h2c = true;
        options.h2_idle_timeout = Some(IDLE_TIMEOUT);
        let (listening, shutdown) = watch::channel(false);
        let edge = Arc::new(Self {
            runtime,
            tokens,
            default_agent: config.default_agent,
            keepalive: config.keepalive,
            connections: Connections::new(&config.agents),
            options,
            streams: TaskTracker::new(),
            stopping: CancellationToken::new(),
            listening,
        });

        // The port is bound already, because Pingora would retry a busy one in the background.
        let address = listener.local_addr()?.to_string();
        listener.set_nonblocking(true)?;
        let mut fds = Fds::new();
        fds.add(address.clone(), listener.into_raw_fd());

        // Whole batches are written at once, and a buffer would be held for as long as the connection.
        let mut endpoint = ListenerConfig::tcp(address)
            .l4_buffer(L4BufferSettings::unbuffered())
            .tcp_socket_options(tcp_options());
        if let Some(certificate) = config.tls {
            let mut tls = TlsSettings::intermediate("", "")?;
            tls.set_cert_resolver(Arc::new(SingleCertAndKey::from(certificate)));
            tls.enable_h2();
            endpoint = endpoint.tls(tls);
        }
        let mut service = Service::new("edge".into(), Door(edge.clone()));
        service.add_listener(endpoint);
        tokio::spawn(async move {
            service.start_service(Some(Arc::new(fds.into())), shutdown, 1).await
        });

        let sweeper = edge.clone();
        tokio::spawn(async move { sweeper.connections.expire_forever().await });
        Ok(edge)
    }

    /// Stops listening, and lets each stream send what it has.
    pub(crate) async fn stop(&self) {
        self.stopping.cancel();
        self.connections.close_all();
        self.listening.send_replace(true);
        self.streams.close();
        timeout(FLUSH_TIMEOUT, self.streams.wait()).await.ok();
    }

    async fn route(&self, http: &mut ServerSession) -> Result<Outcome, Refusal> {
        let request = http.req_header();
        let size: usize =
            request.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
        if (request.raw_path().len() + size) as u64 > self.runtime.limits().headers.as_u64() {
            let error = Reason::MessageTooLarge
                .because(format!("headers may take up to {}", self.runtime.limits().headers));
            return Err(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error));
        }

        let (method, uri) = (request.method.clone(), request.uri.clone());
        let path: Vec<_> = uri.path().split('/').skip(1).collect();
        match (&method, &path[..]) {
            (&Method::GET | &Method::HEAD, ["healthz"]) => return Ok(Response::text("ok\n").into()),
            (&Method::GET | &Method::HEAD, ["readyz"]) => return self.ready().await,
            _ => {}
        }

        let principal = self.tokens.verify(http.get_header_bytes(header::AUTHORIZATION))?;
        match (&method, &path[..]) {
            (_, ["agents", agent, "acp"]) => self.acp(http, principal, agent).await,
            (_, ["acp"]) => match &self.default_agent {
                Some(agent) => self.acp(http, principal, agent).await,
                None => Err(self.runtime.no_agent("there is no default agent").into()),
            },
            (&Method::GET, ["v1", "sessions", id, "logs"]) => {
                Ok(Response::text(self.runtime.log(principal.owner(), id).await?).into())
            }
            _ => Err(Reason::NotFound.because("no such path").into()),
        }
    }

    async fn acp(
        &self,
        http: &mut ServerSession,
        principal: Principal,
        agent: &str,
    ) -> Result<Outcome, Refusal> {
        match http.req_header().method {
            Method::GET if http.is_upgrade_req() => websocket::accept(self, http, principal, agent),
            Method::GET => streamable::get(self, http, principal, agent).await,
            Method::POST => streamable::post(self, http, principal, agent).await.map(Outcome::from),
            Method::DELETE => streamable::delete(self, http, &principal, agent).map(Outcome::from),
            _ => Err(Refusal::new(
                StatusCode::METHOD_NOT_ALLOWED,
                Reason::InvalidRequest.because("use GET, POST or DELETE"),
            )),
        }
    }

    async fn ready(&self) -> Result<Outcome, Refusal> {
        let checked = timeout(READY_TIMEOUT, self.runtime.check_ready()).await;
        let checked = checked.unwrap_or_else(|_| {
            Err(Error::at_capacity("the store or the backend does not answer"))
        });
        checked
            .map(|()| Response::text("ready\n").into())
            .map_err(|error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error))
    }
}

#[async_trait]
impl HttpServerApp for Edge {
    async fn process_new_http(
        self: &Arc<Self>,
        mut http: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let patience = match http.take_connection_user_context() {
            Some(_) => IDLE_TIMEOUT,
            None => self.runtime.limits().headers_timeout,
        };
        match timeout(patience, http.read_request()).await {
            Ok(Ok(true)) => {}
            Ok(Err(error)) if *error.etype() == pingora::ErrorType::InvalidHTTPHeader => {
                return http.respond_error(400).await.ok().and(None);
            }
            _ => return None,
        }
        http.set_read_timeout(Some(IO_TIMEOUT));
        http.set_write_timeout(Some(IO_TIMEOUT));
        http.set_total_drain_timeout(Some(FLUSH_TIMEOUT));
        if http.get_keepalive().is_some() {
            http.set_keepalive(Some(IDLE_TIMEOUT.as_secs()));
        }

        match self.route(&mut http).await.unwrap_or_else(|refusal| refusal.into_response().into()) {
            Outcome::Respond(response) => response.send(&mut http).await.ok()?,
            Outcome::Events(events) => {
                self.streams.track_future(events.serve(self, &mut http)).await.ok()?
            }
            Outcome::WebSocket(upgrade) => {
                return upgrade.take_over(self, http).await.ok().and(None);
            }
        }
        let mut settings = HttpPersistentSettings::for_session(&http);
        settings.set_user_context(Box::new(KeptAlive));
        http.finish()
            .await
            .ok()?
            .map(|stream| ReusedHttpStream::from_reusable_stream(stream, settings))
    }

    fn server_options(&self) -> Option<&HttpServerOptions> {
        Some(&self.options)
    }

    fn h2_options(&self) -> Option<H2Options> {
        let mut options = default_h2_options();
        options.max_concurrent_streams(HTTP2_STREAMS);
        options.max_header_list_size(self.runtime.limits().headers.as_u64() as u32);
        options.initial_window_size(1 << 20).initial_connection_window_size(2 << 20);
        Some(options)
    }
}

/// An SSE client answers no ping. The kernel finds it gone when keepalives go unacknowledged.
fn tcp_options() -> TcpSocketOptions {
    let mut options = TcpSocketOptions::default();
    let (idle, interval) = (IO_TIMEOUT / 2, IO_TIMEOUT / 6);
    options.tcp_keepalive =
        Some(TcpKeepalive { idle, interval, count: 3, user_timeout: IO_TIMEOUT });
    options
}

/// Takes each new connection. Pingora would wait for ever for the first bytes of a plain one, to
/// tell HTTP/2 from HTTP/1.
struct Door(Arc<Edge>);

#[async_trait]
impl ServerApp for Door {
    async fn process_new(
        self: &Arc<Self>,
        mut stream: Stream,
        shutdown: &ShutdownWatch,
    ) -> Option<Stream> {
        const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
        let patience = self.0.runtime.limits().headers_timeout;
        timeout(patience, stream.try_peek(&mut [0; PREFACE.len()])).await.ok()?.ok()?;
        self.0.process_new(stream, shutdown).await
    }
}

impl From<Response> for Outcome {
    fn from(response: Response) -> Self {
        Self::Respond(response)
    }
}
