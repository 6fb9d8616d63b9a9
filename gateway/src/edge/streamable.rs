//! ACP over Streamable HTTP: messages come in POSTs, and go out on SSE streams.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::settings::AgentSpec;
use acpgate_runtime::{
    Connection, ConnectionId, Context, Error, Frame, Invalid, Lanes, Reason, SessionId, Share,
    error_response,
};
use dashmap::DashMap;
use http::{HeaderName, StatusCode, header};
use parking_lot::Mutex;
use pingora::protocols::http::ServerSession;
use tokio::time::{Instant, interval, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use super::respond::{Refusal, Response};
use super::{Edge, MESSAGE_TIMEOUT, Outcome};
use crate::auth::Principal;

pub(super) const CONNECTION_ID: HeaderName = HeaderName::from_static("acp-connection-id");
const SESSION_ID: HeaderName = HeaderName::from_static("acp-session-id");
const JSON: &str = "application/json";
const EVENT_STREAM: &str = "text/event-stream";

/// The connections that clients name with `Acp-Connection-Id`.
pub(super) struct Connections {
    open: DashMap<ConnectionId, Arc<Named>>,
    /// Each agent's `reuse_grace`.
    graces: HashMap<String, Duration>,
}

struct Named {
    connection: Connection,
    streams: Mutex<Streams>,
}

struct Streams {
    /// The session of each, or none for the connection's own. The token ends the stream.
    open: HashMap<Option<SessionId>, CancellationToken>,
    last_used: Instant,
}

impl Connections {
    pub(super) fn new(agents: &[AgentSpec]) -> Self {
        let graces =
            agents.iter().map(|agent| (agent.name.clone(), agent.lifecycle.reuse_grace)).collect();
        Self { open: DashMap::new(), graces }
    }

    /// Forgets each connection that has had no stream and no request for `reuse_grace`.
    pub(super) async fn expire_forever(&self) {
        const TICK: Duration = Duration::from_secs(1);
        let mut tick = interval(TICK);
        loop {
            tick.tick().await;
            self.open.retain(|_, named| {
                let streams = named.streams.lock();
                // Even with no grace, a client needs a moment to open its first stream.
                !streams.open.is_empty()
                    || streams.last_used.elapsed() < self.graces[named.connection.agent()].max(TICK)
            });
        }
    }

    pub(super) fn close_all(&self) {
        self.open.iter().for_each(|named| named.connection.close());
    }

    /// Someone else's connection is not found.
    fn find(
        &self,
        http: &ServerSession,
        principal: &Principal,
        agent: &str,
    ) -> Result<(ConnectionId, Arc<Named>), Error> {
        let id = http.get_header(CONNECTION_ID).ok_or_else(|| {
            Reason::InvalidRequest.because("send initialize first, and then its Acp-Connection-Id")
        })?;
        let found = id
            .to_str()
            .ok()
            .and_then(|id| self.open.get(&id.parse().ok()?))
            .map(|found| (*found.key(), found.clone()));
        let (id, named) = found
            .filter(|(_, named)| {
                named.connection.owner() == principal.owner()
                    && named.connection.agent() == agent
                    && !named.connection.is_closed()
            })
            .ok_or_else(|| {
                Reason::ConnectionNotFound.because("no such connection; initialize a new one")
            })?;
        named.streams.lock().last_used = Instant::now();
        Ok((id, named))
    }
}

pub(super) async fn post(
    edge: &Edge,
    http: &mut ServerSession,
    principal: Principal,
    agent: &str,
) -> Result<Response, Refusal> {
    let content_type = http
        .get_header_bytes(header::CONTENT_TYPE)
        .split(|&byte| byte == b';')
        .next()
        .unwrap_or_default();
    if !content_type.trim_ascii().eq_ignore_ascii_case(JSON.as_bytes()) {
        let error = Reason::InvalidRequest.because("the Content-Type must be application/json");
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, error));
    }
    let named = edge.connections.find(http, &principal, agent).map(|(_, named)| named);
    if let (Err(error), Some(_)) = (&named, http.get_header(CONNECTION_ID)) {
        return Err(error.clone().into());
    }
    let body = timeout(MESSAGE_TIMEOUT, read_body(edge, http, &principal)).await;
    let (body, _share) =
        body.or_fail(Reason::InvalidRequest, "the body took too long").flatten()?;

    let rpc = |status, line| Response::empty(status).body(JSON, line);
    let refuse = |Invalid { id, error }| rpc(StatusCode::BAD_REQUEST, error_response(&id, &error));
    Ok(match (Frame::parse(&body), named) {
        (Err(invalid), _) => refuse(invalid),
        // Whatever else goes wrong is said on a stream: some clients give up on any other status.
        (Ok(frame), Ok(named)) => {
            named.connection.receive(Ok(frame)).await;
            Response::empty(StatusCode::ACCEPTED)
        }
        (Ok(frame), Err(_)) if frame.is_initialize() => {
            let connection = edge.runtime.connect(principal.owner().clone(), agent)?;
            connection.initialize(&frame).await.map_or_else(refuse, |answer| {
                let (id, streams) = (
                    ConnectionId::random(),
                    Streams { open: HashMap::new(), last_used: Instant::now() },
                );
                edge.connections
                    .open
                    .insert(id, Arc::new(Named { connection, streams: streams.into() }));
                rpc(StatusCode::OK, answer).header(CONNECTION_ID, id)
            })
        }
        (Ok(_), Err(error)) => return Err(error.into()),
    })
}

