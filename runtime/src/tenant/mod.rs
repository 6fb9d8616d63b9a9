//! Tenants. One exists as soon as a token names it. Its terms are the configuration's defaults,
//! under the configuration's overrides, under the operator's.

mod caller;
mod quota;
mod sharing;
mod terms;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::Instant;

pub use caller::{Bearer, Caller, Role};
pub(crate) use quota::Place;
use quota::{Gauge, Spending};
pub(crate) use terms::{Kept, Revocation, Terms};
pub use terms::{Layer, Purpose, Revoked, TenantSettings, Webhook};

use crate::ledger::Line;
use crate::store::{Sealer, Store, StoredTenant};
use crate::{Context, Error, Reason, Result};

/// The layer that lies under every tenant's.
pub(crate) const DEFAULT: &str = "default";
/// A tenant that has been unused for this long is read from the store again.
const FORGET_AFTER: Duration = Duration::from_secs(10 * 60);

/// What the configuration has, by the names of tenants.
pub(crate) struct Configured {
    pub(crate) layers: BTreeMap<String, Layer>,
    pub(crate) webhooks: BTreeMap<String, Webhook>,
}

pub(crate) struct Tenants {
    store: Arc<dyn Store>,
    sealer: Arc<Sealer>,
    configured: ArcSwap<Configured>,
    known: DashMap<Arc<str>, Arc<Tenant>>,
}

pub(crate) struct Tenant {
    pub(crate) name: Arc<str>,
    pub(crate) terms: ArcSwap<Terms>,
    /// Tells that the terms have changed.
    changed: Notify,
    /// The version of its stored record.
    editing: tokio::sync::Mutex<u64>,
    /// Held while its ledger is read, so that others wait behind one such read at most.
    pub(crate) reading: tokio::sync::Mutex<()>,
    /// Why the last try of its webhook failed, if it did.
    pub(crate) webhook_failure: Mutex<Option<String>>,
    last_used: Mutex<Instant>,
    connections: Arc<Gauge>,
    pub(crate) active: Arc<Gauge>,
    pub(crate) stored: Arc<Gauge>,
    /// The sum of its sessions' last measured sizes.
    disk: AtomicU64,
    spending: Mutex<Spending>,
}

impl Tenants {
    pub(crate) fn new(store: Arc<dyn Store>, sealer: Arc<Sealer>, configured: Configured) -> Self {
        Self { store, sealer, configured: ArcSwap::from_pointee(configured), known: DashMap::new() }
    }

    pub(crate) async fn get(&self, name: &str) -> Result<Arc<Tenant>> {
        match self.known.get(name).map(|tenant| tenant.clone()) {
            Some(tenant) => {
                *tenant.last_used.lock() = Instant::now();
                Ok(tenant)
            }
            None => Box::pin(self.load(name.into())).await,
        }
    }

    async fn load(&self, name: Arc<str>) -> Result<Arc<Tenant>> {
        let stored = self.store.tenant(&name, Spending::first_day()).await?;
        let kept = self.open(&name, stored.sealed)?;
        let entry = self.known.entry(name.clone()).or_try_insert_with(|| {
            let terms = self
                .terms(&name, kept, None)
                .or_fail(Reason::StoreFailed, "the tenant's stored settings are not valid")?;
            Ok(Arc::new(Tenant {
                name,
                terms: ArcSwap::from_pointee(terms),
                changed: Notify::new(),
                editing: stored.version.into(),
                reading: Default::default(),
                webhook_failure: Default::default(),
                last_used: Instant::now().into(),
                connections: Gauge::new(0),
                active: Gauge::new(0),
                stored: Gauge::new(stored.sessions),
                disk: stored.disk.into(),
                spending: Spending::new(stored.tokens_by_day).into(),
            }))
        });
        entry.map(|entry| entry.clone())
    }

    fn terms(&self, name: &str, kept: Kept, before: Option<&Terms>) -> Result<Terms> {
        let configured = self.configured.load();
        let layers = [DEFAULT, name].into_iter().filter_map(|name| configured.layers.get(name));
        let configured_webhook =
            [name, DEFAULT].into_iter().find_map(|name| configured.webhooks.get(name)).cloned();
        Ok(Terms { configured_webhook, ..Terms::new(layers, kept, before)? })
    }

