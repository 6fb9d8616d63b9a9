//! The statements that store a change.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Statement, sql};
use crate::ledger::{self, Line};
use crate::session::{Access, Grant};
use crate::store::{Change, Checkpoint, Delivery, Record, Row, TurnResult};

/// Writers hold it shared, so a reader that holds it alone knows that no lower id can still appear.
pub(super) const SHARE_LEDGER: &str =
    "SELECT pg_advisory_xact_lock_shared(hashtext('acpgate ledger'))";
pub(super) const HOLD_LEDGER: &str = "SELECT pg_advisory_xact_lock(hashtext('acpgate ledger'))";

pub(super) fn labels<'a>(
    metadata: impl IntoIterator<Item = (&'a String, &'a String)>,
) -> Vec<String> {
    metadata.into_iter().map(|label| json!(label).to_string()).collect()
}

pub(super) fn add(all: &mut Vec<Statement>, change: &Change, max_log: u64) {
    let session = change.session;
    if let Some(record) = &change.record {
        let Record { owner, agent, folder, disk, summary, sealed } = &**record;
        all.push(sql!(
            "INSERT INTO sessions VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)
             ON CONFLICT (id) DO UPDATE SET title = $8, updated_at = $9, sealed = $10, disk = $11",
            session,
            owner.issuer,
            owner.tenant,
            owner.subject,
            *agent,
            *folder,
            summary.cwd,
            summary.title,
            summary.updated_at,
            *sealed,
            *disk,
            summary.created_at,
            labels(&summary.metadata),
        ));
    }
    for Row { first, head, size, body } in &change.rows {
        all.push(sql!(
            "INSERT INTO journal VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
            session,
            *first,
            head.seq,
            head.bytes,
            head.open_turn,
            change.link_offset,
            *size,
            *body
        ));
    }
    add_checkpoint(all, change);
    change.lines.iter().for_each(|line| add_line(all, line));
    for Delivery { id, tenant, body, tries } in &change.deliveries {
        all.push(sql!(
            "INSERT INTO deliveries (id, tenant, body, tries, due) VALUES ($1, $2, $3, $4, 0)",
            *id,
            *tenant,
            *body,
            *tries
        ));
    }
    if let Some(grants) = &change.grants {
        all.push(sql!("DELETE FROM grants WHERE session = $1", session));
        for (place, Grant { issuer, subject, access }) in grants.iter().enumerate() {
            all.push(sql!(
                "INSERT INTO grants SELECT id, $2, $3, $4, $5 FROM sessions WHERE id = $1",
                session,
                place,
                *issuer,
                *subject,
                *access == Access::Drive
            ));
        }
    }
    for (turn_id, TurnResult { turn, response, may_retry }) in &change.results {
        all.push(sql!(
            "INSERT INTO turn_results VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (session, turn_id) DO UPDATE SET response = $3, turn = $4, may_retry = $5",
            session,
            *turn_id,
            *response,
            *turn,
            *may_retry,
        ));
    }
    if !change.log.is_empty() {
        all.push(sql!(
            "WITH added AS (
                 INSERT INTO logs SELECT $1, coalesce(max(ends_at), 0) + length($2::bytea), $2 FROM logs WHERE session = $1 RETURNING ends_at)
             DELETE FROM logs WHERE session = $1 AND ends_at <= (SELECT ends_at FROM added) - $3",
            session, change.log, max_log,
        ));
    }
}

fn add_checkpoint(all: &mut Vec<Statement>, change: &Change) {
    let session = change.session;
    all.extend(change.checkpoint.iter().map(|Checkpoint { state, sandbox, seq }| match state {
        Some(state) => sql!(
            "INSERT INTO checkpoints VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT (session) DO UPDATE SET sandbox = $2, seq = $3, link_offset = $4, state = $5",
            session, *sandbox, *seq, change.link_offset, *state,
        ),
        None => sql!("DELETE FROM checkpoints WHERE session = $1", session),
    }));
    all.extend(
        change.dropped_inputs().map(|last| {
            sql!("DELETE FROM inputs WHERE session = $1 AND number <= $2", session, last)
        }),
    );
    all.extend(change.inputs.iter().map(|(number, sealed)| {
        sql!("INSERT INTO inputs VALUES ($1, $2, $3)", session, *number, *sealed)
    }));
}

fn add_line(
    all: &mut Vec<Statement>,
    Line { book, at, tenant, issuer, subject, session, tokens, body }: &Line,
) {
    all.push(sql!(
        "INSERT INTO ledger (book, at, tenant, issuer, subject, session, tokens, body) VALUES ($1, $2, $3, $4, $5, $6, $7, $8)",
        *book as u64, *at, *tenant, *issuer, *subject, *session, *tokens, *body,
    ));
}

/// Nodes share these rows, so each locks them in the same order.
pub(super) fn spending<'a>(
    lines: impl Iterator<Item = &'a Line>,
) -> impl Iterator<Item = Statement> {
    let mut sums = BTreeMap::<_, u64>::new();
    for line in lines.filter(|line| line.tokens > 0) {
        let sum = sums.entry((line.tenant.clone(), ledger::day_of(line.at))).or_default();
        *sum = sum.saturating_add(line.tokens);
    }
    sums.into_iter().map(|((tenant, day), tokens)| {
        sql!("INSERT INTO spending VALUES ($1, $2, $3) ON CONFLICT (tenant, day) DO UPDATE SET tokens = spending.tokens + $3", tenant, day, tokens)
    })
}
