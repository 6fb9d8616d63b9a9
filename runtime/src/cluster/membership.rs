//! Which nodes there are. Each renews its own row on the database's clock, and removes those that have
//! not been renewed.

use std::collections::HashMap;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::Cluster;
use crate::store::postgres::{Database, Fields, sql};
use crate::{NodeId, Result};

const BEATS_PER_LEASE: u32 = 10;
/// Nudges that come closer together than this share a beat.
const MIN_PAUSE: Duration = Duration::from_millis(10);

/// This process has bound `address`, so a node that had it is dead. It `inherits` that one's leases if
/// no other node could reach their sandboxes, and otherwise frees them.
pub(super) async fn join(
    db: &Database,
    address: &str,
    lease: Duration,
    inherits: bool,
) -> Result<()> {
    let (node, address) = (db.node, address.to_owned());
    let joining = [
        sql!(
            "INSERT INTO nodes VALUES ($1, $2, now() + $3::bigint * interval '1 ms') ON CONFLICT DO NOTHING",
            node,
            address,
            lease.as_millis() as u64
        ),
        sql!("INSERT INTO commits VALUES ($1, 0) ON CONFLICT DO NOTHING", node),
        sql!(
            "UPDATE leases SET node = $1 WHERE $3 AND node IN (SELECT id FROM nodes WHERE address = $2)",
            node,
            address,
            inherits
        ),
        sql!("DELETE FROM nodes WHERE address = $2 AND id <> $1", node, address),
    ];
    db.transaction(joining).await.map(drop)
}

/// What each other node has published at its last beat.
pub(crate) type Published = Vec<(NodeId, Vec<u8>)>;

impl Cluster {
    /// `own` is published with each beat, and what the others have published goes to `heard`.
    pub(crate) async fn beat_forever(
        &self,
        own: watch::Receiver<Vec<u8>>,
        heard: watch::Sender<Published>,
    ) {
        let (db, pause) = (self.db.apart(), self.lease / BEATS_PER_LEASE);
        let beating = async {
            let (mut steady_since, mut last) = (Instant::now(), Instant::now());
            loop {
                let (usage, sent) = (own.borrow().clone(), Instant::now());
                match self.beat(&db, usage).await {
                    Ok((published, lapsed)) => {
                        // After an outage of the database, the others get a whole lease to come back too.
                        if last.elapsed() > self.lease / 2 {
                            steady_since = Instant::now();
                        }
                        last = Instant::now();
                        self.renewed.send_replace(sent);
                        for node in
                            lapsed.into_iter().filter(|_| steady_since.elapsed() > self.lease)
                        {
                            timeout(pause, remove(&self.db, node)).await.ok();
                        }
                        heard.send_replace(published);
                    }
                    Err(error) => tracing::warn!(%error, "this node's lease could not be renewed"),
                }
                tokio::join!(sleep(MIN_PAUSE), async {
                    timeout(pause, self.nudged.notified()).await.ok()
                });
            }
        };
        tokio::join!(beating, db.listen_forever(self.nudged.clone()));
    }

    /// Also returns the nodes whose leases have lapsed.
    async fn beat(&self, db: &Database, usage: Vec<u8>) -> Result<(Published, Vec<NodeId>)> {
        let renew = sql!(
            "WITH renewed AS (UPDATE nodes SET expires_at = now() + $2::bigint * interval '1 ms', usage = $3 WHERE id = $1)
             SELECT id, address, coalesce(usage, '') AS usage, expires_at < now() AS has_lapsed FROM nodes",
            self.node(), self.lease.as_millis() as u64, usage,
        );
        let rows = db.try_once(renew).await?;
        let members: HashMap<NodeId, String> =
            rows.iter().map(|row| (row.field("id"), row.field("address"))).collect();
        if !members.contains_key(&self.node()) {
            return db.depose().await;
        }
        self.members.send_if_modified(|known| std::mem::replace(known, members) != *known);
        let others = || rows.iter().filter(|row| row.field::<NodeId>("id") != self.node());
        let lapsed = others().filter(|row| row.field("has_lapsed")).map(|row| row.field("id"));
        Ok((others().map(|row| (row.field("id"), row.field("usage"))).collect(), lapsed.collect()))
    }

    /// Whether no other node can have taken this one's sessions, now or within the next beat.
    pub(crate) fn is_leased(&self) -> bool {
        self.renewed.borrow().elapsed() < self.lease - self.lease / BEATS_PER_LEASE
    }

    pub(crate) async fn until_leased(&self) {
        let mut renewals = self.renewed.subscribe();
        while !self.is_leased() {
            renewals.changed().await.ok();
        }
    }

    /// Frees all of this node's leases.
    pub(crate) async fn leave(&self) {
        self.db.try_once(sql!("DELETE FROM nodes WHERE id = $1", self.node())).await.ok();
        self.db.nudge().await;
    }

    /// Unset if it is no member. One that has only just joined is asked for.
    pub(super) async fn address_of(&self, node: NodeId) -> Result<Option<String>> {
        if let Some(address) = self.members.borrow().get(&node) {
            return Ok(Some(address.clone()));
        }
        Ok(self
            .db
            .rows(sql!("SELECT address FROM nodes WHERE id = $1", node))
            .await?
            .pop()
            .map(|row| row.field("address")))
    }

    /// Waits until `node` has left, or has been removed.
    pub(crate) async fn until_gone(&self, node: NodeId) {
        let mut members = self.members.subscribe();
        while members.borrow_and_update().contains_key(&node)
            || !matches!(self.address_of(node).await, Ok(None))
        {
            members.changed().await.ok();
        }
    }
}

async fn remove(db: &Database, node: NodeId) {
    // A node that is frozen inside a transaction would keep its row locked.
    let unlock = sql!(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity, nodes
         WHERE id = $1 AND expires_at < now() AND application_name = convert_from($2, 'UTF8') AND xact_start IS NOT NULL",
        node, Database::name_of(node),
    );
    db.try_once(unlock).await.ok();
    if db
        .try_once(sql!("DELETE FROM nodes WHERE id = $1 AND expires_at < now() RETURNING 1", node))
        .await
        .is_ok_and(|rows| !rows.is_empty())
    {
        tracing::warn!(%node, "a node's lease has lapsed, so its sessions are taken over");
        db.nudge().await;
    }
}
