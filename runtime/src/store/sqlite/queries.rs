//! The SQL about sessions.

use rusqlite::{Connection, OptionalExtension, Result, params};

use serde_json::json;

use crate::id::FolderId;
use crate::journal::Head;
use crate::session::{Access, Grant};
use crate::store::{
    Change, Checkpoint, Listed, Query, Record, Recovery, Row, Selection, Summary, TurnResult,
};
use crate::{Owner, SandboxId, SessionId};

/// How many rows one step of an erasure removes, while commits wait.
const ERASE_STEP: usize = 128;

pub(super) fn commit(db: &mut Connection, changes: &[Change], max_log: u64) -> Result<()> {
    // `Connection::transaction` would compile BEGIN and COMMIT anew each time.
    db.prepare_cached("BEGIN IMMEDIATE")?.execute([])?;
    let result = changes
        .iter()
        .try_for_each(|change| apply(db, change, max_log))
        .and_then(|()| db.prepare_cached("COMMIT")?.execute([]).map(drop));
    if !db.is_autocommit() {
        db.execute_batch("ROLLBACK")?;
    }
    result
}

fn apply(db: &Connection, change: &Change, max_log: u64) -> Result<()> {
    let session = change.session.0;
    if let Some(record) = &change.record {
        let Record { owner, agent, folder, disk, summary, sealed } = &**record;
        db.prepare_cached(
            "INSERT INTO sessions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
             ON CONFLICT (id) DO UPDATE
             SET title = excluded.title, updated_at = excluded.updated_at, sealed = excluded.sealed,
                 disk = excluded.disk",
        )?
        .execute(params![
            session,
            owner.issuer,
            owner.tenant,
            owner.subject,
            agent,
            folder.0,
            summary.cwd,
            summary.title,
            summary.updated_at,
            sealed,
            disk,
            summary.created_at,
            json!(summary.metadata).to_string(),
        ])?;
    }
    for Row { first, head, size, body } in &change.rows {
        db.prepare_cached("INSERT INTO journal VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?.execute(
            params![
                session,
                first,
                head.seq,
                head.bytes,
                head.open_turn,
                change.link_offset,
                size,
                body,
            ],
        )?;
    }
    apply_checkpoint(db, change)?;
    change.lines.iter().try_for_each(|line| super::tenants::add_line(db, line))?;
    change.deliveries.iter().try_for_each(|delivery| super::deliveries::add(db, delivery))?;
    if let Some(grants) = &change.grants {
        db.prepare_cached("DELETE FROM grants WHERE session = ?")?.execute([session])?;
        for Grant { issuer, subject, access } in grants {
            db.prepare_cached("INSERT INTO grants SELECT id, ?, ?, ? FROM sessions WHERE id = ?")?
                .execute(params![issuer, subject, *access == Access::Drive, session])?;
        }
    }
    for (turn_id, TurnResult { turn, response, may_retry }) in &change.results {
        db.prepare_cached("REPLACE INTO turn_results VALUES (?, ?, ?, ?, ?)")?
            .execute(params![session, turn_id, response, turn, may_retry])?;
    }
    if !change.log.is_empty() {
        let ends_at: u64 = db
            .prepare_cached(
                "INSERT INTO logs SELECT ?1, coalesce(max(ends_at), 0) + length(?2), ?2
                 FROM logs WHERE session = ?1 RETURNING ends_at",
            )?
            .query_one(params![session, change.log], |row| row.get(0))?;
        db.prepare_cached("DELETE FROM logs WHERE session = ? AND ends_at <= ?")?
            .execute(params![session, ends_at.saturating_sub(max_log)])?;
    }
    Ok(())
}

fn apply_checkpoint(db: &Connection, change: &Change) -> Result<()> {
    let session = change.session.0;
    if let Some(Checkpoint { state, sandbox, seq }) = &change.checkpoint {
        match state {
            Some(state) => db
                .prepare_cached(
                    "INSERT INTO checkpoints VALUES (?1, ?2, ?3, ?4, ?5)
                     ON CONFLICT (session) DO UPDATE SET sandbox = ?2, seq = ?3, link_offset = ?4, state = ?5",
                )?
                .execute(params![session, sandbox.map(|id| id.0), seq, change.link_offset, state])?,
            None => db.prepare_cached("DELETE FROM checkpoints WHERE session = ?")?.execute([session])?,
        };
    }
    if let Some(number) = change.dropped_inputs() {
        db.prepare_cached("DELETE FROM inputs WHERE session = ? AND number <= ?")?
            .execute(params![session, number])?;
    }
    for (number, sealed) in &change.inputs {
        db.prepare_cached("INSERT INTO inputs VALUES (?, ?, ?)")?
            .execute(params![session, number, sealed])?;
    }
    Ok(())
}

