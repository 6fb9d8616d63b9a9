//! Where sessions, journals and logs are kept. Every store passes the suite in `contract`.

#[cfg(test)]
mod contract;
pub(crate) mod postgres;
mod row;
mod seal;
mod sqlite;

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub(crate) use row::Row;
pub(crate) use seal::Sealer;
pub(crate) use sqlite::Sqlite;

use crate::id::FolderId;
use crate::journal::Head;
use crate::ledger::{Book, Line, TokenSums};
use crate::session::Grant;
use crate::{Owner, Result, SandboxId, SessionId};

#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// Stores all of `changes`, or none. What it stored survives the death of this process.
    async fn commit(&self, changes: Vec<Change>) -> Result<()>;

    async fn session(&self, id: SessionId) -> Result<Option<(Record, Head)>>;

    /// The matching sessions, own and shared, the most recently updated first.
    async fn list(&self, query: Query) -> Result<Vec<Listed>>;

    /// The row that holds the entry `seq`, and those after it, up to about `bytes` of entries.
    async fn read(&self, id: SessionId, seq: u64, bytes: usize) -> Result<Vec<Row>>;

    /// The sessions that have a checkpoint, each with the sandbox that it names.
    async fn awake(&self) -> Result<Vec<(Record, Option<SandboxId>)>>;

    async fn recovery(&self, id: SessionId) -> Result<Option<Recovery>>;

    /// The response to the prompt that had this `turnId`, if its turn has ended.
    async fn turn_result(&self, id: SessionId, turn_id: &str) -> Result<Option<TurnResult>>;

    /// What a session's model calls have used, in one turn or in all.
    async fn tokens(&self, id: SessionId, turn: Option<u64>) -> Result<TokenSums>;

    /// Of each tenant, the first `each` of those that are due at `now`.
    async fn deliveries(&self, now: u64, each: usize) -> Result<Vec<Delivery>>;

    /// Counts a try of a delivery. With no time for the next, it is removed.
    async fn reschedule(&self, id: &str, due: Option<u64>) -> Result<()>;

    async fn grants(&self, id: SessionId) -> Result<Vec<Grant>>;

    /// Some of the sessions that match.
    async fn select(&self, selection: Selection) -> Result<Vec<SessionId>>;

    /// `first_day` bounds [`StoredTenant::tokens_by_day`].
    async fn tenant(&self, name: &str, first_day: u64) -> Result<StoredTenant>;

    /// Replaces a tenant's encrypted record, and adds `line`, if the record still has that version.
    async fn replace_tenant(
        &self,
        tenant: (&str, u64),
        sealed: Vec<u8>,
        line: Line,
    ) -> Result<bool>;

    /// Returns whether this is its first use. That is remembered until it ends.
    async fn use_ticket(&self, id: [u8; 16], ends_at: u64) -> Result<bool>;

    /// In order, those that have a record or a session.
    async fn tenant_names(&self, after: &str, limit: usize) -> Result<Vec<String>>;

    /// With their ids, which rise in the order of their commits.
    async fn lines(&self, query: LineQuery) -> Result<Vec<(u64, Line)>>;

    /// The end of a session's log.
    async fn log(&self, id: SessionId) -> Result<Vec<u8>>;

    /// Removes a session, and all that is stored of it but its lines in the ledger.
    async fn erase(&self, id: SessionId) -> Result<()>;

    async fn ping(&self) -> Result<()>;
}

/// What one step of one session stores.
#[derive(Debug)]
pub(crate) struct Change {
    pub(crate) session: SessionId,
    /// Creates or replaces the session's record.
    pub(crate) record: Option<Box<Record>>,
    pub(crate) rows: Vec<Row>,
    /// How much of the shim's output is accounted for, once this is stored.
    pub(crate) link_offset: u64,
    pub(crate) log: Vec<u8>,
    /// Replaces the session's checkpoint. One that names no sandbox also drops the inputs.
    pub(crate) checkpoint: Option<Checkpoint>,
    /// Lines that are about to go to the sandbox, by their numbers.
    pub(crate) inputs: Vec<(u64, Vec<u8>)>,
    /// The inputs up to this number have reached the sandbox, and are dropped.
    pub(crate) inputs_taken: Option<u64>,
    /// The responses of turns that have ended, by their `turnId`.
    pub(crate) results: Vec<(Arc<str>, TurnResult)>,
    /// For webhooks. They are due at once.
    pub(crate) deliveries: Vec<Delivery>,
    /// Replaces those whom the session is shared with.
    pub(crate) grants: Option<Vec<Grant>>,
    pub(crate) lines: Vec<Line>,
}

impl Change {
    pub(crate) fn empty(session: SessionId) -> Self {
        Self {
            session,
            record: None,
            rows: Vec::new(),
            link_offset: 0,
            log: Vec::new(),
            checkpoint: None,
            inputs: Vec::new(),
            inputs_taken: None,
            results: Vec::new(),
            deliveries: Vec::new(),
            grants: None,
            lines: Vec::new(),
        }
    }

