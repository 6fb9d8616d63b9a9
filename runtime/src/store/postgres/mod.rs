//! The store of a cluster. Each commit is fenced: it goes through only while its node is a member.

mod column;
mod commit;
mod database;
mod rows;

use async_trait::async_trait;
use tokio::sync::Mutex;

pub(crate) use column::{Column, Fields, Statement, sql};
pub(crate) use database::Database;

use super::{
    Change, Delivery, LineQuery, Listed, MAX_DELIVERIES, Query, Record, Recovery, Row, Selection,
    Store, StoredTenant, TRIM_EVERY, TurnResult, note_dropped,
};
use crate::journal::Head;
use crate::ledger::{self, Book, Line, TokenSums};
use crate::session::Grant;
use crate::{Result, SandboxId, SessionId};

/// How many rows of a journal one read looks at.
const READ_ROWS: usize = 1024;

pub(crate) struct Postgres {
    db: Database,
    /// With the number of its last commit.
    writer: Mutex<(Database, u64)>,
    max_log: u64,
}

impl Postgres {
    /// The node must have joined.
    pub(crate) fn new(db: Database, max_log: u64) -> Self {
        Self { writer: (db.apart(), 0).into(), db, max_log }
    }

    /// It waits for as long as the database is away.
    async fn fenced(&self, statements: Vec<Statement>) -> Result<()> {
        let (db, number) = &mut *self.writer.lock().await;
        *number += 1;
        let fence = sql!("SELECT fence($1, $2)", db.node, *number);
        db.all([fence].into_iter().chain(statements).collect(), None).await.map(drop)
    }

    async fn all<T>(
        &self,
        statement: Statement,
        read: impl FnMut(&tokio_postgres::Row) -> T,
    ) -> Result<Vec<T>> {
        Ok(self.db.rows(statement).await?.iter().map(read).collect())
    }
}

#[async_trait]
impl Store for Postgres {
    async fn commit(&self, changes: Vec<Change>) -> Result<()> {
        let mut all = Vec::from_iter(
            changes
                .iter()
                .any(|change| !change.lines.is_empty())
                .then(|| sql!(commit::SHARE_LEDGER)),
        );
        changes.iter().for_each(|change| commit::add(&mut all, change, self.max_log));
        all.extend(commit::spending(changes.iter().flat_map(|change| &change.lines)));
        self.fenced(all).await?;
        for Delivery { tenant, .. } in changes
            .iter()
            .flat_map(|change| &change.deliveries)
            .filter(|_| rand::random_ratio(1, TRIM_EVERY))
        {
            let trim = sql!(
                "DELETE FROM deliveries WHERE id IN (SELECT id FROM deliveries WHERE tenant = $1 ORDER BY place DESC OFFSET $2) RETURNING 1",
                *tenant,
                MAX_DELIVERIES
            );
            note_dropped(tenant, self.db.try_once(trim).await.map_or(0, |rows| rows.len() as u64));
        }
        Ok(())
    }

    async fn session(&self, id: SessionId) -> Result<Option<(Record, Head)>> {
        let find = sql!(
            "SELECT sessions.*, coalesce(last_seq, 0) AS last_seq, coalesce(total_bytes, 0) AS total_bytes, open_turn FROM sessions
             LEFT JOIN (SELECT last_seq, total_bytes, open_turn FROM journal WHERE session = $1 ORDER BY last_seq DESC LIMIT 1) head ON true
             WHERE id = $1",
            id,
        );
        Ok(self.all(find, |row| (rows::record(row), rows::head(row))).await?.pop())
    }

