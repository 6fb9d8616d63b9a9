//! `session/list`, answered from the store.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::acp::schema::{ListSessionsResponse, SessionInfo};
use crate::settings::AgentSpec;
use crate::store::{Listed, Query, Store, Summary};
use crate::{Owner, Reason, Result, SessionId, ledger};

const PAGE: usize = 100;

#[derive(Deserialize)]
pub(super) struct Params {
    cwd: Option<String>,
    cursor: Option<String>,
}

pub(super) async fn sessions(
    store: &dyn Store,
    owner: &Owner,
    spec: &AgentSpec,
    params: Params,
) -> Result<ListSessionsResponse> {
    let query = Query {
        owner: owner.clone(),
        is_for_tenant: false,
        agent: Some(spec.name.clone()),
        cwd: params.cwd,
        metadata: BTreeMap::new(),
        after: Cursor::read(params.cursor)?,
        limit: PAGE + 1,
    };
    let mut found = store.list(query).await?;
    let next = (found.len() > PAGE).then(|| Cursor::after(&found[PAGE - 1].summary));
    found.truncate(PAGE);
    let sessions = found.into_iter().map(|Listed { summary, .. }| {
        SessionInfo::new(summary.id.to_string(), summary.cwd)
            .title(summary.title)
            .updated_at(ledger::rfc3339(summary.updated_at))
    });
    Ok(ListSessionsResponse::new(sessions.collect()).next_cursor(next))
}

/// Where a list of sessions goes on.
pub(crate) struct Cursor;

impl Cursor {
    pub(crate) fn after(last: &Summary) -> String {
        format!("{}-{}", last.updated_at, last.id)
    }

    pub(crate) fn read(cursor: Option<String>) -> Result<Option<(u64, SessionId)>> {
        let parse = |cursor: String| {
            let (updated_at, id) = cursor.split_once('-')?;
            Some((updated_at.parse().ok()?, id.parse().ok()?))
        };
        let wrong = || Reason::InvalidParams.because("the cursor is not one that a list gave");
        cursor.map(|cursor| parse(cursor).ok_or_else(wrong)).transpose()
    }
}
