//! Serving one SSE stream.

use std::io::Write;
use std::pin::pin;
use std::time::Duration;

use acpgate_runtime::{Error, Lanes, Reason, Share};
use pingora::protocols::http::ServerSession;
use tokio::sync::OwnedMutexGuard;
use tokio::time::{Instant, sleep};

use super::connections::Stream;
use super::sent::{Item, Sent};
use crate::auth::Principal;
use crate::edge::Edge;
use crate::edge::cors::Cors;
use crate::edge::respond::{EVENT_STREAM, KEEPALIVE, Response, cut_short};

pub(in crate::edge) struct Events {
    stream: Stream,
    sent: OwnedMutexGuard<Sent>,
    /// What was sent after the last event that the client has.
    missed: Vec<Item>,
    principal: Principal,
}

/// Events that are ready to be written.
struct Batch {
    bytes: Vec<u8>,
    last_id: u64,
}

impl Events {
    /// Goes on after the event `last`, or else after the last that was written.
    pub(super) async fn resume(
        stream: Stream,
        last: Option<u64>,
        principal: Principal,
    ) -> Result<Self, Error> {
        let mut sent = stream.sent.clone().lock_owned().await;
        let last = last.unwrap_or(sent.written);
        let missed = sent.after(last).ok_or_else(|| {
            Reason::ConnectionNotFound.because("the stream cannot go on from that event; initialize a new connection, and load the session")
        })?;
        sent.written = last;
        Ok(Self { stream, sent, missed, principal })
    }

    pub(in crate::edge) async fn serve(
        mut self: Box<Self>,
        edge: &Edge,
        cors: &Cors,
        http: &mut ServerSession,
    ) -> pingora::Result<()> {
        let (replaced, principal) = (self.stream.replaced.clone(), self.principal.clone());
        let serving = async {
            cors.open(Response::stream(EVENT_STREAM)).send_head(http).await?;
            tokio::select! {
                repeated = Box::pin(self.repeat(http)) => repeated?,
                _ = principal.ended() => return Err(cut_short()),
            }
            self.follow(edge.keepalive(), http).await
        };
        // A write may have been cut in the middle, so the HTTP connection cannot be used again.
        replaced.run_until_cancelled(serving).await.unwrap_or_else(|| Err(cut_short()))
    }

    async fn repeat(&mut self, http: &mut ServerSession) -> pingora::Result<()> {
        for item in std::mem::take(&mut self.missed) {
            match item {
                Item::Message(message) => {
                    let mut batch = self.batch();
                    batch.push(&message);
                    self.write(batch, http).await?;
                }
                Item::Updates(mut updates) => {
                    while !updates.seqs.is_empty() {
                        let (mut batch, connection) = (self.batch(), &self.stream.named.connection);
                        let repeated =
                            connection.repeat(&mut updates, |message, _| batch.push(message));
                        let Some(_share) = repeated.await else {
                            // The session has been deleted, so this connection can never be whole again.
                            connection.close();
                            return Err(cut_short());
                        };
                        self.write(batch, http).await?;
                    }
                }
            }
        }
        Ok(())
    }

    async fn follow(
        &mut self,
        keepalive: Duration,
        http: &mut ServerSession,
    ) -> pingora::Result<()> {
        let named = self.stream.named.clone();
        let has_stream = |session| named.has_stream(session);
        let lanes = self.stream.session.map_or(Lanes::Rest(&has_stream), Lanes::Session);
        let principal = self.principal.clone();
        let (mut ended, mut quiet) = (pin!(principal.ended()), pin!(sleep(Duration::ZERO)));
        loop {
            let mut batch = self.batch();
            let event = |message: &[u8], source| {
                self.sent.push(message, source);
                batch.push(message);
            };
            let _share = tokio::select! {
                biased;
                _ = &mut ended => return Ok(()),
                taken = named.connection.next(lanes, event) => match taken {
                    Some(share) => share,
                    None => return Ok(()),
                },
                // A proxy may hold the head back until there is a body, so this also comes first.
                () = &mut quiet => {
                    batch.bytes.extend_from_slice(KEEPALIVE);
                    quiet.as_mut().reset(Instant::now() + keepalive);
                    Share::default()
                }
                gone = http.read_body_or_idle(true) => return gone.map(drop),
            };
            self.write(batch, http).await?;
        }
    }

    fn batch(&self) -> Batch {
        Batch { bytes: Vec::new(), last_id: self.sent.written }
    }

    async fn write(&mut self, batch: Batch, http: &mut ServerSession) -> pingora::Result<()> {
        if !batch.bytes.is_empty() {
            http.write_response_body(batch.bytes.into(), false).await?;
        }
        self.sent.written = batch.last_id;
        Ok(())
    }
}

impl Batch {
    fn push(&mut self, message: &[u8]) {
        self.last_id += 1;
        write!(self.bytes, "id: {}\ndata: ", self.last_id).expect("a vector takes any write");
        self.bytes.extend_from_slice(message);
        self.bytes.extend_from_slice(b"\n\n");
    }
}
