//! Putting the parts together, and taking them apart again.

mod agents;
mod catalog;
mod nodes;
mod page;
mod questions;
mod retention;
mod sessions;
mod tenants;
mod tickets;
mod turns;
mod visit;
mod webhooks;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arc_swap::ArcSwap;
use dashmap::DashMap;
use futures_util::future::OptionFuture;
use secrecy::SecretString;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::cluster::Cluster;
use crate::install::Installer;
use crate::journal::Committer;
use crate::pool::Pool;
use crate::sandbox::Sandboxes;
use crate::session::Sessions;
use crate::settings::{AgentSpec, ClusterSettings, Limits, Offering};
use crate::store::postgres::Postgres;
use crate::store::{Sealer, Sqlite, Store};
use crate::tenant::{Configured, Tenants};
use crate::{
    BackendChoice, BackendKind, Bearer, Budget, Caller, Connection, Context, Egress, Error,
    NodeStream, Owner, Reason, Result,
};

pub use catalog::{SessionFilter, SessionSummary, SessionView};
pub use nodes::Route;
pub use page::{Page, page_size};
pub use questions::{Answer, Question};
pub use sessions::MAX_NAME;
pub use tenants::Filter;
pub use turns::{NewPrompt, Turn};
pub use visit::Visit;
pub use webhooks::Due;

pub struct Options {
    /// It must exist, and be closed to other users.
    pub data_dir: PathBuf,
    /// Encrypts what sessions store outside their journals.
    pub store_key: SecretString,
    pub backend: BackendChoice,
    pub limits: Limits,
    pub offering: Offering,
    /// Gets the connections that agents make to the outside.
    pub egress: mpsc::Sender<Egress>,
    /// With who gets the HTTP requests that other nodes pass on.
    pub cluster: Option<(ClusterSettings, mpsc::Sender<NodeStream>)>,
}

/// What becomes of sessions' agents when the gateway stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// They go on working, for the next gateway to adopt within `orphan_timeout`.
    HandOver,
    /// Their turns fail, and their sandboxes are removed.
    EndAll,
}

pub struct Runtime {
    sessions: Arc<Sessions>,
    installer: Arc<Installer>,
    discoveries: agents::Discoveries,
    connections: Arc<Semaphore>,
    is_draining: Arc<AtomicBool>,
    _background: Vec<AbortOnDropHandle<()>>,
    _lock: File,
}

impl Runtime {
    /// Opens the store, proves that a sandbox works, and goes on with the sessions that an earlier
    /// gateway left awake. Whatever else that one left is cleared away.
    pub async fn start(options: Options) -> Result<Self> {
        let Options { data_dir, store_key, backend, limits, offering, egress, cluster } = options;
        let lock = File::create(data_dir.join("lock"))
            .or_fail(Reason::StoreFailed, "the data folder cannot be written")?;
        let in_use = |_| {
            Reason::StoreFailed.because(format!("another gateway is using {}", data_dir.display()))
        };
        lock.try_lock().map_err(in_use)?;

        let (settings, requests) = cluster.unzip();
        let inherits = backend.kind != Some(BackendKind::Kubernetes);
        let joining = settings.as_ref().map(|settings| Cluster::join(settings, inherits));
        let cluster = OptionFuture::from(joining).await.transpose()?;
        let store: Arc<dyn Store> = match &cluster {
            Some(cluster) => Arc::new(Postgres::new(cluster.db.clone(), limits.log.as_u64())),
            None => Arc::new(Sqlite::open(&data_dir.join("store.db"), limits.log.as_u64())?),
        };
        // Its lease must be renewed while the rest starts.
        let (beating, beats) = cluster.clone().map(nodes::beat).unzip();
        let (budget, limits) = (Budget::new(&limits), Arc::new(limits));
        let sandboxes = Sandboxes::open(
            &data_dir,
            (backend.clone(), cluster.clone()),
            limits.clone(),
            budget.clone(),
            egress.clone(),
        )
        .await?;
        let backend = (BackendChoice { kind: Some(sandboxes.kind), ..backend }, cluster.clone());
        let installer = Installer::open_in(
            &data_dir,
            backend,
            Limits::clone(&limits),
            offering.sources,
            egress,
        )
        .await?;
        let agents = by_name(offering.agents);
        let (mut awake, inherited) = match &cluster {
            Some(cluster) => (Vec::new(), cluster.inheritance().await?),
            None => (store.awake().await?, Vec::new()),
        };
        awake.retain(|(record, _)| agents.contains_key(&record.agent));
        let adopted = awake
            .iter()
            .map(|(_, sandbox)| *sandbox)
            .chain(inherited.iter().map(|(.., sandbox)| *sandbox));
        let recovered = sandboxes.recover(&adopted.flatten().collect()).await;
        sandboxes.settle().await;
        recovered?;

        let stop = CancellationToken::new();
        let pool =
            Pool::new(sandboxes.clone(), installer.clone(), limits.capacity_wait, stop.clone());
        pool.configure(&agents, offering.max_agents);
        let sealer = Arc::new(Sealer::new(store_key));
        let sessions = Arc::new(Sessions {
            committer: Committer::new(store.clone()).into(),
            agents: ArcSwap::from_pointee(agents),
            retention: offering.retention.into(),
            tenants: Tenants::new(
                store.clone(),
                sealer.clone(),
                Configured { layers: offering.tenants, webhooks: offering.webhooks },
            ),
            store,
            cluster,
            sealer,
            pool: pool.clone(),
            sandboxes,
            budget,
            limits: limits.clone(),
            live: DashMap::new(),
            tasks: TaskTracker::new(),
            charges: TaskTracker::new(),
            has_deliveries: Default::default(),
            stop,
            hands_over: false.into(),
        });
        for (record, sandbox) in awake {
            sessions.revive(record, sandbox).await?;
        }
        sessions.take_up(inherited.into_iter().map(|(id, tenant, _)| (id, tenant)).collect()).await;
        sessions.tasks.spawn(pool.run());

        let [first, second, third, fourth] = [(); 4].map(|()| sessions.clone());
        let sweeper = installer.clone();
        let background = [
            tokio::spawn(async move { sweeper.sweep_forever().await }),
            tokio::spawn(async move { first.committer.run().await }),
            tokio::spawn(async move { second.sandboxes.reconcile_forever().await }),
            tokio::spawn(async move { third.sandboxes.watch_disk_forever().await }),
            tokio::spawn(retention::enforce_forever(fourth)),
        ];
        let is_draining = Arc::<AtomicBool>::default();
        let serving = beats.zip(requests).map(|(beats, requests)| {
            tokio::spawn(nodes::serve_forever(
                sessions.clone(),
                beats,
                requests,
                is_draining.clone(),
            ))
        });
        Ok(Self {
            sessions,
            is_draining,
            installer,
            discoveries: agents::Discoveries::default(),
            connections: Arc::new(Semaphore::new(limits.connections)),
            _background: background
                .into_iter()
                .chain(serving)
                .map(AbortOnDropHandle::new)
                .chain(beating)
                .collect(),
            _lock: lock,
        })
    }

