//! The SQL about tenants, and their ledger.

use rusqlite::{Connection, OptionalExtension, Result, params};

use crate::SessionId;
use crate::ledger::{self, Book, Line, TokenSums};
use crate::store::{LineQuery, StoredTenant};

pub(super) fn add_line(db: &Connection, line: &Line) -> Result<()> {
    let Line { book, at, tenant, issuer, subject, session, tokens, body } = line;
    db.prepare_cached("INSERT INTO ledger VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?.execute(
        params![*book as u8, at, tenant, issuer, subject, session.map(|id| id.0), tokens, body],
    )?;
    if *tokens > 0 {
        db.prepare_cached("INSERT INTO spending VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET tokens = tokens + ?3")?
            .execute(params![tenant, ledger::day_of(*at), tokens])?;
    }
    Ok(())
}

pub(super) fn replace(
    db: &mut Connection,
    (name, version): (&str, u64),
    sealed: &[u8],
    line: &Line,
) -> Result<bool> {
    let both = db.transaction()?;
    let replace = "INSERT INTO tenants VALUES (?1, ?2, ?3 + 1) ON CONFLICT DO UPDATE SET sealed = ?2, version = ?3 + 1 WHERE version = ?3";
    if both.execute(replace, params![name, sealed, version])? == 0 {
        return Ok(false);
    }
    add_line(&both, line).and_then(|()| both.commit()).map(|()| true)
}

pub(super) fn use_ticket(db: &Connection, id: [u8; 16], ends_at: u64) -> Result<bool> {
    db.prepare_cached("DELETE FROM used_tickets WHERE ends_at < ?")?.execute([ledger::now()])?;
    Ok(db
        .prepare_cached("INSERT OR IGNORE INTO used_tickets VALUES (?, ?)")?
        .execute(params![id, ends_at])?
        > 0)
}

pub(super) fn tenant(db: &Connection, name: &str, first_day: u64) -> Result<StoredTenant> {
    let (sealed, version) = db
        .prepare_cached("SELECT sealed, version FROM tenants WHERE name = ?")?
        .query_one([name], |row| row.try_into())
        .optional()?
        .unwrap_or_default();
    let (sessions, disk) = db
        .prepare_cached("SELECT count(*), coalesce(sum(disk), 0) FROM sessions WHERE tenant = ?")?
        .query_one([name], |row| row.try_into())?;
    let tokens_by_day = db
        .prepare_cached(
            "SELECT day, tokens FROM spending WHERE tenant = ? AND day >= ? ORDER BY day",
        )?
        .query_map(params![name, first_day], |row| row.try_into())?
        .collect::<Result<_>>()?;
    Ok(StoredTenant { sealed, version, sessions, disk, tokens_by_day })
}

pub(super) fn tokens(db: &Connection, id: SessionId, turn: Option<u64>) -> Result<TokenSums> {
    let mut calls =
        db.prepare_cached("SELECT body FROM ledger WHERE session = ? AND book = ? AND tokens > 0")?;
    Ok(TokenSums::of(
        calls
            .query_map(params![id.0, Book::Usage as u8], |row| row.get(0))?
            .collect::<Result<_>>()?,
        turn,
    ))
}

pub(super) fn names(db: &Connection, after: &str, limit: usize) -> Result<Vec<String>> {
    db.prepare_cached("SELECT name FROM tenants WHERE name > ?1 UNION SELECT tenant FROM sessions WHERE tenant > ?1 ORDER BY 1 LIMIT ?2")?
        .query_map(params![after, limit], |row| row.get(0))?
        .collect()
}

pub(super) fn lines(db: &Connection, query: &LineQuery) -> Result<Vec<(u64, Line)>> {
    let LineQuery { book, tenant, issuer, subject, session, after, limit } = query;
    // Only a plain comparison lets SQLite use the index.
    let chosen = match (session, tenant) {
        (Some(_), _) => "session = ?5 AND (?2 IS NULL OR tenant = ?2)",
        (None, Some(_)) => "tenant = ?2",
        (None, None) => "TRUE",
    };
    db.prepare_cached(&format!(
        "SELECT * FROM ledger
         WHERE book = ?1 AND {chosen} AND (?3 IS NULL OR issuer = ?3) AND (?4 IS NULL OR subject = ?4) AND id > ?6
         ORDER BY id LIMIT ?7"
    ))?
    .query_map(params![*book as u8, tenant, issuer, subject, session.map(|id| id.0), after, limit], |row| {
        let line = Line {
            book: *book,
            at: row.get("at")?,
            tenant: row.get("tenant")?,
            issuer: row.get("issuer")?,
            subject: row.get("subject")?,
            session: row.get::<_, Option<_>>("session")?.map(SessionId),
            tokens: row.get("tokens")?,
            body: row.get("body")?,
        };
        Ok((row.get("id")?, line))
    })?
    .collect()
}
