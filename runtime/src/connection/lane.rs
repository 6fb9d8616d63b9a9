//! What waits to go to one client from one session: a cursor on that session's journal.
//!
//! Pages wait in memory while the client keeps up. When it lags, the lane notes only which entries
//! are due, and reads them from the store later. So a slow client costs no memory and stalls nobody.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::render::{Reader, Source, View};
use crate::SessionId;
use crate::journal::{Page, Pass, Span};
use crate::session::Handle;

/// How much a lane gives out at once, at about the most.
pub(super) const BATCH: usize = 256 * 1024;
/// What a frame costs beyond its text, so that tiny ones are bounded too.
pub(super) const FRAME_OVERHEAD: usize = 1024;
/// How much of a connection's pages may wait in memory.
const MAX_PAGE_BYTES: usize = 1024 * 1024;
/// After a session is opened over HTTP, its updates wait this long for the session's own stream.
/// Some clients open that stream while their prompt is on its way, and two streams keep no order.
const STREAM_WAIT: Duration = Duration::from_millis(500);

pub(super) struct Lane {
    pub(super) session: SessionId,
    /// Unset once the client has left the session. The lane goes when it has nothing more to send.
    pub(super) handle: Option<Handle>,
    pub(super) items: VecDeque<Item>,
    /// The questions that the client has been asked, and has not answered.
    pub(super) asked: Vec<u64>,
    /// New, load and resume requests whose responses have not gone out.
    pub(super) openings: usize,
    /// Until then, only the session's own stream carries this lane.
    pub(super) held_until: Option<Instant>,
}

pub(crate) enum Item {
    Page(Arc<Page>),
    /// Entries that are to be read from the store.
    Stored(Span),
    Response {
        line: Vec<u8>,
        opens: bool,
    },
}

/// How much of a connection's messages waits in memory.
#[derive(Default)]
pub(super) struct Held {
    pages: usize,
    pub(super) frames: usize,
}

/// What the store returned for the span that begins at `first`.
pub(super) struct Read {
    pub(super) session: SessionId,
    pub(super) first: u64,
    pub(super) pages: Vec<Page>,
}

impl Lane {
    pub(super) fn new(session: SessionId) -> Self {
        Self {
            session,
            handle: None,
            items: VecDeque::new(),
            asked: Vec::new(),
            openings: 0,
            held_until: None,
        }
    }

    pub(super) fn push_page(&mut self, page: &Arc<Page>, held: &mut Held) {
        let span = Span { first: page.first, last: page.head.seq, pass: Pass::Live };
        match self.items.back_mut() {
            Some(Item::Stored(before))
                if before.pass == Pass::Live && before.last + 1 == span.first =>
            {
                before.last = span.last
            }
            _ if held.pages + page.lines.len() <= MAX_PAGE_BYTES => {
                self.items.push_back(Item::Page(page.clone()));
                held.pages += page.lines.len();
            }
            _ => self.items.push_back(Item::Stored(span)),
        }
    }

    pub(super) fn expel(&mut self, held: &mut Held) {
        self.handle = None;
        self.items.retain(|item| {
            held.pages -= if let Item::Page(page) = item { page.lines.len() } else { 0 };
            matches!(item, Item::Response { .. })
        });
    }

    /// Gives `sink` a batch. If that begins with entries that are not in `read`, returns the first.
    pub(super) fn drain(
        &mut self,
        reader: Reader,
        held: &mut Held,
        read: Option<Read>,
        sink: &mut impl FnMut(&[u8], Source),
    ) -> Result<(), u64> {
        let mut view =
            View { session: self.session, reader, pass: Pass::Live, asked: &mut self.asked };
        let mut size = 0;
        while size < BATCH
            && let Some(item) = self.items.pop_front()
        {
            match item {
                Item::Page(page) => {
                    held.pages -= page.lines.len();
                    size += page.lines.len();
                    page.entries().for_each(|entry| view.render(&entry, sink));
                }
                Item::Response { line, opens } => {
                    held.frames -= line.len() + FRAME_OVERHEAD;
                    size += line.len();
                    sink(&line, Source::Other);
                    if opens {
                        self.openings -= 1;
                        self.held_until = Some(Instant::now() + STREAM_WAIT);
                        break;
                    }
                }
                Item::Stored(mut span) => {
                    let read = read
                        .filter(|read| (read.session, read.first) == (self.session, span.first));
                    if let Some(Read { pages, .. }) = &read {
                        view.render_span(&mut span, pages, sink);
                    }
                    if span.first <= span.last {
                        self.items.push_front(Item::Stored(span));
                    }
                    return if read.is_none() && size == 0 { Err(span.first) } else { Ok(()) };
                }
            }
        }
        Ok(())
    }
}
