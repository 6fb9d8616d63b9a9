//! The edge: Pingora's listener, and the life of its connections.

mod body;
mod cors;
mod feed;
mod head;
mod hop;
mod preview;
mod proxy;
mod respond;
mod rest;
mod routes;
mod streamable;
mod websocket;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Access, Error, NodeStream, Reason, Runtime};
use async_trait::async_trait;
use dashmap::DashSet;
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
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub(crate) use body::MESSAGE_TIMEOUT;
use cors::Cors;
pub(crate) use respond::{ERROR, status_of};
use respond::{Refusal, Response};
pub(crate) use routes::routes;
use streamable::Connections;

use crate::auth::{Principal, Tokens};
use crate::config::Live;

/// How long a connection may wait for its next request. A balancer should give up first, at 60 s.
const IDLE_TIMEOUT: Duration = Duration::from_secs(75);
/// How long a client may take over one read or write of a request.
const IO_TIMEOUT: Duration = Duration::from_secs(60);
/// How long streams have to send their last messages at a shutdown.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);
const READY_TIMEOUT: Duration = Duration::from_secs(2);
/// However low `limits.connections` is, this many may be waiting to send their first request.
const MIN_SILENT: usize = 1024;
/// Each SSE stream takes one, and POSTs must not wait behind them.
const HTTP2_STREAMS: u32 = 1024;

pub(crate) struct Edge {
    runtime: Arc<Runtime>,
    tokens: Tokens,
    live: Live,
    /// The port that it listens on.
    port: u16,
    /// The peers whose connections have not sent a request yet.
    silent: DashSet<SocketAddr>,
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
    Feed(Box<feed::Feed>, Principal),
    Preview(Box<preview::Passage>),
    Hop(hop::Hop),
}

/// Marks an HTTP/1 connection that has served a request.
struct KeptAlive;

impl Edge {
    pub(crate) fn start(
        listener: TcpListener,
        from_nodes: mpsc::Receiver<NodeStream>,
        live: Live,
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
            live: live.clone(),
            port: listener.local_addr()?.port(),
            silent: DashSet::new(),
            connections: Connections::default(),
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
        if live.load().tls.is_some() {
            let mut tls = TlsSettings::intermediate("", "")?;
            tls.set_cert_resolver(Arc::new(Certificate(live)));
            tls.enable_h2();
            endpoint = endpoint.tls(tls);
        }
        let mut service = Service::new("edge".into(), Door(edge.clone()));
        service.add_listener(endpoint);
        tokio::spawn(async move {
            service.start_service(Some(Arc::new(fds.into())), shutdown, 1).await
        });

        tokio::spawn(edge.clone().serve_nodes(from_nodes));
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

    async fn decide(&self, http: &mut ServerSession, cors: &mut Cors) -> Result<Outcome, Refusal> {
        head::check_size(http.req_header(), self.runtime.limits().headers)?;
        if let Some(origin) = self.preview_origin(http.req_header()) {
            return Ok(Box::pin(self.admit_preview(http, origin)).await?);
        }
        *cors = Cors::check(http.req_header(), &self.live.load().allowed_origins)?;
        match cors.preflight(http.req_header()) {
            Some(preflight) => Ok(preflight.into()),
            None => self.route(http).await,
        }
    }

    /// Waits until what `principal` has under way must end.
    async fn until_cut(&self, principal: &Principal) -> Error {
        tokio::select! {
            why = principal.ended() => Reason::Unauthorized.because(why),
            () = self.stopping.cancelled() => Error::shutting_down(),
        }
    }

    /// Unset if the response was not written whole.
    async fn stream(
        &self,
        principal: &Principal,
        writing: impl Future<Output = pingora::Result<()>>,
    ) -> Option<()> {
        tokio::select! {
            written = writing => written.ok(),
            _ = self.until_cut(principal) => None,
        }
    }

    /// The longest silence on a stream.
    fn keepalive(&self) -> Duration {
        self.live.load().keepalive
    }
}

#[async_trait]
impl HttpServerApp for Edge {
    async fn process_new_http(
        self: &Arc<Self>,
        mut http: ServerSession,
        _: &ShutdownWatch,
    ) -> Option<ReusedHttpStream> {
        let (is_first, limits) =
            (http.take_connection_user_context().is_none(), self.runtime.limits());
        let patience = if is_first { limits.headers_timeout } else { IDLE_TIMEOUT };
        match timeout(patience, head::read(&mut http, limits.headers, is_first)).await {
            Ok(Ok(true)) => {}
            Ok(Err(error)) if *error.etype() == head::TOO_LARGE => {
                return http.respond_error(431).await.ok().and(None);
            }
            Ok(Err(error)) if *error.etype() == pingora::ErrorType::InvalidHTTPHeader => {
                return http.respond_error(400).await.ok().and(None);
            }
            _ => return None,
        }
        if let Some(peer) = http.client_addr().and_then(|peer| peer.as_inet()) {
            self.silent.remove(peer);
        }
        http.set_read_timeout(Some(IO_TIMEOUT));
        http.set_write_timeout(Some(IO_TIMEOUT));
        http.set_total_drain_timeout(Some(FLUSH_TIMEOUT));
        if http.get_keepalive().is_some() {
            http.set_keepalive(Some(IDLE_TIMEOUT.as_secs()));
        }

        let mut cors = Cors::default();
        let outcome = self.decide(&mut http, &mut cors).await;
        match outcome.unwrap_or_else(|refusal| refusal.into_response().into()) {
            Outcome::Respond(response) => cors.open(response).send(&mut http).await.ok()?,
            Outcome::Events(events) => {
                self.streams.track_future(events.serve(self, &cors, &mut http)).await.ok()?
            }
            Outcome::Feed(feed, principal) => {
                self.stream(&principal, Box::pin(feed.serve(&cors, &mut http))).await?
            }
            Outcome::Preview(passage) => {
                let (principal, session) = (passage.principal.clone(), passage.session.clone());
                let serving = async {
                    tokio::select! {
                        served = passage.serve(&mut http) => served,
                        _ = self.runtime.until_denied(&principal.caller, &session, Access::Drive) => Err(respond::cut_short()),
                    }
                };
                self.stream(&principal, Box::pin(serving)).await?
            }
            Outcome::Hop(hop) => Box::pin(hop.serve(self, &mut http)).await.ok()?,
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

/// Takes each new connection, and drops one that sends no request in time. Pingora would wait for
/// ever for the preface of HTTP/2.
struct Door(Arc<Edge>);

#[async_trait]
impl ServerApp for Door {
    async fn process_new(
        self: &Arc<Self>,
        stream: Stream,
        shutdown: &ShutdownWatch,
    ) -> Option<Stream> {
        let (edge, peer) = (&self.0, *stream.get_socket_digest()?.peer_addr()?.as_inet()?);
        if edge.silent.len() >= edge.runtime.limits().connections.max(MIN_SILENT) {
            return None;
        }
        edge.silent.insert(peer);
        let mut serving = edge.process_new(stream, shutdown);
        let served = timeout(edge.runtime.limits().headers_timeout, &mut serving).await;
        match (served, edge.silent.remove(&peer)) {
            (Ok(reusable), _) => reusable,
            (Err(_), None) => serving.await,
            (Err(_), Some(_)) => None,
        }
    }
}

/// The one that is configured now.
struct Certificate(Live);

impl ResolvesServerCert for Certificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.load().tls.clone()
    }
}

impl std::fmt::Debug for Certificate {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Certificate")
    }
}

impl From<Response> for Outcome {
    fn from(response: Response) -> Self {
        Self::Respond(response)
    }
}
