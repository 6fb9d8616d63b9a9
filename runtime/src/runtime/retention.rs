//! Deleting the sessions that have not been used for `retention`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::ledger::{self, Line};
use crate::session::{DELETE, Errand, Sessions};
use crate::store::Selection;
use crate::{Owner, Result, SessionId};

const CHECK_EVERY: Duration = Duration::from_secs(5);
/// No index finds the sessions of agents that are no longer offered.
const ROUNDS_PER_SCAN: u64 = 12;
/// Each waits for the store to be scrubbed, which serves many at once.
pub(super) const DELETIONS_AT_ONCE: usize = 64;

pub(super) async fn enforce_forever(sessions: Arc<Sessions>) {
    for round in 0_u64.. {
        tokio::time::sleep(CHECK_EVERY).await;
        sessions.tenants.forget_unused();
        if !sessions.is_leader() {
            continue;
        }
        let agents = sessions.agents.load_full();
        for spec in agents.values() {
            enforce(&sessions, spec.lifecycle.retention, |before| Selection::Unused {
                agent: spec.name.clone(),
                before,
            })
            .await;
        }
        if round % ROUNDS_PER_SCAN == 0 {
            let (agents, retention) =
                (agents.keys().cloned().collect(), *sessions.retention.lock());
            enforce(&sessions, retention, |before| Selection::UnusedOfOthers { agents, before })
                .await;
        }
    }
}

async fn enforce(
    sessions: &Arc<Sessions>,
    retention: Option<Duration>,
    select: impl FnOnce(u64) -> Selection,
) {
    let Some(retention) = retention else { return };
    let before = ledger::now().saturating_sub(retention.as_millis() as u64);
    let expire = async |id| {
        if let Err(error) = expire(sessions, id, before).await {
            tracing::warn!(session = %id, %error, "a session past its retention could not be deleted");
        }
    };
    let unused = sessions.store.select(select(before)).await.unwrap_or_default();
    stream::iter(unused).for_each_concurrent(DELETIONS_AT_ONCE, expire).await;
}

async fn expire(sessions: &Arc<Sessions>, id: SessionId, before: u64) -> Result<()> {
    let Some(session) = sessions.reach(id, |_| true).await? else { return Ok(()) };
    let nobody = Owner { issuer: "".into(), subject: "".into(), ..session.acl.owner.clone() };
    let audit =
        Line::audit(&nobody, &nobody.tenant, Some(id), DELETE, json!({ "cause": "retention" }));
    session.run(Errand::Expire { before }, Some(audit)).await
}
