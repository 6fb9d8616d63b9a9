//! Putting the parts together, and taking them apart again.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use dashmap::DashMap;
use secrecy::SecretString;
use tokio::sync::{Semaphore, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::journal::Committer;
use crate::pool::Pool;
use crate::sandbox::Sandboxes;
use crate::session::Sessions;
use crate::settings::{AgentSpec, Limits};
use crate::store::{Sealer, Sqlite, Store};
use crate::{
    BackendChoice, BackendKind, Budget, Connection, Context, Egress, Error, Owner, Reason, Result,
    SessionId,
};

pub struct Options {
    /// It must exist, and be closed to other users.
    pub data_dir: PathBuf,
    /// Encrypts what sessions store outside their journals.
    pub store_key: SecretString,
    pub backend: BackendChoice,
    pub max_agents: usize,
    pub limits: Limits,
    pub agents: Vec<AgentSpec>,
    /// Gets the connections that agents make to the outside.
    pub egress: mpsc::Sender<Egress>,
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
    agents: BTreeMap<String, Arc<AgentSpec>>,
    connections: Arc<Semaphore>,
    _background: [AbortOnDropHandle<()>; 3],
    _lock: File,
}

impl Runtime {
    /// Opens the store, proves that a sandbox works, and goes on with the sessions that an earlier
    /// gateway left awake. Whatever else that one left is cleared away.
    pub async fn start(options: Options) -> Result<Self> {
        let Options { data_dir, store_key, backend, max_agents, limits, agents, egress } = options;
        let lock = File::create(data_dir.join("lock"))
            .or_fail(Reason::StoreFailed, "the data folder cannot be written")?;
        let in_use = |_| {
            Reason::StoreFailed.because(format!("another gateway is using {}", data_dir.display()))
        };
        lock.try_lock().map_err(in_use)?;

        let store: Arc<dyn Store> =
            Arc::new(Sqlite::open(&data_dir.join("store.db"), limits.log.as_u64())?);
        let (budget, limits) = (Budget::new(&limits), Arc::new(limits));
        let sandboxes =
            Sandboxes::open(&data_dir, backend, limits.clone(), budget.clone(), egress).await?;
        let agents: BTreeMap<_, _> =
            agents.into_iter().map(|spec| (spec.name.clone(), Arc::new(spec))).collect();
        let mut awake = store.awake().await?;
        awake.retain(|(record, _)| agents.contains_key(&record.agent));
        let recovered =
            sandboxes.recover(&awake.iter().filter_map(|(_, sandbox)| *sandbox).collect()).await;
        sandboxes.settle().await;
        recovered?;

        let stop = CancellationToken::new();
        let pool = Pool::new(
            sandboxes.clone(),
            agents.values().cloned(),
            max_agents,
            limits.capacity_wait,
            stop.clone(),
        );
        let sessions = Arc::new(Sessions {
            committer: Committer::new(store.clone()),
            store,
            sealer: Sealer::new(store_key),
            pool: pool.clone(),
            sandboxes,
            budget,
            limits: limits.clone(),
            live: DashMap::new(),
            tasks: TaskTracker::new(),
            stop,
            hands_over: false.into(),
        });
        for (record, sandbox) in awake {
            sessions.revive(&record, &agents[&record.agent], sandbox);
        }
        sessions.tasks.spawn(pool.run());

        let [first, second, third] = [(); 3].map(|()| sessions.clone());
        let background = [
            tokio::spawn(async move { first.committer.run().await }),
            tokio::spawn(async move { second.sandboxes.reconcile_forever().await }),
            tokio::spawn(async move { third.sandboxes.watch_disk_forever().await }),
        ];
        Ok(Self {
            sessions,
            agents,
            connections: Arc::new(Semaphore::new(limits.connections)),
            _background: background.map(AbortOnDropHandle::new),
            _lock: lock,
        })
    }

    /// Opens an ACP connection of `owner` to the agent of that name.
    pub fn connect(&self, owner: Owner, agent: &str) -> Result<Connection> {
        let spec = self.agents.get(agent).ok_or_else(|| self.no_agent("no agent has that name"))?;
        let place = self.connections.clone().try_acquire_owned();
        let place =
            place.map_err(|_| Error::at_capacity("the gateway has too many connections"))?;
        Ok(Connection::new(self.sessions.clone(), owner, spec.clone(), place))
    }

    pub fn no_agent(&self, problem: &str) -> Error {
        let names = Vec::from_iter(self.agents.keys().map(String::as_str)).join(", ");
        Reason::AgentNotFound.because(format!("{problem}; choose one of {names}"))
    }

    /// The end of what a session's agents printed that was not ACP.
    pub async fn log(&self, owner: &Owner, session: &str) -> Result<Vec<u8>> {
        let id: SessionId = session.parse().map_err(|_| Error::session_not_found())?;
        let found = self.sessions.store.session(id).await?;
        found.filter(|(record, _)| record.owner == *owner).ok_or_else(Error::session_not_found)?;
        self.sessions.store.log(id).await
    }

    /// Succeeds if the store and the backend answer, and the runtime is not stopping.
    pub async fn check_ready(&self) -> Result<()> {
        if self.sessions.stop.is_cancelled() {
            return Err(Error::shutting_down());
        }
        tokio::try_join!(self.sessions.store.ping(), self.sessions.sandboxes.ping()).map(drop)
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
        self.sessions.hands_over.store(stop == Stop::HandOver, Ordering::Relaxed);
        self.sessions.stop.cancel();
        self.sessions.tasks.close();
        self.sessions.tasks.wait().await;
    }

    /// Waits until the sandboxes of the stopped sessions are removed.
    pub async fn settle(&self) {
        self.sessions.sandboxes.settle().await;
    }
}
