//! What waits to go to one client: a lane for each session, and the messages that belong to none.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::lane::{BATCH, FRAME_OVERHEAD, Held, Item, Lane, Read};
use super::render::{Reader, Source, Updates, View};
use crate::acp::Method;
use crate::acp::capabilities::Gates;
use crate::journal::{Page, Pass, Span};
use crate::session::{Access, Command, Handle, Sessions, Ticket};
use crate::settings::Limits;
use crate::store::{Row, Store};
use crate::{Budget, Caller, Error, Reason, Result, SessionId, Share};

/// Which of a connection's messages a stream carries.
#[derive(Clone, Copy)]
pub enum Lanes<'a> {
    All,
    Session(SessionId),
    /// All but those of the sessions that have a stream of their own.
    Rest(&'a (dyn Fn(SessionId) -> bool + Sync)),
}

pub(crate) struct Outbox {
    /// Marks this client's prompts in journals.
    pub(crate) origin: u64,
    pub(crate) caller: Caller,
    store: Arc<dyn Store>,
    limits: Arc<Limits>,
    budget: Budget,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    gates: Gates,
    is_closed: bool,
    /// Messages that belong to no session.
    own: VecDeque<Vec<u8>>,
    lanes: Vec<Lane>,
    /// The lane to serve first next time.
    turn: usize,
    /// The requests that sessions have yet to answer, by their id as JSON text.
    requests: HashMap<String, (SessionId, Ticket)>,
    held: Held,
    /// Covers the responses that wait.
    backlog: Share,
}

/// Why [`State::take`] stopped.
enum Taken {
    Some,
    /// The store must be read from this entry.
    Read(SessionId, u64),
    Nothing {
        retry_at: Option<Instant>,
    },
}

fn opens(method: Method) -> bool {
    matches!(method, Method::New | Method::Load | Method::Resume)
}

impl Outbox {
    pub(super) fn new(sessions: &Sessions, caller: Caller) -> Arc<Self> {
        Self::with_origin(sessions, caller, rand::random::<u32>().into())
    }

    pub(crate) fn with_origin(sessions: &Sessions, caller: Caller, origin: u64) -> Arc<Self> {
        Arc::new(Self {
            origin,
            store: sessions.store.clone(),
            limits: sessions.limits.clone(),
            budget: sessions.budget.of(&caller.owner.tenant),
            caller,
            state: Mutex::default(),
            changed: Notify::new(),
        })
    }

