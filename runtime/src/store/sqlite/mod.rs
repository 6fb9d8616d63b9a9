//! The store of a single machine: one SQLite file, with one writer.

mod deliveries;
mod queries;
mod sync;
mod tenants;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use rusqlite::Connection;
use tokio::sync::Mutex;

use super::{
    Change, Delivery, LineQuery, Listed, Query, Record, Recovery, Row, Selection, Store,
    StoredTenant, TurnResult,
};
use crate::journal::Head;
use crate::ledger::{Line, TokenSums};
use crate::session::Grant;
use crate::{Context, Error, Reason, Result, SandboxId, SessionId};

/// The store's version is the number of these that it has run.
const MIGRATIONS: &[&str] = &[include_str!("001.sql")];
/// A commit up to this size only copies to the page cache, which is quicker than waking a thread.
const INLINE: usize = 512 * 1024;

type Shared = Arc<Mutex<Connection>>;

pub(crate) struct Sqlite {
    writer: Shared,
    reader: Shared,
    /// For reads that may take long, which no session must wait behind.
    reporter: Shared,
    max_log: u64,
    syncer: sync::Syncer,
}

impl Sqlite {
    pub(crate) fn open(path: &Path, max_log: u64) -> Result<Self> {
        let mut writer = connect(path).map_err(failure)?;
        migrate(&mut writer, MIGRATIONS)?;
        while queries::erase_some(&mut writer).map_err(failure)? {}
        let writer = Arc::new(Mutex::new(writer));
        Ok(Self {
            syncer: sync::Syncer::start(path, connect(path).map_err(failure)?, writer.clone())
                .or_fail(Reason::StoreFailed, "the store cannot be opened")?,
            reader: Arc::new(Mutex::new(connect(path).map_err(failure)?)),
            reporter: Arc::new(Mutex::new(connect(path).map_err(failure)?)),
            writer,
            max_log,
        })
    }
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let connection = Connection::open(path)?;
    connection.set_prepared_statement_cache_capacity(32);
    connection.busy_timeout(Duration::from_secs(5))?;
    connection.execute_batch(
        "PRAGMA journal_mode = WAL;
         PRAGMA synchronous = NORMAL;
         PRAGMA wal_autocheckpoint = 0;
         PRAGMA secure_delete = ON;
         PRAGMA cache_size = -1024;",
    )?;
    Ok(connection)
}

fn migrate(connection: &mut Connection, migrations: &[&str]) -> Result<()> {
    let transaction = connection.transaction().map_err(failure)?;
    let version: u32 =
        transaction.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failure)?;
    let missing = migrations.get(version as usize..).ok_or_else(|| {
        Reason::StoreFailed
            .because(format!("the store has version {version}, so it needs a newer acpgate"))
    })?;
    missing
        .iter()
        .try_for_each(|migration| transaction.execute_batch(migration))
        .and_then(|()| transaction.pragma_update(None, "user_version", migrations.len() as u32))
        .and_then(|()| transaction.commit())
        .map_err(failure)
}

fn failure(error: rusqlite::Error) -> Error {
    let message = match error.sqlite_error_code() {
        Some(rusqlite::ErrorCode::DiskFull) => "the gateway's disk is full",
        _ => "the gateway's store failed",
    };
    Reason::StoreFailed.because(message).with_detail(error)
}

async fn on_thread<T: Send + 'static>(
    connection: &Shared,
    work: impl FnOnce(&mut Connection) -> rusqlite::Result<T> + Send + 'static,
) -> Result<T> {
    // Those who wait must not hold a thread each.
    let mut connection = connection.clone().lock_owned().await;
    let done = tokio::task::spawn_blocking(move || work(&mut connection)).await;
    done.or_fail(Reason::Internal, "the gateway's store failed")?.map_err(failure)
}

#[async_trait]
impl Store for Sqlite {
    async fn commit(&self, changes: Vec<Change>) -> Result<()> {
        let max_log = self.max_log;
        if changes.iter().map(Change::size).sum::<usize>() <= INLINE
            && let Ok(mut writer) = self.writer.try_lock()
        {
            return queries::commit(&mut writer, &changes, max_log).map_err(failure);
        }
        on_thread(&self.writer, move |db| queries::commit(db, &changes, max_log)).await
    }

    async fn session(&self, id: SessionId) -> Result<Option<(Record, Head)>> {
        on_thread(&self.reader, move |db| queries::session(db, id)).await
    }

    async fn list(&self, query: Query) -> Result<Vec<Listed>> {
        on_thread(&self.reader, move |db| queries::list(db, &query)).await
    }

