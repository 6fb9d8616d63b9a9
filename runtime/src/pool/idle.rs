//! Idle agents, in a cache whose expiry is `idle_ttl`. An agent in a turn is not in it.

use std::sync::Arc;
use std::time::Duration;

use moka::notification::RemovalCause;
use moka::sync::Cache;
use tokio::time::Instant;

use crate::id::SandboxId;
use crate::sandbox::{Occupancy, Signal};

pub(super) struct IdleAgents(Cache<SandboxId, Idle>);

#[derive(Clone)]
struct Idle {
    occupancy: Arc<Occupancy>,
    spell: u64,
    since: Instant,
    reserved_until: Instant,
    ttl: Duration,
}

/// Each kind of agent can have its own `idle_ttl`.
struct OwnTtl;

impl moka::Expiry<SandboxId, Idle> for OwnTtl {
    fn expire_after_create(
        &self,
        _: &SandboxId,
        idle: &Idle,
        _: std::time::Instant,
    ) -> Option<Duration> {
        Some(idle.ttl)
    }

    fn expire_after_update(
        &self,
        _: &SandboxId,
        idle: &Idle,
        _: std::time::Instant,
        _: Option<Duration>,
    ) -> Option<Duration> {
        Some(idle.ttl)
    }
}

impl IdleAgents {
    pub(super) fn new() -> Self {
        // The listener only tells the session. Its state machine decides, and removes the sandbox.
        let listener = |_, idle: Idle, cause| {
            if cause == RemovalCause::Expired {
                idle.occupancy.signal(Signal::Evict { spell: idle.spell });
            }
        };
        Self(Cache::builder().expire_after(OwnTtl).eviction_listener(listener).build())
    }

    pub(super) fn insert(
        &self,
        occupancy: Arc<Occupancy>,
        spell: u64,
        reserved_until: Instant,
        ttl: Duration,
    ) {
        self.0.insert(
            occupancy.sandbox,
            Idle { occupancy, spell, since: Instant::now(), reserved_until, ttl },
        );
    }

    pub(super) fn remove(&self, id: SandboxId) {
        self.0.invalidate(&id);
    }

    /// The cache expires entries only when it is given the chance.
    pub(super) fn expire(&self) {
        self.0.run_pending_tasks();
    }

    /// The agent that has been idle longest, among those whose reservation is over.
    pub(super) fn longest_unreserved(
        &self,
        may_go: impl Fn(&Occupancy) -> bool,
    ) -> Option<(Arc<Occupancy>, u64)> {
        let now = Instant::now();
        let candidates =
            self.0.iter().filter(|(_, idle)| idle.reserved_until <= now && may_go(&idle.occupancy));
        candidates.min_by_key(|(_, idle)| idle.since).map(|(_, idle)| (idle.occupancy, idle.spell))
    }
}