    pub(crate) fn of_line(line: Line) -> Self {
        let session = line.session.unwrap_or(SessionId([0; 16]));
        Self { lines: vec![line], ..Self::empty(session) }
    }

    /// The number up to which inputs are dropped.
    fn dropped_inputs(&self) -> Option<u64> {
        let is_over =
            self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.sandbox.is_none());
        if is_over { Some(i64::MAX as u64) } else { self.inputs_taken }
    }

    /// About how much it writes. Zero if it changes nothing.
    pub(crate) fn size(&self) -> usize {
        let record = self.record.iter().map(|record| record.sealed.len());
        let state =
            self.checkpoint.iter().map(|checkpoint| checkpoint.state.as_ref().map_or(1, Vec::len));
        let rows = self.rows.iter().map(|row| row.size);
        let lines = self
            .inputs
            .iter()
            .map(|(_, line)| line)
            .chain(self.results.iter().map(|(_, result)| &result.response));
        record.chain(state).chain(rows).chain(lines.map(Vec::len)).sum::<usize>()
            + self.log.len()
            + self.lines.iter().map(|line| line.body.len()).sum::<usize>()
            + usize::from(self.inputs_taken.is_some())
    }
}

/// What the next gateway needs to go on with a session.
#[derive(Debug)]
pub(crate) struct Checkpoint {
    /// Unset if there is nothing to go on with, which removes the checkpoint.
    pub(crate) state: Option<Vec<u8>>,
    /// A sandbox that can be adopted.
    pub(crate) sandbox: Option<SandboxId>,
    /// The number of the journal's last entry.
    pub(crate) seq: u64,
}

/// A checkpoint, with where its sandbox's link stands.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Recovery {
    pub(crate) state: Vec<u8>,
    pub(crate) link_offset: u64,
    /// Those that may not have reached the sandbox, in order.
    pub(crate) inputs: Vec<(u64, Vec<u8>)>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) owner: Owner,
    pub(crate) agent: String,
    pub(crate) folder: FolderId,
    /// The size of its files and its journal, as last measured.
    pub(crate) disk: u64,
    pub(crate) summary: Summary,
    /// What a wake needs. It is encrypted, because a session's setup can hold secrets.
    pub(crate) sealed: Vec<u8>,
}

/// What a list shows of a session.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Summary {
    pub(crate) id: SessionId,
    /// As the client sent it.
    pub(crate) cwd: String,
    pub(crate) title: Option<String>,
    /// Milliseconds since 1970.
    pub(crate) updated_at: u64,
    pub(crate) created_at: u64,
    pub(crate) metadata: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Listed {
    pub(crate) owner: Owner,
    pub(crate) agent: String,
    pub(crate) summary: Summary,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct TurnResult {
    /// The number of its prompt's entry, if it began.
    pub(crate) turn: Option<u64>,
    pub(crate) response: Vec<u8>,
    /// No agent has seen the prompt, so it may be sent again. The next result then replaces this one.
    pub(crate) may_retry: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Delivery {
    pub(crate) id: String,
    pub(crate) tenant: Arc<str>,
    pub(crate) body: String,
    pub(crate) tries: usize,
}

/// How many deliveries of one tenant can wait. Past that, the oldest are dropped.
const MAX_DELIVERIES: usize = 10_000;
/// That is seen to at one in this many, since it means counting them.
const TRIM_EVERY: u32 = 256;

fn note_dropped(tenant: &str, count: u64) {
    if count > 0 {
        tracing::warn!(
            tenant,
            count,
            "too many events wait for a webhook, so the oldest are dropped"
        );
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Query {
    pub(crate) owner: Owner,
    /// All of the owner's tenant's.
    pub(crate) is_for_tenant: bool,
    pub(crate) agent: Option<String>,
    pub(crate) cwd: Option<String>,
    /// Labels that each must have.
    pub(crate) metadata: BTreeMap<String, String>,
    /// The `updated_at` and id of the last session on the page before.
    pub(crate) after: Option<(u64, SessionId)>,
    pub(crate) limit: usize,
}

#[derive(Clone, Debug)]
pub(crate) enum Selection {
    OfTenant(Arc<str>),
    /// Those of this agent that are asleep, and whose last turn was before that time.
    Unused {
        agent: String,
        before: u64,
    },
    /// The same, of all agents but these.
    UnusedOfOthers {
        agents: Vec<String>,
        before: u64,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct StoredTenant {
    pub(crate) sealed: Option<Vec<u8>>,
    /// How often that has been replaced.
    pub(crate) version: u64,
    pub(crate) sessions: usize,
    pub(crate) disk: u64,
    pub(crate) tokens_by_day: Vec<(u64, u64)>,
}

/// What is unset matches every line.
#[derive(Clone, Debug)]
pub(crate) struct LineQuery {
    pub(crate) book: Book,
    pub(crate) tenant: Option<String>,
    pub(crate) issuer: Option<String>,
    pub(crate) subject: Option<String>,
    pub(crate) session: Option<SessionId>,
    pub(crate) after: u64,
    pub(crate) limit: usize,
}
