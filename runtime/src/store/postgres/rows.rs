//! Reading the store's rows.

use tokio_postgres::Row;

use super::Fields;
use crate::Owner;
use crate::journal::Head;
use crate::ledger::{Book, Line};
use crate::store::{self, Listed, Record, StoredTenant, Summary};

pub(super) fn record(row: &Row) -> Record {
    let Listed { owner, agent, summary } = listed(row);
    Record {
        owner,
        agent,
        summary,
        folder: row.field("folder"),
        disk: row.field("disk"),
        sealed: row.field("sealed"),
    }
}

pub(super) fn listed(row: &Row) -> Listed {
    let labels: Vec<Vec<u8>> = row.field("labels");
    let summary = Summary {
        id: row.field("id"),
        cwd: row.field("cwd"),
        title: row.field("title"),
        updated_at: row.field("updated_at"),
        created_at: row.field("created_at"),
        metadata: labels.iter().filter_map(|label| serde_json::from_slice(label).ok()).collect(),
    };
    let owner = Owner {
        issuer: row.field("issuer"),
        tenant: row.field("tenant"),
        subject: row.field("subject"),
    };
    Listed { owner, agent: row.field("agent"), summary }
}

pub(super) fn head(row: &Row) -> Head {
    Head {
        seq: row.field("last_seq"),
        bytes: row.field("total_bytes"),
        open_turn: row.field("open_turn"),
    }
}

pub(super) fn journal(row: &Row) -> store::Row {
    store::Row {
        first: row.field("first_seq"),
        head: head(row),
        size: row.field("size"),
        body: row.field("body"),
    }
}

pub(super) fn tenant(row: &Row) -> StoredTenant {
    let [days, tokens] =
        ["days", "tokens"].map(|name| row.field::<Option<Vec<u64>>>(name).unwrap_or_default());
    StoredTenant {
        sealed: row.field("sealed"),
        version: row.field("version"),
        sessions: row.field("sessions"),
        disk: row.field("disk"),
        tokens_by_day: days.into_iter().zip(tokens).collect(),
    }
}

pub(super) fn line(book: Book, row: &Row) -> Line {
    Line {
        book,
        at: row.field("at"),
        tenant: row.field("tenant"),
        issuer: row.field("issuer"),
        subject: row.field("subject"),
        session: row.field("session"),
        tokens: row.field("tokens"),
        body: row.field("body"),
    }
}