    /// Live sessions keep their agents, and get the new permissions.
    pub async fn reconfigure(&self, offering: Offering) {
        let agents = by_name(offering.agents);
        self.installer.reconfigure(offering.sources);
        self.sessions.pool.configure(&agents, offering.max_agents);
        self.sessions.agents.store(agents.into());
        *self.sessions.retention.lock() = offering.retention;
        // Sessions look at the agents again when they find their tenant's terms replaced.
        self.sessions
            .tenants
            .reconfigure(Configured { layers: offering.tenants, webhooks: offering.webhooks })
            .await;
    }

    /// Lets in the bearer of a verified token, unless that or its tenant is barred.
    pub async fn admit(&self, bearer: Bearer) -> Result<Caller> {
        let tenant = self.sessions.tenants.get(&bearer.owner.tenant).await?;
        Caller::admit(bearer, tenant)
    }

    /// Opens an ACP connection to the agent of that name.
    pub fn connect(&self, caller: Caller, agent: &str) -> Result<Connection> {
        let spec = self.spec_for(&caller, agent)?;
        let own_place = caller.tenant.admit_connection()?;
        let place = self.connections.clone().try_acquire_owned();
        let place =
            place.map_err(|_| Error::at_capacity("the gateway has too many connections"))?;
        Ok(Connection::new(self.sessions.clone(), caller, spec, (place, own_place)))
    }

    fn spec_for(&self, caller: &Caller, agent: &str) -> Result<Arc<AgentSpec>> {
        let spec = self.sessions.spec(agent).filter(|spec| caller.may_use(spec));
        spec.ok_or_else(|| self.no_agent(caller, "no agent has that name"))
    }

    pub fn no_agent(&self, caller: &Caller, problem: &str) -> Error {
        let agents = self.sessions.agents.load();
        let names = Vec::from_iter(
            agents.values().filter(|spec| caller.may_use(spec)).map(|spec| spec.name.as_str()),
        );
        Reason::AgentNotFound.because(format!("{problem}; choose one of {}", names.join(", ")))
    }

    /// Succeeds if the store and the backend answer, and the runtime is not stopping. A short outage of
    /// what all nodes share must not take them all off the balancer.
    pub async fn check_ready(&self) -> Result<()> {
        let Sessions { stop, cluster, store, sandboxes, .. } = &*self.sessions;
        match cluster {
            _ if stop.is_cancelled() || self.is_draining.load(Ordering::Relaxed) => {
                Err(Error::shutting_down())
            }
            Some(cluster) if !cluster.is_leased() => {
                Err(Reason::StoreFailed.because("this node cannot renew its lease"))
            }
            Some(_) if sandboxes.are_remote() => Ok(()),
            Some(_) => sandboxes.ping().await,
            None => tokio::try_join!(store.ping(), sandboxes.ping()).map(drop),
        }
    }

    pub fn backend(&self) -> BackendKind {
        self.sessions.sandboxes.kind
    }

    pub fn limits(&self) -> &Limits {
        &self.sessions.limits
    }

    pub fn budget(&self, owner: &Owner) -> Budget {
        self.sessions.budget.of(&owner.tenant)
    }

    /// Answers every open request, and stops every session's task.
    pub async fn stop_sessions(&self, stop: Stop) {
        self.sessions
            .hands_over
            .store(stop == Stop::HandOver && self.can_hand_over(), Ordering::Relaxed);
        self.sessions.stop.cancel();
        self.sessions.tasks.close();
        self.sessions.tasks.wait().await;
    }

    /// Waits until the sandboxes of the stopped sessions are removed, and all usage is stored.
    pub async fn settle(&self) {
        self.sessions.charges.close();
        tokio::join!(
            self.sessions.sandboxes.settle(),
            self.sessions.charges.wait(),
            self.installer.stop()
        );
    }
}

fn by_name(agents: Vec<AgentSpec>) -> BTreeMap<String, Arc<AgentSpec>> {
    agents.into_iter().map(|spec| (spec.name.clone(), Arc::new(spec))).collect()
}
