//! What waits to go to one client, in a lane for each session.
//!
//! A lane is a cursor on its session's journal. Pages wait in memory while the client keeps up.
//! When it lags, the lane notes only which entries are due, and reads them from the store later. So
//! a slow client costs no memory and stalls nobody.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::render::View;
use crate::acp::Method;
use crate::acp::capabilities::Gates;
use crate::journal::Page;
use crate::session::{Handle, Ticket};
use crate::settings::Limits;
use crate::store::{Row, Store};
use crate::{Budget, Error, Reason, Result, SessionId, Share};

/// How much of a connection's pages may wait in memory.
const MAX_PAGE_BYTES: usize = 1024 * 1024;
/// How much one call of [`Outbox::next`] gives out, at about the most.
const BATCH: usize = 256 * 1024;
/// What a frame costs beyond its text, so that tiny ones are bounded too.
const FRAME_OVERHEAD: usize = 1024;
/// After a session is opened over HTTP, its updates wait this long for the session's own stream.
/// Some clients open that stream while their prompt is on its way, and two streams keep no order.
const STREAM_WAIT: Duration = Duration::from_millis(500);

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
    pub(super) origin: u64,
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
    page_bytes: usize,
    frame_bytes: usize,
}

struct Lane {
    session: SessionId,
    /// Unset once the client has left the session. The lane goes when it has nothing more to send.
    handle: Option<Handle>,
    items: VecDeque<Item>,
    asked: Vec<u64>,
    /// New, load and resume requests whose responses have not gone out.
    openings: usize,
    /// Until then, only the session's own stream carries this lane.
    held_until: Option<Instant>,
}

enum Item {
    Page(Arc<Page>),
    Stored(Span),
    Response { line: Vec<u8>, opens: bool },
}

/// Entries that are to be read from the store.
#[derive(Clone, Copy, PartialEq)]
struct Span {
    first: u64,
    last: u64,
    is_history: bool,
}

/// Why [`State::take`] stopped.
enum Taken {
    Some,
    Read(SessionId, Span),
    Nothing { retry_at: Option<Instant> },
}

fn opens(method: Method) -> bool {
    matches!(method, Method::New | Method::Load | Method::Resume)
}