pub(super) fn awake(db: &Connection) -> Result<Vec<(Record, Option<SandboxId>)>> {
    db.prepare("SELECT sessions.*, sandbox FROM checkpoints JOIN sessions ON id = session")?
        .query_map([], |row| {
            Ok((record(row)?, row.get::<_, Option<_>>("sandbox")?.map(SandboxId)))
        })?
        .collect()
}

pub(super) fn recovery(db: &Connection, id: SessionId) -> Result<Option<Recovery>> {
    let inputs = db
        .prepare_cached("SELECT number, sealed FROM inputs WHERE session = ? ORDER BY number")?
        .query_map([id.0], |row| row.try_into())?
        .collect::<Result<_>>()?;
    db.prepare_cached(
        "SELECT state, coalesce(
             (SELECT link_offset FROM journal WHERE session = ?1 AND last_seq > seq ORDER BY last_seq DESC LIMIT 1),
             link_offset)
         FROM checkpoints WHERE session = ?1",
    )?
    .query_one([id.0], |row| Ok(Recovery { state: row.get(0)?, link_offset: row.get(1)?, inputs }))
    .optional()
}

pub(super) fn turn_result(
    db: &Connection,
    id: SessionId,
    turn_id: &str,
) -> Result<Option<TurnResult>> {
    db.prepare_cached(
        "SELECT turn, response, may_retry FROM turn_results WHERE session = ? AND turn_id = ?",
    )?
    .query_one(params![id.0, turn_id], |row| {
        Ok(TurnResult { turn: row.get(0)?, response: row.get(1)?, may_retry: row.get(2)? })
    })
    .optional()
}

pub(super) fn session(db: &Connection, id: SessionId) -> Result<Option<(Record, Head)>> {
    db.prepare_cached(
        "SELECT sessions.*, coalesce(last_seq, 0) AS last_seq, coalesce(total_bytes, 0) AS total_bytes, open_turn
         FROM sessions LEFT JOIN journal
           ON session = id AND last_seq = (SELECT max(last_seq) FROM journal WHERE session = ?1)
         WHERE id = ?1",
    )?
    .query_one([id.0], |row| Ok((record(row)?, head(row)?)))
    .optional()
}

pub(super) fn list(db: &Connection, query: &Query) -> Result<Vec<Listed>> {
    const COLUMNS: &str = "id, sessions.issuer, tenant, sessions.subject, agent, cwd, title, updated_at, created_at, metadata";
    const MATCHING: &str = "tenant = ?2 AND (?4 IS NULL OR agent = ?4) AND (?5 IS NULL OR cwd = ?5) AND (updated_at, id) < (?6, ?7)
        AND (?9 = '{}' OR NOT EXISTS (SELECT key, value FROM json_each(?9) EXCEPT SELECT key, value FROM json_each(metadata)))";
    let Query { owner, is_for_tenant, agent, cwd, metadata, after, limit } = query;
    let (updated_at, id) = after.map_or((i64::MAX, [0; 16]), |(at, id)| (at as i64, id.0));
    let chosen = match is_for_tenant {
        true => format!("SELECT {COLUMNS} FROM sessions WHERE {MATCHING}"),
        false => format!(
            "SELECT {COLUMNS} FROM sessions WHERE issuer = ?1 AND subject = ?3 AND {MATCHING}
             UNION ALL
             SELECT {COLUMNS} FROM grants CROSS JOIN sessions ON id = session
             WHERE grants.issuer = ?1 AND grants.subject = ?3 AND {MATCHING}"
        ),
    };
    let labels = json!(metadata).to_string();
    db.prepare_cached(&format!("{chosen} ORDER BY updated_at DESC, id DESC LIMIT ?8"))?
        .query_map(
            params![
                owner.issuer,
                owner.tenant,
                owner.subject,
                agent,
                cwd,
                updated_at,
                id,
                limit,
                labels
            ],
            listed,
        )?
        .collect()
}