    async fn list(&self, query: Query) -> Result<Vec<Listed>> {
        macro_rules! page {
            ($from:literal, $whose:literal) => {
                concat!(
                    "(SELECT id, sessions.issuer, tenant, sessions.subject, agent, cwd, title, updated_at, created_at, labels FROM ", $from,
                    " WHERE tenant = $1 AND ", $whose, " AND ($5::bytea IS NULL OR agent = $5) AND ($6::bytea IS NULL OR cwd = $6)
                      AND labels @> $7 AND (updated_at, id) < ($8, $9) ORDER BY updated_at DESC, id DESC LIMIT $10)"
                )
            };
        }
        const LIST: &str = concat!(
            page!("sessions", "$2"),
            " UNION ALL ",
            page!("sessions", "NOT $2 AND issuer = $3 AND subject = $4"),
            " UNION ALL ",
            page!(
                "grants JOIN sessions ON id = session",
                "NOT $2 AND grants.issuer = $3 AND grants.subject = $4"
            ),
            " ORDER BY updated_at DESC, id DESC LIMIT $10"
        );
        let Query { owner, is_for_tenant, agent, cwd, metadata, after, limit } = query;
        let (before, id) = after.unwrap_or((u64::MAX, SessionId([0; 16])));
        self.all(
            sql!(
                LIST,
                owner.tenant,
                is_for_tenant,
                owner.issuer,
                owner.subject,
                agent,
                cwd,
                commit::labels(&metadata),
                before,
                id,
                limit
            ),
            rows::listed,
        )
        .await
    }

    async fn read(&self, id: SessionId, seq: u64, bytes: usize) -> Result<Vec<Row>> {
        let read = sql!(
            "SELECT * FROM (
                 SELECT *, sum(size) OVER (ORDER BY last_seq) - size AS before
                 FROM (SELECT * FROM journal WHERE session = $1 AND last_seq >= $2 ORDER BY last_seq LIMIT $4) next
             ) counted WHERE before < $3::bigint ORDER BY last_seq",
            id, seq, bytes, READ_ROWS,
        );
        self.all(read, rows::journal).await
    }

    async fn awake(&self) -> Result<Vec<(Record, Option<SandboxId>)>> {
        self.all(
            sql!("SELECT sessions.*, sandbox FROM checkpoints JOIN sessions ON id = session"),
            |row| (rows::record(row), row.field("sandbox")),
        )
        .await
    }

    async fn recovery(&self, id: SessionId) -> Result<Option<Recovery>> {
        let inputs =
            sql!("SELECT number, sealed FROM inputs WHERE session = $1 ORDER BY number", id);
        let inputs = self.all(inputs, |row| (row.field("number"), row.field("sealed"))).await?;
        let find = sql!(
            "SELECT state, coalesce(
                 (SELECT link_offset FROM journal WHERE session = $1 AND last_seq > seq ORDER BY last_seq DESC LIMIT 1),
                 link_offset) AS link_offset
             FROM checkpoints WHERE session = $1",
            id,
        );
        Ok(self.db.rows(find).await?.pop().map(|row| Recovery {
            state: row.field("state"),
            link_offset: row.field("link_offset"),
            inputs,
        }))
    }

    async fn turn_result(&self, id: SessionId, turn_id: &str) -> Result<Option<TurnResult>> {
        let find = sql!(
            "SELECT * FROM turn_results WHERE session = $1 AND turn_id = $2",
            id,
            turn_id.to_owned()
        );
        Ok(self
            .all(find, |row| TurnResult {
                turn: row.field("turn"),
                response: row.field("response"),
                may_retry: row.field("may_retry"),
            })
            .await?
            .pop())
    }

    async fn tokens(&self, id: SessionId, turn: Option<u64>) -> Result<TokenSums> {
        let calls = sql!(
            "SELECT body FROM ledger WHERE session = $1 AND book = $2 AND tokens > 0",
            id,
            Book::Usage as u64
        );
        Ok(TokenSums::of(self.all(calls, |row| row.field("body")).await?, turn))
    }

    async fn deliveries(&self, now: u64, each: usize) -> Result<Vec<Delivery>> {
        let due = sql!(
            "SELECT first.* FROM (SELECT DISTINCT tenant AS name FROM deliveries) tenants,
             LATERAL (SELECT * FROM deliveries WHERE tenant = name AND due <= $1 ORDER BY due, place LIMIT $2) first ORDER BY name, place",
            now, each,
        );
        self.all(due, |row| Delivery {
            id: row.field("id"),
            tenant: row.field("tenant"),
            body: row.field("body"),
            tries: row.field("tries"),
        })
        .await
    }

    async fn reschedule(&self, id: &str, due: Option<u64>) -> Result<()> {
        let change = match due {
            Some(due) => sql!(
                "UPDATE deliveries SET tries = tries + 1, due = $2 WHERE id = $1 AND due <> $2",
                id.to_owned(),
                due
            ),
            None => sql!("DELETE FROM deliveries WHERE id = $1", id.to_owned()),
        };
        self.db.rows(change).await.map(drop)
    }

    async fn grants(&self, id: SessionId) -> Result<Vec<Grant>> {
        self.all(sql!("SELECT * FROM grants WHERE session = $1 ORDER BY place", id), |row| {
            Grant::stored(row.field("issuer"), row.field("subject"), row.field("may_drive"))
        })
        .await
    }

    async fn select(&self, selection: Selection) -> Result<Vec<SessionId>> {
        let select = match selection {
            Selection::OfTenant(tenant) => {
                sql!("SELECT id FROM sessions WHERE tenant = $1 LIMIT 256", tenant)
            }
            Selection::Unused { agent, before } => {
                sql!(
                    "SELECT id FROM sessions WHERE agent = $1 AND updated_at < $2 AND NOT EXISTS (SELECT FROM checkpoints WHERE session = id) LIMIT 256",
                    agent,
                    before
                )
            }
            Selection::UnusedOfOthers { agents, before } => sql!(
                "SELECT id FROM sessions WHERE agent <> ALL($1) AND updated_at < $2 LIMIT 256",
                agents,
                before
            ),
        };
        self.all(select, |row| row.field("id")).await
    }

    async fn tenant(&self, name: &str, first_day: u64) -> Result<StoredTenant> {
        let read = sql!(
            "SELECT tenants.sealed, coalesce(version, 0) AS version, sums.*, days.*
             FROM (SELECT count(*) AS sessions, coalesce(sum(disk), 0)::bigint AS disk FROM sessions WHERE tenant = $1) sums
             CROSS JOIN (SELECT array_agg(day ORDER BY day) AS days, array_agg(tokens ORDER BY day) AS tokens FROM spending WHERE tenant = $1 AND day >= $2) days
             LEFT JOIN tenants ON name = $1",
            name.to_owned(), first_day,
        );
        Ok(self.all(read, rows::tenant).await?.remove(0))
    }

    async fn replace_tenant(
        &self,
        (name, version): (&str, u64),
        sealed: Vec<u8>,
        line: Line,
    ) -> Result<bool> {
        let Line { book, at, tenant, issuer, subject, body, .. } = line;
        let replace = sql!(
            "WITH replaced AS (
                 INSERT INTO tenants VALUES ($1, $2, $3::bigint + 1)
                 ON CONFLICT (name) DO UPDATE SET sealed = $2, version = $3 + 1 WHERE tenants.version = $3 RETURNING 1)
             INSERT INTO ledger (book, at, tenant, issuer, subject, tokens, body) SELECT $4, $5, $6, $7, $8, 0, $9 FROM replaced",
            name.to_owned(), sealed, version, book as u64, at, tenant, issuer, subject, body,
        );
        // It is asked this way, so that the answer is the same if the first try was cut after its commit.
        let check =
            sql!("SELECT FROM tenants WHERE name = $1 AND sealed = $2", name.to_owned(), sealed);
        let is_replaced = self
            .db
            .transaction([sql!(commit::SHARE_LEDGER), replace, check])
            .await?
            .pop()
            .is_some_and(|rows| !rows.is_empty());
        self.db.nudge().await;
        Ok(is_replaced)
    }

    async fn tenant_names(&self, after: &str, limit: usize) -> Result<Vec<String>> {
        let names = sql!(
            "SELECT name FROM tenants WHERE name > $1 UNION SELECT tenant FROM sessions WHERE tenant > $1 ORDER BY 1 LIMIT $2",
            after.to_owned(),
            limit
        );
        self.all(names, |row| row.field("name")).await
    }

    async fn lines(&self, query: LineQuery) -> Result<Vec<(u64, Line)>> {
        macro_rules! lines {
            ($chosen:literal) => {
                concat!(
                    "SELECT * FROM ledger WHERE book = $1 AND ", $chosen, " AND ($4::bytea IS NULL OR issuer = $4)
                     AND ($5::bytea IS NULL OR subject = $5) AND id > $6 AND id <= $7 ORDER BY id LIMIT $8"
                )
            };
        }
        let LineQuery { book, tenant, issuer, subject, session, after, limit } = query;
        let settled = self
            .db
            .transaction([
                sql!(commit::HOLD_LEDGER),
                sql!("SELECT coalesce(max(id), 0) AS id FROM ledger"),
            ])
            .await?;
        let text = match (session, &tenant) {
            (Some(_), _) => lines!("session = $2 AND ($3::bytea IS NULL OR tenant = $3)"),
            (None, Some(_)) => lines!("$2::bytea IS NULL AND tenant = $3"),
            (None, None) => lines!("$2::bytea IS NULL AND $3::bytea IS NULL"),
        };
        let read = sql!(
            text,
            book as u64,
            session,
            tenant,
            issuer,
            subject,
            after,
            settled[1][0].field::<u64>("id"),
            limit
        );
        self.all(read, |row| (row.field("id"), rows::line(book, row))).await
    }

    async fn log(&self, id: SessionId) -> Result<Vec<u8>> {
        let mut log = self
            .all(sql!("SELECT text FROM logs WHERE session = $1 ORDER BY ends_at", id), |row| {
                row.field::<Vec<u8>>("text")
            })
            .await?
            .concat();
        log.drain(..log.len().saturating_sub(self.max_log as usize));
        Ok(log)
    }

    async fn use_ticket(&self, id: [u8; 16], ends_at: u64) -> Result<bool> {
        let spend = sql!(
            "WITH old AS (DELETE FROM used_tickets WHERE ends_at < $3) INSERT INTO used_tickets VALUES ($1, $2) ON CONFLICT DO NOTHING RETURNING 1",
            id.to_vec(),
            ends_at,
            ledger::now()
        );
        Ok(!self.db.rows(spend).await?.is_empty())
    }

    async fn erase(&self, id: SessionId) -> Result<()> {
        let tables = [
            "DELETE FROM sessions WHERE id = $1",
            "DELETE FROM journal WHERE session = $1",
            "DELETE FROM logs WHERE session = $1",
            "DELETE FROM checkpoints WHERE session = $1",
            "DELETE FROM inputs WHERE session = $1",
            "DELETE FROM turn_results WHERE session = $1",
            "DELETE FROM grants WHERE session = $1",
        ];
        // It may take long, so it does not hold up the writer. The lock keeps the node from being removed.
        let member = sql!(
            "SELECT CASE WHEN EXISTS (SELECT FROM nodes WHERE id = $1 FOR KEY SHARE) THEN NULL ELSE fence($1, 0) END",
            self.db.node
        );
        self.db
            .transaction([member].into_iter().chain(tables.map(|delete| sql!(delete, id))))
            .await
            .map(drop)
    }

    async fn ping(&self) -> Result<()> {
        self.db.try_once(sql!("SELECT 1")).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::cluster::testing;

    fn open(dir: &Path, max_log: u64) -> Postgres {
        tokio::task::block_in_place(|| {
            tokio::runtime::Handle::current()
                .block_on(async { Postgres::new(testing::member(dir).await, max_log) })
        })
    }

    super::super::contract::suite!(open);

    #[tokio::test]
    async fn nodes_that_start_together_make_the_tables_once() {
        let dir = tempfile::tempdir().unwrap();
        let url = testing::database_url(dir.path()).await;
        let all = futures_util::future::try_join_all((0..6).map(|_| Database::open(&url, &[])))
            .await
            .unwrap();
        assert_eq!(all[0].rows(sql!("SELECT FROM migrations")).await.unwrap().len(), 1);
    }

    #[tokio::test]
    async fn a_commit_that_is_sent_again_counts_once_and_one_of_a_removed_node_not_at_all() {
        let dir = tempfile::tempdir().unwrap();
        let (store, session) =
            (Postgres::new(testing::member(dir.path()).await, 99), SessionId::random());
        let log = |text: &str| vec![Change { log: text.into(), ..Change::empty(session) }];
        for _ in 0..2 {
            store.writer.lock().await.1 = 0;
            store.commit(log("once")).await.unwrap();
        }
        store.db.rows(sql!("DELETE FROM nodes")).await.unwrap();
        assert!(store.db.deposed.run_until_cancelled(store.commit(log("late"))).await.is_none());
        assert_eq!(store.log(session).await.unwrap(), b"once");
    }
}