    /// Changes what is stored of a tenant, together with the audit's line about that.
    pub(crate) async fn edit(
        &self,
        tenant: &Tenant,
        line: Line,
        edit: impl Fn(&mut Kept) -> Result<()>,
    ) -> Result<()> {
        let mut version = tenant.editing.lock().await;
        loop {
            let before = tenant.terms.load_full();
            let mut kept = before.kept.clone();
            let edited =
                edit(&mut kept).and_then(|()| self.terms(&tenant.name, kept, Some(&before)));
            if let Ok(terms) = &edited
                && self
                    .store
                    .replace_tenant(
                        (&tenant.name, *version),
                        self.sealer.seal_json(tenant.name.as_bytes(), &terms.kept),
                        line.clone(),
                    )
                    .await?
            {
                *version += 1;
                return edited.map(|terms| tenant.set_terms(terms));
            }
            // Another node may have changed it since this one last looked.
            if !self.follow_record(
                tenant,
                &mut version,
                self.store.tenant(&tenant.name, u64::MAX >> 1).await?,
            )? {
                return edited.map(drop);
            }
        }
    }

    fn open(&self, name: &str, sealed: Option<Vec<u8>>) -> Result<Kept> {
        sealed.map_or_else(
            || Ok(Kept::default()),
            |sealed| self.sealer.open_json(name.as_bytes(), sealed),
        )
    }

    /// Returns whether `stored` was newer.
    fn follow_record(
        &self,
        tenant: &Tenant,
        version: &mut u64,
        stored: StoredTenant,
    ) -> Result<bool> {
        if stored.version <= *version {
            return Ok(false);
        }
        tenant.set_terms(self.terms(
            &tenant.name,
            self.open(&tenant.name, stored.sealed)?,
            Some(&tenant.terms.load()),
        )?);
        *version = stored.version;
        Ok(true)
    }

    pub(crate) async fn reconfigure(&self, configured: Configured) {
        self.configured.store(configured.into());
        for tenant in Vec::from_iter(self.known.iter().map(|tenant| tenant.clone())) {
            let _alone = tenant.editing.lock().await;
            let before = tenant.terms.load_full();
            match self.terms(&tenant.name, before.kept.clone(), Some(&before)) {
                Ok(terms) => tenant.set_terms(terms),
                Err(error) => {
                    tracing::error!(tenant = &*tenant.name, %error, "a tenant keeps its old terms")
                }
            }
        }
    }

    /// Those that are configured, have stored terms, or have sessions, in order.
    pub(crate) async fn names(&self, after: &str, limit: usize) -> Result<Vec<String>> {
        let mut names = self.store.tenant_names(after, limit).await?;
        names.extend(
            self.configured
                .load()
                .layers
                .keys()
                .filter(|name| *name != DEFAULT && name.as_str() > after)
                .cloned(),
        );
        names.sort();
        names.dedup();
        names.truncate(limit);
        Ok(names)
    }

    pub(crate) fn forget_unused(&self) {
        self.known.retain(|_, tenant| {
            Arc::strong_count(tenant) > 1 || tenant.last_used.lock().elapsed() < FORGET_AFTER
        });
    }
}

impl Tenant {
    pub(crate) fn check(&self, names: &[Revoked], is_operator: bool) -> Result<()> {
        self.terms.load().check(names, is_operator)
    }

    /// Runs `check` now and at each change of the terms, until it fails.
    pub(crate) async fn until_refused(&self, check: impl Fn() -> Result<()>) -> Error {
        loop {
            let changed = self.changed.notified();
            if let Err(error) = check() {
                return error;
            }
            changed.await;
        }
    }

    fn set_terms(&self, terms: Terms) {
        self.terms.store(terms.into());
        self.changed.notify_waiters();
    }

    /// Follows a session whose size has gone from `before` to `now`.
    pub(crate) fn note_disk(&self, before: u64, now: u64) {
        let follow = |sum: u64| Some((sum + now).saturating_sub(before));
        self.disk.fetch_update(Ordering::Relaxed, Ordering::Relaxed, follow).ok();
    }
}