pub(super) fn grants(db: &Connection, id: SessionId) -> Result<Vec<Grant>> {
    db.prepare_cached(
        "SELECT issuer, subject, may_drive FROM grants WHERE session = ? ORDER BY rowid",
    )?
    .query_map([id.0], |row| Ok(Grant::stored(row.get(0)?, row.get(1)?, row.get(2)?)))?
    .collect()
}

pub(super) fn select(db: &Connection, selection: &Selection) -> Result<Vec<SessionId>> {
    let (sql, values) = match selection {
        Selection::OfTenant(tenant) => ("SELECT id FROM sessions WHERE tenant = ? LIMIT 256", params![*tenant]),
        Selection::Unused { agent, before } => (
            "SELECT id FROM sessions
             WHERE agent = ? AND updated_at < ? AND id NOT IN (SELECT session FROM checkpoints) LIMIT 256",
            params![*agent, *before],
        ),
        Selection::UnusedOfOthers { agents, before } => (
            "SELECT id FROM sessions WHERE agent NOT IN (SELECT value FROM json_each(?)) AND updated_at < ? LIMIT 256",
            params![json!(agents).to_string(), *before],
        ),
    };
    db.prepare_cached(sql)?.query_map(values, |row| row.get(0).map(SessionId))?.collect()
}

pub(super) fn read(db: &Connection, id: SessionId, seq: u64, bytes: usize) -> Result<Vec<Row>> {
    let mut statement = db.prepare_cached(
        "SELECT * FROM journal WHERE session = ? AND last_seq >= ? ORDER BY last_seq",
    )?;
    let mut found = statement.query(params![id.0, seq])?;
    let (mut rows, mut total) = (Vec::new(), 0);
    while total < bytes
        && let Some(row) = found.next()?
    {
        let row = Row {
            first: row.get("first_seq")?,
            head: head(row)?,
            size: row.get("size")?,
            body: row.get("body")?,
        };
        total += row.size;
        rows.push(row);
    }
    Ok(rows)
}

pub(super) fn log(db: &Connection, id: SessionId) -> Result<Vec<u8>> {
    let mut statement =
        db.prepare_cached("SELECT text FROM logs WHERE session = ? ORDER BY ends_at")?;
    let pieces: Result<Vec<Vec<u8>>> = statement.query_map([id.0], |row| row.get(0))?.collect();
    Ok(pieces?.concat())
}

pub(super) fn begin_erasure(db: &mut Connection, id: SessionId) -> Result<()> {
    let transaction = db.transaction()?;
    transaction.execute("DELETE FROM sessions WHERE id = ?", [id.0])?;
    for table in ["logs", "checkpoints", "inputs", "turn_results", "grants"] {
        transaction.execute(&format!("DELETE FROM {table} WHERE session = ?"), [id.0])?;
    }
    transaction.execute("INSERT OR IGNORE INTO erasures VALUES (?)", [id.0])?;
    transaction.commit()
}

/// Removes a part of the deleted sessions' journals. Returns whether there may be more.
pub(super) fn erase_some(db: &mut Connection) -> Result<bool> {
    let removed = db.execute(
        "DELETE FROM journal WHERE rowid IN (SELECT rowid FROM journal WHERE session IN erasures LIMIT ?)",
        [ERASE_STEP],
    )?;
    if removed < ERASE_STEP {
        db.execute("DELETE FROM erasures", [])?;
    }
    Ok(removed == ERASE_STEP)
}

fn record(row: &rusqlite::Row) -> Result<Record> {
    let Listed { owner, agent, summary } = listed(row)?;
    Ok(Record {
        owner,
        agent,
        folder: FolderId(row.get("folder")?),
        disk: row.get("disk")?,
        summary,
        sealed: row.get("sealed")?,
    })
}

fn listed(row: &rusqlite::Row) -> Result<Listed> {
    let owner = Owner {
        issuer: row.get("issuer")?,
        tenant: row.get("tenant")?,
        subject: row.get("subject")?,
    };
    let summary = Summary {
        id: SessionId(row.get("id")?),
        cwd: row.get("cwd")?,
        title: row.get("title")?,
        updated_at: row.get("updated_at")?,
        created_at: row.get("created_at")?,
        metadata: serde_json::from_str(row.get_ref("metadata")?.as_str()?).unwrap_or_default(),
    };
    Ok(Listed { owner, agent: row.get("agent")?, summary })
}

fn head(row: &rusqlite::Row) -> Result<Head> {
    Ok(Head {
        seq: row.get("last_seq")?,
        bytes: row.get("total_bytes")?,
        open_turn: row.get("open_turn")?,
    })
}
