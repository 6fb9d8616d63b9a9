//! Where sessions, journals and logs are kept. Every store passes the suite in `contract`.

#[cfg(test)]
mod contract;
mod row;
mod seal;
mod sqlite;

use async_trait::async_trait;

pub(crate) use row::Row;
pub(crate) use seal::Sealer;
pub(crate) use sqlite::Sqlite;

use crate::id::FolderId;
use crate::journal::Head;
use crate::{Owner, Result, SessionId};

#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// Stores all of `changes`, or none. What it stored survives the death of this process.
    async fn commit(&self, changes: Vec<Change>) -> Result<()>;

    async fn session(&self, id: SessionId) -> Result<Option<(Record, Head)>>;

    /// The matching sessions, the most recently updated first.
    async fn list(&self, query: Query) -> Result<Vec<Summary>>;

    /// The row that holds the entry `seq`, and those after it, up to about `bytes` of entries.
    async fn read(&self, id: SessionId, seq: u64, bytes: usize) -> Result<Vec<Row>>;

    /// The end of a session's log.
    async fn log(&self, id: SessionId) -> Result<Vec<u8>>;

    /// Removes a session, its journal and its log.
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
    /// How much of the shim's output `rows` account for.
    pub(crate) link_offset: u64,
    pub(crate) log: Vec<u8>,
}

impl Change {
    pub(crate) fn size(&self) -> usize {
        let record = self.record.as_ref().map_or(0, |record| record.sealed.len());
        record + self.log.len() + self.rows.iter().map(|row| row.size).sum::<usize>()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) owner: Owner,
    pub(crate) agent: String,
    pub(crate) folder: FolderId,
    pub(crate) summary: Summary,
    /// What a wake needs. It is encrypted, because a session's setup can hold secrets.
    pub(crate) sealed: Vec<u8>,
}

/// What a list shows of a session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Summary {
    pub(crate) id: SessionId,
    /// As the client sent it.
    pub(crate) cwd: String,
    pub(crate) title: Option<String>,
    /// Milliseconds since 1970.
    pub(crate) updated_at: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Query {
    pub(crate) owner: Owner,
    pub(crate) agent: String,
    pub(crate) cwd: Option<String>,
    /// The `updated_at` and id of the last session on the page before.
    pub(crate) after: Option<(u64, SessionId)>,
    pub(crate) limit: usize,
}
