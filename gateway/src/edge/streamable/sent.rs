//! What one SSE stream has carried, so that it can go on from a `Last-Event-ID`.
//!
//! Events are numbered from 1. An agent's updates are in the journal, so a run of them takes a few
//! bytes here however long it is. Other messages are kept whole.

use std::collections::VecDeque;
use std::ops::Range;

use acpgate_runtime::{SessionId, Source};

/// Past this, the oldest is forgotten.
const MAX_KEPT: usize = 256 * 1024;

#[derive(Default)]
pub(super) struct Sent {
    items: VecDeque<Item>,
    size: usize,
    /// The id of the last event that is not in `items` any more.
    forgotten: u64,
    last: u64,
    /// The id of the last event whose write succeeded.
    pub(super) written: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Item {
    Updates(SessionId, Range<u64>),
    Message(Box<[u8]>),
}

impl Item {
    fn events(&self) -> u64 {
        match self {
            Self::Updates(_, updates) => updates.end - updates.start,
            Self::Message(_) => 1,
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + if let Self::Message(text) = self { text.len() } else { 0 }
    }
}

impl Sent {
    /// Notes the next event.
    pub(super) fn push(&mut self, message: &[u8], source: Source) {
        self.last += 1;
        let item = match (source, self.items.back_mut()) {
            (Source::Update(session, seq), Some(Item::Updates(same, run)))
                if (*same, run.end) == (session, seq) =>
            {
                return run.end += 1;
            }
            (Source::Update(session, seq), _) => Item::Updates(session, seq..seq + 1),
            // Of a message that is too large to keep, enough is taken to push everything out.
            (Source::Other, _) => Item::Message(message[..message.len().min(MAX_KEPT)].into()),
        };
        self.size += item.size();
        self.items.push_back(item);
        while self.size > MAX_KEPT
            && let Some(oldest) = self.items.pop_front()
        {
            self.size -= oldest.size();
            self.forgotten += oldest.events();
        }
    }

    /// The events after `id`, unless some of them are forgotten or there is no such event.
    pub(super) fn after(&self, id: u64) -> Option<Vec<Item>> {
        let mut skip = id.checked_sub(self.forgotten).filter(|_| id <= self.last)?;
        let due = self.items.iter().filter_map(|item| {
            let skipped = skip.min(item.events());
            skip -= skipped;
            (skipped < item.events()).then(|| match item {
                Item::Updates(session, run) => {
                    Item::Updates(*session, run.start + skipped..run.end)
                }
                Item::Message(_) => item.clone(),
            })
        });
        Some(due.collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_goes_on_from_any_event_that_is_not_forgotten() {
        let (mut sent, session) = (Sent::default(), SessionId::random());
        (5..100_005).for_each(|seq| sent.push(b"", Source::Update(session, seq)));
        sent.push(b"response", Source::Other);
        let response = Item::Message((*b"response").into());

        assert_eq!(sent.after(2).unwrap(), [Item::Updates(session, 7..100_005), response.clone()]);
        assert_eq!(sent.after(100_000).unwrap(), [response]);
        assert_eq!((sent.after(100_001), sent.after(100_002)), (Some(vec![]), None));

        sent.push(&[0; MAX_KEPT + 1], Source::Other);
        assert_eq!((sent.after(100_001), sent.after(100_002)), (None, Some(vec![])));
    }
}