impl Outbox {
    pub(super) fn new(store: Arc<dyn Store>, limits: Arc<Limits>, budget: Budget) -> Self {
        Self {
            origin: rand::random::<u32>().into(),
            store,
            limits,
            budget,
            state: Mutex::default(),
            changed: Notify::new(),
        }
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

    pub(super) fn attached(&self, session: SessionId) -> Option<Handle> {
        self.state.lock().lane(session)?.handle.clone()
    }

    /// The session has ended.
    pub(crate) fn forget(&self, session: SessionId) {
        self.change(|state| state.lane(session).map(|lane| lane.handle = None));
    }

    pub(super) fn open_request(&self, id: &str) -> Option<(SessionId, Ticket)> {
        self.state.lock().requests.get(id).copied()
    }

    pub(super) fn mark_answered(&self, session: SessionId, question: u64) {
        if let Some(lane) = self.state.lock().lane(session) {
            lane.asked.retain(|asked| *asked != question);
        }
    }

    /// Attaches the client to `session`, and notes that a response is due.
    pub(super) fn begin_request(
        &self,
        session: &Handle,
        method: Method,
        id: &str,
        ticket: Ticket,
    ) -> Result<()> {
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
        if let Some(lane) = state.lane(session.id) {
            lane.handle = (!is_closed).then(|| session.clone());
            lane.openings += usize::from(opens(method));
        }
        Ok(())
    }

    pub(super) fn end_request(&self, session: SessionId, method: Method, id: &str, line: Vec<u8>) {
        self.change(|state| {
            state.requests.remove(id);
            if !state.admit_frame(&line, &self.limits) {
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
            if state.admit_frame(&line, &self.limits) {
                state.own.push_back(line);
            }
        });
    }

    /// Queues the session's journal up to the entry `last`.
    pub(crate) fn push_history(&self, session: SessionId, last: u64) {
        self.change(|state| {
            if let Some(lane) = state.lane(session).filter(|_| last > 0) {
                lane.items.push_back(Item::Stored(Span { first: 1, last, is_history: true }));
            }
        });
    }

    /// Queues stored entries. Returns whether the client is still attached.
    pub(crate) fn push_page(&self, session: SessionId, page: &Arc<Page>) -> bool {
        self.change(|state| {
            let has_room = state.page_bytes + page.lines.len() <= MAX_PAGE_BYTES;
            let Some(lane) = state.lane(session).filter(|lane| lane.handle.is_some()) else {
                return false;
            };
            match lane.items.back_mut() {
                Some(Item::Stored(span)) if !span.is_history && span.last + 1 == page.first => {
                    span.last = page.head.seq
                }
                _ if has_room => {
                    lane.items.push_back(Item::Page(page.clone()));
                    state.page_bytes += page.lines.len();
                }
                _ => lane.items.push_back(Item::Stored(Span {
                    first: page.first,
                    last: page.head.seq,
                    is_history: false,
                })),
            }
            true
        })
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
        mut sink: impl FnMut(&[u8]),
    ) -> Option<Share> {
        let (mut read, mut share) = (None, Share::default());
        loop {
            let changed = self.changed.notified();
            let (taken, is_closed) = {
                let mut state = self.state.lock();
                (state.take(lanes, self.origin, read.take(), &mut sink), state.is_closed)
            };
            match taken {
                Taken::Some => return Some(share),
                _ if is_closed => return None,
                Taken::Nothing { retry_at: None } => changed.await,
                Taken::Nothing { retry_at: Some(at) } => {
                    drop(Box::pin(timeout_at(at, changed)).await)
                }
                Taken::Read(session, span) => {
                    let pages = Box::pin(self.read(session, span.first, &mut share)).await?;
                    read = Some((session, span.first, pages));
                }
            }
        }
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
    fn admit_frame(&mut self, line: &[u8], limits: &Limits) -> bool {
        self.is_closed |= self.frame_bytes > limits.max_message();
        if !self.is_closed {
            self.frame_bytes += line.len() + FRAME_OVERHEAD;
        }
        !self.is_closed
    }

    /// Gives `sink` what is ready on one lane. `read` is what the store returned for a span.
    fn take(
        &mut self,
        lanes: Lanes,
        origin: u64,
        mut read: Option<(SessionId, u64, Vec<Page>)>,
        sink: &mut impl FnMut(&[u8]),
    ) -> Taken {
        if !matches!(lanes, Lanes::Session(_)) && !self.own.is_empty() && read.is_none() {
            for line in std::mem::take(&mut self.own) {
                self.frame_bytes -= line.len() + FRAME_OVERHEAD;
                sink(&line);
            }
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
        let mut view = View {
            session: lane.session,
            gates: self.gates,
            origin,
            is_history: false,
            asked: &mut lane.asked,
        };
        let mut size = 0;
        while size < BATCH
            && let Some(item) = lane.items.pop_front()
        {
            match item {
                Item::Page(page) => {
                    self.page_bytes -= page.lines.len();
                    size += page.lines.len();
                    page.entries().for_each(|entry| view.render(&entry, sink));
                }
                Item::Response { line, opens } => {
                    self.frame_bytes -= line.len() + FRAME_OVERHEAD;
                    size += line.len();
                    sink(&line);
                    if opens {
                        lane.openings -= 1;
                        lane.held_until = Some(Instant::now() + STREAM_WAIT);
                        break;
                    }
                }
                Item::Stored(mut span) => {
                    let Some((.., pages)) = read.take_if(|(session, first, _)| {
                        (*session, *first) == (lane.session, span.first)
                    }) else {
                        lane.items.push_front(Item::Stored(span));
                        if size > 0 {
                            break;
                        }
                        self.turn = at;
                        return Taken::Read(lane.session, span);
                    };
                    view.is_history = span.is_history;
                    let due = pages
                        .iter()
                        .flat_map(Page::entries)
                        .filter(|entry| (span.first..=span.last).contains(&entry.seq));
                    due.for_each(|entry| view.render(&entry, sink));
                    // No page means that the session has been deleted.
                    span.first = pages.last().map_or(u64::MAX, |page| page.head.seq + 1);
                    if span.first <= span.last {
                        lane.items.push_front(Item::Stored(span));
                    }
                    break;
                }
            }
        }
        self.turn = at + 1;
        self.sweep();
        Taken::Some
    }

    fn sweep(&mut self) {
        let requests = &self.requests;
        self.lanes.retain(|lane| {
            lane.handle.is_some()
                || !lane.items.is_empty()
                || requests.values().any(|(session, _)| *session == lane.session)
        });
    }
}

impl Lane {
    fn new(session: SessionId) -> Self {
        Self {
            session,
            handle: None,
            items: VecDeque::new(),
            asked: Vec::new(),
            openings: 0,
            held_until: None,
        }
    }
}