    pub(super) fn set_gates(&self, gates: Gates) {
        self.state.lock().gates = gates;
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    /// Returns the sessions that the client was attached to.
    pub(super) fn close(&self) -> Vec<Handle> {
        self.change(|state| {
            state.is_closed = true;
            state.lanes.iter_mut().filter_map(|lane| lane.handle.take()).collect()
        })
    }

    /// Closes it, and detaches its client from every session.
    pub(crate) fn end(self: &Arc<Self>) {
        self.close().iter().for_each(|handle| handle.try_send(Command::Detach(self.clone())));
    }

    pub(crate) fn attached(&self, session: SessionId) -> Option<Handle> {
        self.state.lock().lane(session)?.handle.clone()
    }

    /// The session has ended.
    pub(crate) fn forget(&self, session: SessionId) {
        self.change(|state| state.lane(session).map(|lane| lane.handle = None));
    }

    /// The client may no longer see the session, so it gets nothing more of it but responses.
    pub(crate) fn expel(&self, session: SessionId) {
        self.change(|State { lanes, held, .. }| {
            lanes.iter_mut().find(|lane| lane.session == session).map(|lane| lane.expel(held))
        });
    }

    pub(crate) fn open_request(&self, id: &str) -> Option<(SessionId, Ticket)> {
        self.state.lock().requests.get(id).copied()
    }

    pub(super) fn mark_answered(&self, session: SessionId, question: u64) {
        if let Some(lane) = self.state.lock().lane(session) {
            lane.asked.retain(|asked| *asked != question);
        }
    }

    /// Attaches the client to `session`, and notes that a response is due. Returns the handle to use,
    /// since two relays to one session would each bring every event.
    pub(super) fn begin_request(
        &self,
        session: &Handle,
        method: Method,
        id: &str,
        ticket: Ticket,
    ) -> Result<Handle> {
        let mut state = self.state.lock();
        let limit = self.limits.requests;
        if state.requests.contains_key(id) {
            return Err(Reason::InvalidRequest.because("a request with this id is still open"));
        } else if state.requests.len() >= limit {
            return Err(Error::at_capacity(format!("this connection has {limit} open requests")));
        } else if state.lane(session.id).is_none() {
            if state.lanes.len() >= limit {
                return Err(Error::at_capacity(format!(
                    "this connection has {limit} sessions; close one"
                )));
            }
            state.lanes.reserve_exact(1);
            state.lanes.push(Lane::new(session.id));
        }
        state.requests.insert(id.into(), (session.id, ticket));
        let is_closed = state.is_closed;
        let mut session = session.clone();
        if let Some(lane) = state.lane(session.id) {
            session =
                lane.handle.take().filter(|known| known.elsewhere.is_some()).unwrap_or(session);
            lane.handle = (!is_closed).then(|| session.clone());
            lane.openings += usize::from(opens(method));
        }
        Ok(session)
    }

    pub(super) fn end_request(&self, session: SessionId, method: Method, id: &str, line: Vec<u8>) {
        self.change(|state| {
            state.requests.remove(id);
            if !state.admit_frame(&line, self) {
                return;
            }
            let has_requests = state.requests.values().any(|(other, _)| *other == session);
            match state.lane(session) {
                Some(lane) => {
                    lane.items.push_back(Item::Response { line, opens: opens(method) });
                    lane.handle.take_if(|_| method == Method::Close && !has_requests);
                }
                None => state.own.push_back(line),
            }
        });
    }

    /// Queues a message that belongs to no session.
    pub(super) fn push_frame(&self, line: Vec<u8>) {
        self.change(|state| {
            if state.admit_frame(&line, self) {
                state.own.push_back(line);
            }
        });
    }

    /// Queues entries that were stored earlier.
    pub(crate) fn push_spans(&self, session: SessionId, spans: impl IntoIterator<Item = Span>) {
        self.change(|state| {
            if let Some(lane) = state.lane(session) {
                lane.items.extend(spans.into_iter().map(Item::Stored));
            }
        });
    }

    /// Queues entries that have just been stored. Returns whether the client is still attached.
    pub(crate) fn push_page(&self, session: SessionId, page: &Arc<Page>) -> bool {
        self.change(|State { lanes, held, .. }| {
            let lane =
                lanes.iter_mut().find(|lane| lane.session == session && lane.handle.is_some());
            lane.map(|lane| lane.push_page(page, held)).is_some()
        })
    }

    pub(super) fn hold(&self, session: SessionId, time: Duration) {
        if let Some(lane) = self.state.lock().lane(session) {
            lane.held_until = Some(Instant::now() + time);
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_waiters();
        result
    }

    pub(super) fn reroute(&self) {
        self.changed.notify_waiters();
    }

    /// See [`super::Connection::next`].
    pub(super) async fn next(
        &self,
        lanes: Lanes<'_>,
        mut sink: impl FnMut(&[u8], Source),
    ) -> Option<Share> {
        let (mut read, mut share) = (None, Share::default());
        loop {
            let changed = self.changed.notified();
            let (taken, is_closed) = {
                let mut state = self.state.lock();
                (state.take(lanes, self, read.take(), &mut sink), state.is_closed)
            };
            match taken {
                Taken::Some => return Some(share),
                _ if is_closed => return None,
                Taken::Nothing { retry_at: None } => changed.await,
                Taken::Nothing { retry_at: Some(at) } => {
                    drop(Box::pin(timeout_at(at, changed)).await)
                }
                Taken::Read(session, first) => {
                    let pages = Box::pin(self.read(session, first, &mut share)).await?;
                    read = Some(Read { session, first, pages });
                }
            }
        }
    }

    /// Waits for what is due from one session, to pass it on as it is. Returns nothing once no more will
    /// come. Cancel-safe.
    pub(crate) async fn take_items(&self, session: SessionId) -> Option<VecDeque<Item>> {
        loop {
            let changed = self.changed.notified();
            {
                let state = &mut *self.state.lock();
                let (is_closed, is_owed) = (state.is_closed, !state.requests.is_empty());
                let lane = state.lane(session)?;
                let (items, is_attached) = (std::mem::take(&mut lane.items), lane.handle.is_some());
                if !items.is_empty() {
                    (state.held, state.backlog) = Default::default();
                    return Some(items);
                } else if is_closed || !(is_attached || is_owed) {
                    return None;
                }
            }
            changed.await;
        }
    }

    /// See [`super::Connection::repeat`].
    pub(super) async fn repeat(
        &self,
        &mut Updates { session, ref mut seqs, is_replayed }: &mut Updates,
        mut sink: impl FnMut(&[u8], Source),
    ) -> Option<Share> {
        // Without a lane, the client has left the session or been expelled from it.
        self.state.lock().lane(session)?;
        let mut share = Share::default();
        let pages =
            self.read(session, seqs.start, &mut share).await.filter(|pages| !pages.is_empty())?;
        let reader =
            Reader { gates: self.state.lock().gates, origin: self.origin, may_answer: false };
        let mut span = Span {
            first: seqs.start,
            last: seqs.end - 1,
            pass: if is_replayed { Pass::CatchUp } else { Pass::Live },
        };
        View { session, reader, pass: span.pass, asked: &mut Vec::new() }
            .render_span(&mut span, &pages, &mut sink);
        seqs.start = span.first;
        Some(share)
    }

    /// Reads a batch from the store, once the budget has room for its largest page.
    async fn read(&self, session: SessionId, first: u64, share: &mut Share) -> Option<Vec<Page>> {
        let mut read = async || {
            let mut rows = self.store.read(session, first, BATCH).await?;
            let largest = rows.iter().map(|row| row.size).max().unwrap_or(0);
            if self.budget.grow(share, largest).is_err() {
                drop(rows);
                self.budget.wait_to_grow(share, largest).await;
                rows = self.store.read(session, first, BATCH).await?;
            }
            rows.iter().map(Row::unpack).collect::<Result<_>>()
        };
        let failed = |error| {
            // Going on would leave a gap that the client could not see.
            tracing::error!(%session, %error, "a client's events could not be read");
            self.close();
        };
        read().await.map_err(failed).ok()
    }
}

impl State {
    fn lane(&mut self, session: SessionId) -> Option<&mut Lane> {
        self.lanes.iter_mut().find(|lane| lane.session == session)
    }

    /// Responses are not in the journal, so a client that never reads them is given up.
    fn admit_frame(&mut self, line: &[u8], outbox: &Outbox) -> bool {
        self.is_closed |= self.held.frames > outbox.limits.max_message()
            || outbox.budget.grow(&mut self.backlog, self.held.frames).is_err();
        if !self.is_closed {
            self.held.frames += line.len() + FRAME_OVERHEAD;
        }
        !self.is_closed
    }

    /// Gives `sink` what is ready on one lane. `read` is what the store returned for a span.
    fn take(
        &mut self,
        lanes: Lanes,
        outbox: &Outbox,
        read: Option<Read>,
        sink: &mut impl FnMut(&[u8], Source),
    ) -> Taken {
        if !matches!(lanes, Lanes::Session(_)) && !self.own.is_empty() && read.is_none() {
            for line in std::mem::take(&mut self.own) {
                self.held.frames -= line.len() + FRAME_OVERHEAD;
                sink(&line, Source::Other);
            }
            self.sweep();
            return Taken::Some;
        }

        let mut retry_at: Option<Instant> = None;
        let mut is_due = |lane: &Lane| match lanes {
            _ if lane.items.is_empty() => false,
            Lanes::All => true,
            Lanes::Session(session) => lane.session == session,
            Lanes::Rest(has_stream) if has_stream(lane.session) => false,
            Lanes::Rest(_) => {
                match lane.held_until.filter(|until| lane.openings == 0 && *until > Instant::now())
                {
                    Some(until) => {
                        retry_at = Some(retry_at.map_or(until, |at| at.min(until)));
                        false
                    }
                    None => true,
                }
            }
        };
        let count = self.lanes.len();
        let Some(at) =
            (0..count).map(|step| (self.turn + step) % count).find(|at| is_due(&self.lanes[*at]))
        else {
            self.sweep();
            return Taken::Nothing { retry_at };
        };

        let lane = &mut self.lanes[at];
        let may_answer = lane
            .handle
            .as_ref()
            .is_some_and(|handle| handle.acl.access(&outbox.caller) >= Some(Access::Drive));
        let reader = Reader { gates: self.gates, origin: outbox.origin, may_answer };
        if let Err(first) = lane.drain(reader, &mut self.held, read, sink) {
            self.turn = at;
            return Taken::Read(lane.session, first);
        }
        self.turn = at + 1;
        self.sweep();
        Taken::Some
    }

    fn sweep(&mut self) {
        if self.held.frames == 0 {
            self.backlog = Share::default();
        }
        let requests = &self.requests;
        self.lanes.retain(|lane| {
            lane.handle.is_some()
                || !lane.items.is_empty()
                || requests.values().any(|(session, _)| *session == lane.session)
        });
    }
}
