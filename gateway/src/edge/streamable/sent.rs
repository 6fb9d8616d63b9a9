//! What one SSE stream has carried, so that it can go on from a `Last-Event-ID`.
//!
//! Events are numbered from 1. An agent's updates are in the journal, so a run of them takes a few
//! bytes here however long it is. Other messages are kept whole.

use std::collections::VecDeque;

use acpgate_runtime::{Source, Updates};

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
    Updates(Updates),
    Message(Box<[u8]>),
}

impl Item {
    fn events(&self) -> u64 {
        match self {
            Self::Updates(Updates { seqs, .. }) => seqs.end - seqs.start,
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
            (Source::Update(next), Some(Item::Updates(run)))
                if (run.session, run.seqs.end, run.is_replayed)
                    == (next.session, next.seqs.start, next.is_replayed) =>
            {
                return run.seqs.end = next.seqs.end;
            }
            (Source::Update(first), _) => Item::Updates(first),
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
                Item::Updates(run) => {
                    Item::Updates(Updates { seqs: run.seqs.start + skipped..run.seqs.end, ..*run })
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
        let (mut sent, session) = (Sent::default(), acpgate_runtime::SessionId::random());
        let updates = |seqs| Updates { session, seqs, is_replayed: false };
        (5..100_005).for_each(|seq| sent.push(b"", Source::Update(updates(seq..seq + 1))));
        sent.push(b"response", Source::Other);
        let response = Item::Message((*b"response").into());

        assert_eq!(sent.after(2).unwrap(), [Item::Updates(updates(7..100_005)), response.clone()]);
        assert_eq!(sent.after(100_000).unwrap(), [response]);
        assert_eq!((sent.after(100_001), sent.after(100_002)), (Some(vec![]), None));

        sent.push(&[0; MAX_KEPT + 1], Source::Other);
        assert_eq!((sent.after(100_001), sent.after(100_002)), (None, Some(vec![])));
    }
}
