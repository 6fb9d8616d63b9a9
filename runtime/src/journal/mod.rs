//! A session's journal: numbered entries, held and stored in pages.
//!
//! An entry is one line: a byte for its [`Kind`], then JSON. An agent's message is stored as
//! clients get it, so delivering it is a copy.

mod committer;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

pub(crate) use committer::Committer;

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
    /// A request from the agent. A question is known by this entry's number.
    Question = b'q',
    /// A [`Decision`].
    Decision = b'd',
    /// A [`TurnEnd`].
    TurnEnd = b'e',
}

impl Kind {
    fn from_byte(byte: u8) -> Option<Self> {
        use Kind::*;
        [Update, Gated, Notice, Prompt, Question, Decision, TurnEnd]
            .into_iter()
            .find(|kind| *kind as u8 == byte)
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Prompt<'a> {
    /// Marks the sender's connection, which needs no echo.
    pub(crate) origin: u64,
    #[serde(borrow)]
    pub(crate) blocks: Vec<&'a RawValue>,
}

#[derive(Debug, Deserialize, Serialize)]
pub(crate) struct Decision {
    pub(crate) question: u64,
    pub(crate) by: Decider,
    /// What the agent was told, if it was a permission.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) outcome: Option<crate::acp::schema::RequestPermissionOutcome>,
}

/// Who or what closed a question.
#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Decider {
    Person(String),
    Timeout,
    Cancel,
    /// It withdrew the question, or stopped.
    Agent,
}

#[derive(Debug, Serialize)]
pub(crate) struct TurnEnd {
    pub(crate) turn: u64,
    #[serde(flatten)]
    pub(crate) outcome: TurnOutcome,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum TurnOutcome {
    StopReason(String),
    Error(crate::acp::schema::Error),
}

/// Where a journal ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Head {
    /// The number of the last entry. The first is 1.
    pub(crate) seq: u64,
    /// The size of all entries.
    pub(crate) bytes: u64,
    /// The turn that has begun and not ended.
    pub(crate) open_turn: Option<u64>,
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
