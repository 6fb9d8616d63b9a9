//! Who owns a session. Each write here names this node, so it changes nothing once that is removed.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::MutexGuard;

use super::Cluster;
use super::snapshots::Saved;
use crate::store::postgres::{Fields, Statement, sql};
use crate::{NodeId, Result, SandboxId, SessionId};

/// How many sessions that have no owner a node takes up at once, so that the others get some too.
const ORPHANS_AT_ONCE: usize = 32;

pub(crate) struct Lease {
    pub(crate) cluster: Arc<Cluster>,
    pub(super) session: SessionId,
    /// It rises with each claim. A pod listens to the highest that it has seen.
    pub(crate) epoch: u64,
    /// What an earlier owner has left running.
    pub(crate) inherited: Option<SandboxId>,
    pub(super) saved: parking_lot::Mutex<Saved>,
}

pub(crate) enum Claim {
    Own(Arc<Lease>),
    Elsewhere(NodeId),
}

impl Cluster {
    /// Hold it from before a claim until the session's task is there.
    pub(crate) async fn turnstile(&self, session: SessionId) -> MutexGuard<'_, ()> {
        self.turnstiles[usize::from(session.0[0]) % self.turnstiles.len()].lock().await
    }

    pub(crate) async fn claim(
        self: &Arc<Self>,
        session: SessionId,
        tenant: &Arc<str>,
    ) -> Result<Claim> {
        loop {
            let owner = self
                .db
                .rows(sql!(
                    "SELECT node FROM leases WHERE session = $1 AND node <> $2",
                    session,
                    self.node()
                ))
                .await?;
            if let Some(row) = owner.first() {
                return Ok(Claim::Elsewhere(row.field("node")));
            }
            let claim = sql!(
                "INSERT INTO leases (session, tenant, node) VALUES ($1, $2, $3)
                 ON CONFLICT (session) DO UPDATE SET node = $3, epoch = leases.epoch + 1, due = now()
                 WHERE leases.node IS NULL OR leases.node = $3 RETURNING *",
                session, *tenant, self.node(),
            );
            if let Some(row) = self.db.rows(claim).await?.first() {
                let saved = Saved::new(row.field("saved_at")).into();
                return Ok(Claim::Own(Arc::new(Lease {
                    cluster: self.clone(),
                    session,
                    epoch: row.field("epoch"),
                    inherited: row.field("sandbox"),
                    saved,
                })));
            }
        }
    }

    /// Some of the sessions that have work, and no owner.
    pub(crate) async fn orphans(&self) -> Result<Vec<(SessionId, Arc<str>)>> {
        let orphans = sql!(
            "SELECT session, tenant FROM leases WHERE node IS NULL AND due <= now() ORDER BY random() LIMIT $1",
            ORPHANS_AT_ONCE
        );
        Ok(self
            .db
            .rows(orphans)
            .await?
            .iter()
            .map(|row| (row.field("session"), row.field("tenant")))
            .collect())
    }

    /// Those that the last process at this node's address had.
    pub(crate) async fn inheritance(
        &self,
    ) -> Result<Vec<(SessionId, Arc<str>, Option<SandboxId>)>> {
        let own = self.db.rows(sql!("SELECT * FROM leases WHERE node = $1", self.node())).await?;
        Ok(own
            .iter()
            .map(|row| (row.field("session"), row.field("tenant"), row.field("sandbox")))
            .collect())
    }

    /// Those of `sandboxes` that no session needs. A node that has been removed may remove none.
    pub(crate) async fn retired(&self, sandboxes: Vec<SandboxId>) -> Result<HashSet<SandboxId>> {
        let retired = sql!(
            "SELECT id FROM unnest($1::bytea[]) id
             WHERE EXISTS (SELECT FROM nodes WHERE nodes.id = $2) AND NOT EXISTS (SELECT FROM leases WHERE sandbox = id)",
            sandboxes, self.node(),
        );
        Ok(self.db.insist(retired).await?.iter().map(|row| row.field("id")).collect())
    }

    pub(crate) async fn is_member(&self, node: NodeId) -> Result<bool> {
        Ok(self.address_of(node).await?.is_some())
    }

    /// A tenant's sessions, with those that are being made.
    pub(crate) async fn count_stored(&self, tenant: &Arc<str>) -> Result<usize> {
        self.count(sql!("SELECT count(*) FROM leases WHERE tenant = $1", *tenant)).await
    }

    pub(crate) async fn count_active(&self, tenant: &Arc<str>) -> Result<usize> {
        self.count(sql!(
            "SELECT count(*) FROM leases WHERE tenant = $1 AND sandbox IS NOT NULL",
            *tenant
        ))
        .await
    }

    async fn count(&self, statement: Statement) -> Result<usize> {
        Ok(self.db.rows(statement).await?[0].field("count"))
    }

    pub(crate) async fn checkpoints(
        &self,
        sessions: Vec<SessionId>,
    ) -> Result<HashMap<SessionId, Vec<u8>>> {
        let found = self
            .db
            .rows(sql!("SELECT session, state FROM checkpoints WHERE session = ANY($1)", sessions))
            .await?;
        Ok(found.iter().map(|row| (row.field("session"), row.field("state"))).collect())
    }

    pub(crate) async fn tenant_versions(
        &self,
        names: Vec<Arc<str>>,
    ) -> Result<HashMap<Arc<str>, u64>> {
        let found = self
            .db
            .rows(sql!("SELECT name, version FROM tenants WHERE name = ANY($1)", names))
            .await?;
        Ok(found.iter().map(|row| (row.field("name"), row.field("version"))).collect())
    }
}

impl Lease {
    /// Says which sandbox has the session's newest files, or that none has.
    pub(crate) async fn hold(&self, sandbox: Option<SandboxId>) -> Result<()> {
        self.write(sql!(
            "UPDATE leases SET sandbox = $3 WHERE session = $1 AND node = $2 RETURNING 1",
            self.session,
            self.cluster.node(),
            sandbox
        ))
        .await
    }

    pub(super) async fn write(&self, statement: Statement) -> Result<()> {
        match self.cluster.db.insist(statement).await?.is_empty() {
            true => self.cluster.db.depose().await,
            false => Ok(()),
        }
    }

    /// A session that is not asleep is taken up again `after` this long. One that does not exist is forgotten.
    pub(crate) async fn release(&self, after: Duration) {
        let (Self { cluster, session, epoch, .. }, node) = (self, self.cluster.node());
        let exists = cluster
            .db
            .insist(sql!("SELECT FROM sessions WHERE id = $1", *session))
            .await
            .map_or(true, |rows| !rows.is_empty());
        let is_erased = !exists && self.erase_snapshots().await.is_ok();
        let release = match is_erased {
            true => sql!("DELETE FROM leases WHERE session = $1 AND node = $2 AND epoch = $3", *session, node, *epoch),
            false => sql!(
                "UPDATE leases SET node = NULL, sandbox = CASE WHEN $4 THEN sandbox END, due = CASE
                     WHEN NOT $4 THEN now() + interval '1 minute'
                     WHEN sandbox IS NOT NULL OR EXISTS (SELECT FROM checkpoints WHERE session = $1) THEN now() + $5::bigint * interval '1 ms' END
                 WHERE session = $1 AND node = $2 AND epoch = $3",
                *session, node, *epoch, exists, after.as_millis() as u64,
            ),
        };
        let _alone = cluster.turnstile(*session).await;
        if let Err(error) = cluster.db.insist(release).await {
            tracing::error!(%session, %error, "a session's lease could not be released");
        }
    }
}