async fn read_body(
    edge: &Edge,
    http: &mut ServerSession,
    principal: &Principal,
) -> Result<(Vec<u8>, Share), Error> {
    let (limits, budget) = (edge.runtime.limits(), edge.runtime.budget(principal.owner()));
    let check = |size: usize| {
        if size > limits.max_read() { Err(limits.message_too_large()) } else { Ok(()) }
    };
    let declared = str::from_utf8(http.get_header_bytes(header::CONTENT_LENGTH))
        .ok()
        .and_then(|length| length.parse().ok());
    check(declared.unwrap_or(0))?;

    let cut = "the body was cut short";
    if http.get_header_bytes(header::EXPECT).eq_ignore_ascii_case(b"100-continue") {
        http.write_continue_response().await.or_fail(Reason::InvalidRequest, cut)?;
    }
    let (mut body, mut share) = (Vec::new(), Share::default());
    while let Some(chunk) = http.read_request_body().await.or_fail(Reason::InvalidRequest, cut)? {
        check(body.len() + chunk.len())?;
        budget.grow(&mut share, body.len() + chunk.len())?;
        body.extend_from_slice(&chunk);
    }
    Ok((body, share))
}

pub(super) fn delete(
    edge: &Edge,
    http: &ServerSession,
    principal: &Principal,
    agent: &str,
) -> Result<Response, Refusal> {
    let (id, named) = edge.connections.find(http, principal, agent)?;
    edge.connections.open.remove(&id);
    named.connection.close();
    Ok(Response::empty(StatusCode::ACCEPTED))
}

pub(super) fn get(
    edge: &Edge,
    http: &ServerSession,
    principal: Principal,
    agent: &str,
) -> Result<Outcome, Refusal> {
    let (_, named) = edge.connections.find(http, &principal, agent)?;
    let accepts = |value: &http::HeaderValue| {
        value.to_str().is_ok_and(|value| value.to_ascii_lowercase().contains(EVENT_STREAM))
    };
    if !http.req_header().headers.get_all(header::ACCEPT).iter().any(accepts) {
        return Err(Refusal::new(
            StatusCode::NOT_ACCEPTABLE,
            Reason::InvalidRequest.because("Accept must include text/event-stream"),
        ));
    }
    // Clients open a session's stream before they load it, so any id gets one. It carries only what
    // is due to this connection, and an unknown session is refused in the response to the load.
    let session = http.get_header(SESSION_ID).map(|id| {
        id.to_str().ok().and_then(|id| id.parse().ok()).unwrap_or_else(SessionId::random)
    });

    let replaced = CancellationToken::new();
    let mut streams = named.streams.lock();
    if streams.open.len() > edge.runtime.limits().requests && !streams.open.contains_key(&session) {
        return Err(Error::at_capacity("this connection has too many streams").into());
    }
    // The older stream may be half-open, and would swallow messages.
    if let Some(older) = streams.open.insert(session, replaced.clone()) {
        older.cancel();
    }
    drop(streams);
    Ok(Outcome::Events(Events { named, session, replaced, expires: principal.expires() }))
}

/// An open SSE stream.
pub(super) struct Events {
    named: Arc<Named>,
    session: Option<SessionId>,
    replaced: CancellationToken,
    expires: Instant,
}

impl Events {
    pub(super) async fn stream(self, edge: &Edge, http: &mut ServerSession) -> pingora::Result<()> {
        let mut head = Response::empty(StatusCode::OK)
            .body(EVENT_STREAM, "")
            .header(header::CACHE_CONTROL, "no-cache, no-transform")
            .header(HeaderName::from_static("x-accel-buffering"), "no");
        if !http.is_http2() {
            head = head.header(header::TRANSFER_ENCODING, "chunked");
        }
        http.write_response_header(head.head()?).await?;

        let has_stream = |session| self.named.streams.lock().open.contains_key(&Some(session));
        let lanes = self.session.map_or(Lanes::Rest(&has_stream), Lanes::Session);
        let mut ended =
            std::pin::pin!(self.replaced.run_until_cancelled(sleep_until(self.expires)));
        let mut quiet = std::pin::pin!(sleep(Duration::ZERO));
        loop {
            let mut events = Vec::new();
            let event = |message: &[u8]| {
                [b"data: ", message, b"\n\n"].iter().for_each(|part| events.extend_from_slice(part))
            };
            let _share = tokio::select! {
                biased;
                _ = &mut ended => return Ok(()),
                taken = self.named.connection.next(lanes, event) => match taken {
                    Some(share) => share,
                    None => return Ok(()),
                },
                // A proxy may hold the head back until there is a body, so this also comes first.
                () = &mut quiet => {
                    events.extend_from_slice(b": keepalive\n\n");
                    quiet.as_mut().reset(Instant::now() + edge.keepalive);
                    Share::default()
                }
                gone = http.read_body_or_idle(true) => return gone.map(drop),
            };
            if !events.is_empty() {
                http.write_response_body(events.into(), false).await?;
            }
        }
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        let mut streams = self.named.streams.lock();
        if !self.replaced.is_cancelled() {
            streams.open.remove(&self.session);
        }
        streams.last_used = Instant::now();
        drop(streams);
        self.named.connection.reroute();
    }
}
