//! The SQL about what waits for webhooks.

use rusqlite::{Connection, Result, params};

use crate::store::{Delivery, MAX_DELIVERIES, TRIM_EVERY, note_dropped};

pub(super) fn add(db: &Connection, Delivery { id, tenant, body, tries }: &Delivery) -> Result<()> {
    db.prepare_cached("INSERT INTO deliveries VALUES (?, ?, ?, ?, 0)")?
        .execute(params![id, tenant, body, tries])?;
    if rand::random_ratio(1, TRIM_EVERY) {
        let trim = "DELETE FROM deliveries WHERE rowid IN (SELECT rowid FROM deliveries WHERE tenant = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)";
        note_dropped(
            tenant,
            db.prepare_cached(trim)?.execute(params![tenant, MAX_DELIVERIES])? as u64,
        );
    }
    Ok(())
}

pub(super) fn due(db: &Connection, now: u64, each: usize) -> Result<Vec<Delivery>> {
    db.prepare_cached(
        "SELECT id, tenant, body, tries
         FROM (SELECT DISTINCT tenant AS name FROM deliveries) CROSS JOIN deliveries
         WHERE deliveries.rowid IN (SELECT rowid FROM deliveries WHERE tenant = name AND due <= ? ORDER BY due, rowid LIMIT ?)
         ORDER BY name, deliveries.rowid",
)?
    .query_map(params![now, each], |row| Ok(Delivery { id: row.get(0)?, tenant: row.get(1)?, body: row.get(2)?, tries: row.get(3)? }))?
    .collect()
}

pub(super) fn reschedule(db: &Connection, id: &str, due: Option<u64>) -> Result<()> {
    match due {
        Some(due) => db
            .prepare_cached("UPDATE deliveries SET tries = tries + 1, due = ? WHERE id = ?")?
            .execute(params![due, id]),
        None => db.prepare_cached("DELETE FROM deliveries WHERE id = ?")?.execute([id]),
    }
    .map(drop)
}
