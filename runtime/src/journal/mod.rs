//! A session's journal: numbered entries, held and stored in pages.
//!
//! An entry is one line: a byte for its [`Kind`], then JSON. An agent's message is stored as
//! clients get it, so delivering it is a copy.

mod committer;
mod entries;

use serde::{Deserialize, Serialize};

pub(crate) use committer::Committer;
pub(crate) use entries::{
    Decider, Decision, Prompt, Sender, State, StateChange, Tool, TurnEnd, TurnOutcome,
};

use crate::acp::write;

/// What an entry is. The values are part of the stored format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Kind {
    /// A notification from the agent.
    Update = b'u',
    /// A notification from the agent that only some clients take.
    Gated = b'g',
    /// A word from the gateway: an ACP `Notice`.
    Notice = b'n',
    /// A [`Prompt`], which begins a turn. A turn is known by this entry's number.
    Prompt = b'p',
    /// A [`Prompt`] that waits behind a turn. It is entered again when its own begins.
    Queued = b'w',
    /// A request from the agent. A question is known by this entry's number.
    Question = b'q',
    /// A [`Decision`].
    Decision = b'd',
    /// A [`TurnEnd`].
    TurnEnd = b'e',
    /// A [`StateChange`].
    State = b's',
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        [Update, Gated, Notice, Prompt, Queued, Question, Decision, TurnEnd, State]
            .into_iter()
            .find(|kind| *kind as u8 == byte)
    }
}

/// Where a journal ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Head {
    /// The number of the last entry. The first is 1.
    pub(crate) seq: u64,
    /// The size of all entries.
    pub(crate) bytes: u64,
    /// The turn that has begun and not ended.
    pub(crate) open_turn: Option<u64>,
}

/// Consecutive entries that one client is to get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Span {
    pub(crate) first: u64,
    pub(crate) last: u64,
    pub(crate) pass: Pass,
}

/// Why a client gets an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) enum Pass {
    /// It was attached when the entry was made.
    Live,
    /// It has loaded the session from its start. Passing remarks are stale by now.
    History,
    /// It missed the entry, and goes on from where it was.
    CatchUp,
    /// The entry is a question that is still open.
    AskAgain,
}

/// Consecutive entries.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Page {
    pub(crate) first: u64,
    /// The journal's head after this page.
    pub(crate) head: Head,
    pub(crate) lines: Vec<u8>,
}

#[derive(Debug)]
pub(crate) struct Entry<'a> {
    pub(crate) seq: u64,
    pub(crate) kind: Kind,
    pub(crate) json: &'a [u8],
}

impl Page {
    /// An empty page that goes on from `head`.
    pub(crate) fn after(head: Head) -> Self {
        Self { first: head.seq + 1, head, lines: Vec::new() }
    }

    /// Adds an entry, whose one line of JSON `write` appends.
    pub(crate) fn push_with(&mut self, kind: Kind, write: impl FnOnce(&mut Vec<u8>)) {
        let start = self.lines.len();
        self.lines.push(kind as u8);
        write(&mut self.lines);
        self.lines.push(b'\n');

        self.head.seq += 1;
        self.head.bytes += (self.lines.len() - start) as u64;
        match kind {
            Kind::Prompt => self.head.open_turn = Some(self.head.seq),
            Kind::TurnEnd => self.head.open_turn = None,
            _ => {}
        }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        let mut start = 0;
        (self.first..).zip(memchr::memchr_iter(b'\n', &self.lines)).filter_map(move |(seq, end)| {
            let (&kind, json) = self.lines[start..end].split_first()?;
            start = end + 1;
            Some(Entry { seq, kind: Kind::from_byte(kind)?, json })
        })
    }
}

/// A writer of `value`, for [`Page::push_with`].
pub(crate) fn json(value: &impl Serialize) -> impl FnOnce(&mut Vec<u8>) {
    move |out| write::json_into(value, out)
}
