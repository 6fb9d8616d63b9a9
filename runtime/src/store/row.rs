//! A page of a journal in the form that is stored.

use crate::journal::{Head, Page};
use crate::{Context, Reason, Result};

/// A page, compressed with LZ4. Most of a streamed chunk is the envelope of the one before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Row {
    pub(crate) first: u64,
    pub(crate) head: Head,
    /// The size before compression.
    pub(crate) size: usize,
    pub(crate) body: Vec<u8>,
}

impl Row {
    pub(crate) fn pack(page: &Page) -> Self {
        Self {
            first: page.first,
            head: page.head,
            size: page.lines.len(),
            body: lz4_flex::compress(&page.lines),
        }
    }

    pub(crate) fn unpack(&self) -> Result<Page> {
        let lines = lz4_flex::decompress(&self.body, self.size)
            .or_fail(Reason::StoreFailed, "the journal is damaged")?;
        Ok(Page { first: self.first, head: self.head, lines })
    }
}
