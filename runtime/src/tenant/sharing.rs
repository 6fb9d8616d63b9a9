//! What the nodes of a cluster tell each other of tenants, so that terms and quotas hold on all.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

use super::quota::Spending;
use super::{Tenant, Tenants};
use crate::cluster::{Cluster, Published};
use crate::{NodeId, Result};

/// What one node has counted of one tenant.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Counts {
    connections: usize,
    /// Requests and prompts, as far as they have a rate.
    taken: [u64; 2],
}

pub(crate) type Heard = HashMap<NodeId, HashMap<Arc<str>, Counts>>;

impl Tenants {
    /// What this node publishes.
    pub(crate) fn counts(&self) -> Vec<u8> {
        let counts = self.known.iter().map(|tenant| {
            let terms = tenant.terms.load();
            let taken = [&terms.requests, &terms.prompts]
                .map(|rate| rate.as_ref().map_or(0, |rate| rate.taken.load(Relaxed)));
            (tenant.name.clone(), Counts { connections: tenant.connections.own(), taken })
        });
        crate::acp::write::json(&HashMap::<_, _>::from_iter(
            counts.filter(|(_, counts)| *counts != Counts::default()),
        ))
    }

    /// Takes in what the others have published since `before`, and what they have stored.
    pub(crate) async fn follow(
        &self,
        cluster: &Cluster,
        published: Published,
        before: &mut Heard,
    ) -> Result<()> {
        let now: Heard = published
            .into_iter()
            .map(|(node, counts)| (node, serde_json::from_slice(&counts).unwrap_or_default()))
            .collect();
        let known = Vec::from_iter(self.known.iter().map(|tenant| tenant.clone()));
        for tenant in &known {
            let (terms, mut connections) = (tenant.terms.load(), 0);
            for (node, counts) in
                now.iter().filter_map(|(node, all)| Some((node, all.get(&tenant.name)?)))
            {
                connections += counts.connections;
                // What a node had counted before this one first heard of it is long paid for.
                let old = before
                    .get(node)
                    .map_or(*counts, |all| all.get(&tenant.name).copied().unwrap_or_default());
                for (at, rate) in [&terms.requests, &terms.prompts].into_iter().enumerate() {
                    rate.iter()
                        .for_each(|rate| rate.owe(counts.taken[at].saturating_sub(old.taken[at])));
                }
            }
            tenant.connections.elsewhere.store(connections, Relaxed);
        }
        *before = now;

        let versions = cluster
            .tenant_versions(known.iter().map(|tenant| tenant.name.clone()).collect())
            .await?;
        for tenant in known {
            let settings = &tenant.terms.load_full().settings;
            let has_sums = settings.max_disk.is_some() || settings.token_budgets().next().is_some();
            if has_sums
                || versions.get(&tenant.name).is_some_and(|version| {
                    tenant.editing.try_lock().is_ok_and(|own| *own < *version)
                })
            {
                self.refresh(&tenant).await.unwrap_or_else(|error| tracing::error!(tenant = &*tenant.name, %error, "a tenant keeps its old terms"));
            }
        }
        Ok(())
    }

    /// Reads its record and its sums again.
    pub(crate) async fn refresh(&self, tenant: &Tenant) -> Result<()> {
        let mut version = tenant.editing.lock().await;
        let stored = self.store.tenant(&tenant.name, Spending::first_day()).await?;
        tenant.disk.store(stored.disk, Relaxed);
        tenant.stored.set(stored.sessions);
        tenant.spending.lock().catch_up(&stored.tokens_by_day);
        self.follow_record(tenant, &mut version, stored).map(drop)
    }
}