    async fn read(&self, id: SessionId, seq: u64, bytes: usize) -> Result<Vec<Row>> {
        on_thread(&self.reader, move |db| queries::read(db, id, seq, bytes)).await
    }

    async fn awake(&self) -> Result<Vec<(Record, Option<SandboxId>)>> {
        on_thread(&self.reader, |db| queries::awake(db)).await
    }

    async fn recovery(&self, id: SessionId) -> Result<Option<Recovery>> {
        on_thread(&self.reader, move |db| queries::recovery(db, id)).await
    }

    async fn turn_result(&self, id: SessionId, turn_id: &str) -> Result<Option<TurnResult>> {
        let turn_id = turn_id.to_owned();
        on_thread(&self.reader, move |db| queries::turn_result(db, id, &turn_id)).await
    }

    async fn tokens(&self, id: SessionId, turn: Option<u64>) -> Result<TokenSums> {
        on_thread(&self.reader, move |db| tenants::tokens(db, id, turn)).await
    }

    async fn deliveries(&self, now: u64, each: usize) -> Result<Vec<Delivery>> {
        on_thread(&self.reporter, move |db| deliveries::due(db, now, each)).await
    }

    async fn reschedule(&self, id: &str, due: Option<u64>) -> Result<()> {
        let id = id.to_owned();
        on_thread(&self.writer, move |db| deliveries::reschedule(db, &id, due)).await
    }

    async fn grants(&self, id: SessionId) -> Result<Vec<Grant>> {
        on_thread(&self.reader, move |db| queries::grants(db, id)).await
    }

    async fn select(&self, selection: Selection) -> Result<Vec<SessionId>> {
        on_thread(&self.reporter, move |db| queries::select(db, &selection)).await
    }

    async fn tenant(&self, name: &str, first_day: u64) -> Result<StoredTenant> {
        let name = name.to_owned();
        on_thread(&self.reader, move |db| tenants::tenant(db, &name, first_day)).await
    }

    async fn replace_tenant(
        &self,
        (name, version): (&str, u64),
        sealed: Vec<u8>,
        line: Line,
    ) -> Result<bool> {
        let name = name.to_owned();
        on_thread(&self.writer, move |db| tenants::replace(db, (&name, version), &sealed, &line))
            .await
    }

    async fn use_ticket(&self, id: [u8; 16], ends_at: u64) -> Result<bool> {
        on_thread(&self.writer, move |db| tenants::use_ticket(db, id, ends_at)).await
    }

    async fn tenant_names(&self, after: &str, limit: usize) -> Result<Vec<String>> {
        let after = after.to_owned();
        on_thread(&self.reporter, move |db| tenants::names(db, &after, limit)).await
    }

    async fn lines(&self, query: LineQuery) -> Result<Vec<(u64, Line)>> {
        on_thread(&self.reporter, move |db| tenants::lines(db, &query)).await
    }

    async fn log(&self, id: SessionId) -> Result<Vec<u8>> {
        let mut log = on_thread(&self.reader, move |db| queries::log(db, id)).await?;
        log.drain(..log.len().saturating_sub(self.max_log as usize));
        Ok(log)
    }

    async fn erase(&self, id: SessionId) -> Result<()> {
        on_thread(&self.writer, move |db| queries::begin_erasure(db, id)).await?;
        while on_thread(&self.writer, queries::erase_some).await? {}
        self.syncer.scrub().await;
        Ok(())
    }

    async fn ping(&self) -> Result<()> {
        self.session(SessionId([0; 16])).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    super::super::contract::suite!(|dir: &Path, max_log| Sqlite::open(
        &dir.join("store.db"),
        max_log
    )
    .unwrap());

    #[test]
    fn each_migration_runs_once_and_one_that_fails_changes_nothing() {
        let mut db = Connection::open_in_memory().unwrap();
        let steps =
            ["CREATE TABLE t (a); INSERT INTO t VALUES (1)", "UPDATE t SET a = a + 1", "nonsense"];
        migrate(&mut db, &steps[..1]).unwrap();
        migrate(&mut db, &steps).unwrap_err();
        for _ in 0..2 {
            migrate(&mut db, &steps[..2]).unwrap();
        }
        assert_eq!(db.query_one("SELECT a FROM t", [], |row| row.get(0)), Ok(2));
    }

    #[test]
    fn a_store_from_a_newer_release_is_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("store.db");
        connect(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let error = Sqlite::open(&path, 1).err().unwrap();
        assert!(error.message.contains("version 99"), "{error}");
    }
}
