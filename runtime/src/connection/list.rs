//! `session/list`, answered from the store.

use serde::Deserialize;

use crate::acp::schema::{ListSessionsResponse, SessionInfo};
use crate::settings::AgentSpec;
use crate::store::{Query, Store};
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
    let bad_cursor =
        || Reason::InvalidParams.because("the cursor is not one that session/list gave");
    let after =
        params.cursor.map(|cursor| parse_cursor(&cursor).ok_or_else(bad_cursor)).transpose()?;
    let query = Query {
        owner: owner.clone(),
        agent: spec.name.clone(),
        cwd: params.cwd,
        after,
        limit: PAGE + 1,
    };

    let mut found = store.list(query).await?;
    let next = (found.len() > PAGE)
        .then(|| format!("{}-{}", found[PAGE - 1].updated_at, found[PAGE - 1].id));
    found.truncate(PAGE);
    let sessions = found.into_iter().map(|session| {
        SessionInfo::new(session.id.to_string(), session.cwd)
            .title(session.title)
            .updated_at(ledger::rfc3339(session.updated_at))
    });
    Ok(ListSessionsResponse::new(sessions.collect()).next_cursor(next))
}

fn parse_cursor(cursor: &str) -> Option<(u64, SessionId)> {
    let (updated_at, id) = cursor.split_once('-')?;
    Some((updated_at.parse().ok()?, id.parse().ok()?))
}
