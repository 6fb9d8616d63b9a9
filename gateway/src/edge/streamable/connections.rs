//! The connections that clients name with `Acp-Connection-Id`, and which streams each has open.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Connection, ConnectionId, Error, Reason, SessionId};
use dashmap::DashMap;
use parking_lot::Mutex;
use pingora::protocols::http::ServerSession;
use tokio::time::{Instant, interval};
use tokio_util::sync::CancellationToken;

use super::CONNECTION_ID;
use super::sent::Sent;
use crate::auth::Principal;

const TICK: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(in crate::edge) struct Connections {
    open: DashMap<ConnectionId, Arc<Named>>,
}

pub(super) struct Named {
    id: ConnectionId,
    pub(super) connection: Connection,
    /// How long the connection, and each of its streams, waits for its client to come back.
    grace: Duration,
    streams: Mutex<Streams>,
}

struct Streams {
    /// By their session, or none for the connection's own.
    known: HashMap<Option<SessionId>, Known>,
    last_used: Instant,
}

/// A stream that is open, or that can be resumed.
#[derive(Default)]
struct Known {
    /// Ends the request that serves it.
    open: Option<CancellationToken>,
    sent: Arc<tokio::sync::Mutex<Sent>>,
}

/// One request's turn at serving a stream.
pub(super) struct Stream {
    pub(super) named: Arc<Named>,
    pub(super) session: Option<SessionId>,
    pub(super) replaced: CancellationToken,
    /// Locked by the request that serves it, so a later one begins where this one has ended.
    pub(super) sent: Arc<tokio::sync::Mutex<Sent>>,
}

impl Connections {
    /// Forgets each connection that has had no stream and no request for `reuse_grace`.
    pub(in crate::edge) async fn expire_forever(&self) {
        let mut tick = interval(TICK);
        loop {
            tick.tick().await;
            self.open.retain(|_, named| {
                let streams = named.streams.lock();
                streams.known.values().any(|known| known.open.is_some())
                    || streams.last_used.elapsed() < named.grace
            });
        }
    }

    pub(in crate::edge) fn close_all(&self) {
        self.open.iter().for_each(|named| named.connection.close());
    }

    pub(super) fn insert(&self, connection: Connection) -> ConnectionId {
        let (id, streams) =
            (ConnectionId::random(), Streams { known: HashMap::new(), last_used: Instant::now() });
        // Even with no grace, a client needs a moment to open its first stream.
        let grace = connection.agent().lifecycle.reuse_grace.max(TICK);
        self.open.insert(id, Arc::new(Named { id, connection, grace, streams: streams.into() }));
        id
    }

    pub(super) fn remove(&self, named: &Named) {
        self.open.remove(&named.id);
        named.connection.close();
    }

    /// Someone else's connection is not found.
    pub(super) fn find(
        &self,
        http: &ServerSession,
        principal: &Principal,
        agent: &str,
    ) -> Result<Arc<Named>, Error> {
        let id = http.get_header(CONNECTION_ID).ok_or_else(|| {
            Reason::InvalidRequest.because("send initialize first, and then its Acp-Connection-Id")
        })?;
        let found = id
            .to_str()
            .ok()
            .and_then(|id| Some(self.open.get(&id.split('.').next()?.parse().ok()?)?.clone()));
        let named = found
            .filter(|named| {
                named.connection.caller().is(&principal.caller)
                    && named.connection.agent().name == agent
                    && !named.connection.is_closed()
            })
            .ok_or_else(|| {
                Reason::ConnectionNotFound.because("no such connection; initialize a new one")
            })?;
        named.streams.lock().last_used = Instant::now();
        Ok(named)
    }
}

impl Named {
    /// Takes the place of any request that serves this stream. That one may be half-open.
    pub(super) fn open(
        self: Arc<Self>,
        session: Option<SessionId>,
        limit: usize,
    ) -> Result<Stream, Error> {
        let mut streams = self.streams.lock();
        if streams.known.len() > limit && !streams.known.contains_key(&session) {
            streams.known.retain(|_, known| known.open.is_some());
            if streams.known.len() > limit {
                return Err(Error::at_capacity("this connection has too many streams"));
            }
        }
        let (known, replaced) =
            (streams.known.entry(session).or_default(), CancellationToken::new());
        if let Some(older) = known.open.replace(replaced.clone()) {
            older.cancel();
        }
        let sent = known.sent.clone();
        drop(streams);
        Ok(Stream { named: self, session, replaced, sent })
    }

    pub(super) fn has_stream(&self, session: SessionId) -> bool {
        self.streams.lock().known.get(&Some(session)).is_some_and(|known| known.open.is_some())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let Named { connection, grace, streams, .. } = &*self.named;
        // On the connection's stream, later messages would overtake those that a resume repeats.
        if let Some(session) = self.session {
            connection.hold(session, *grace);
        }
        let mut streams = streams.lock();
        if let Some(known) =
            streams.known.get_mut(&self.session).filter(|_| !self.replaced.is_cancelled())
        {
            known.open = None;
        }
        streams.last_used = Instant::now();
        drop(streams);
        connection.reroute();
    }
}
