//! The installer: agents from npm, and Node for them, in folders that sandboxes mount read-only.
//!
//! A gateway and the `agents` commands each have one, and meet only in the data folder. Its sandboxes
//! are its own, so that no gateway takes them for strays.

mod attempt;
mod equip;
mod node;
mod on_use;
mod package;
mod report;
mod shelf;
mod steps;

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use url::Url;

use attempt::Attempt;
use on_use::OnUse;
pub use package::Package;
pub use report::{AgentReport, Item, Report, Source, State};
use shelf::{Node, Record, Shelf, Turn};
use steps::Steps;

use crate::cluster::Cluster;
use crate::sandbox::Sandboxes;
use crate::settings::{AgentSpec, Limits};
use crate::{BackendChoice, BackendKind, Budget, Context, Egress, Error, Reason, Result};

/// The name of the sandboxes that install. No agent can have it.
pub(crate) const JOB: &str = "(installer)";
const PROGRESS_EVERY: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(30 * 60);
const TURN_POLL: Duration = Duration::from_millis(200);
const SWEEP_EVERY: Duration = Duration::from_secs(60);

/// Where agents and Node come from.
#[derive(Clone)]
pub struct Sources {
    pub registry: Url,
    pub node_mirror: Url,
    /// The one to download. A sandbox's own will do if its major version is no lower.
    pub node_version: String,
    pub outside: Arc<dyn Outside>,
}

/// The gateway's way out, since the runtime knows no HTTP.
#[async_trait]
pub trait Outside: Send + Sync {
    async fn get(&self, url: &str) -> io::Result<BoxStream<'static, io::Result<Bytes>>>;

    /// The certificates that it trusts, as PEM.
    fn roots(&self) -> String;
}

/// Which version an install is for.
pub enum Wish {
    /// Any that the configuration allows.
    Configured,
    /// The newest that it allows.
    Newest,
    /// This one, until the configuration changes.
    Exactly(Package),
}

pub struct Installer {
    shelf: Shelf,
    sandboxes: Arc<Sandboxes>,
    sources: ArcSwap<Sources>,
    on_use: Mutex<HashMap<String, OnUse>>,
    tasks: TaskTracker,
    stop: CancellationToken,
}

impl Installer {
    pub async fn open(
        data_dir: &Path,
        backend: BackendChoice,
        limits: Limits,
        sources: Sources,
        egress: mpsc::Sender<Egress>,
    ) -> Result<Arc<Self>> {
        Self::open_in(data_dir, (backend, None), limits, sources, egress).await
    }

    pub(crate) async fn open_in(
        data_dir: &Path,
        backend: (BackendChoice, Option<Arc<Cluster>>),
        limits: Limits,
        sources: Sources,
        egress: mpsc::Sender<Egress>,
    ) -> Result<Arc<Self>> {
        let shelf = Shelf::open(data_dir)
            .or_fail(Reason::StoreFailed, "the data folder cannot be written")?;
        let budget = Budget::new(&limits);
        let sandboxes =
            Sandboxes::open(&shelf.path("work"), backend, limits.into(), budget, egress).await?;
        let (sources, tasks, stop) =
            (ArcSwap::from_pointee(sources), TaskTracker::new(), CancellationToken::new());
        Ok(Arc::new(Self { shelf, sandboxes, sources, on_use: Mutex::default(), tasks, stop }))
    }

    pub(crate) fn reconfigure(&self, sources: Sources) {
        self.sources.store(sources.into());
        self.on_use.lock().retain(|_, last| last.is_running());
    }

    /// Returns the version that is then in force. If it fails, the old one still is.
    pub async fn install(&self, spec: &AgentSpec, wish: Wish) -> Result<String> {
        let configured = spec.npm.as_ref().ok_or_else(|| failed("it does not come from npm"))?;
        let turn = self.wait_for_turn().await?;
        let (old, sources) = (self.record(spec)?, self.sources.load_full());
        let package = match (&wish, old.as_ref().filter(|old| self.is_current(old, spec))) {
            (Wish::Exactly(package), _) => package,
            (Wish::Newest, _) if !configured.is_pinned() => configured,
            (_, Some(current)) => {
                std::fs::remove_file(self.attempt_file(&spec.name)).ok();
                return Ok(current.version.clone());
            }
            (_, None) => configured,
        };

        let attempt = Attempt::begin(&spec.name, configured, self.attempt_file(&spec.name))
            .or_fail(Reason::StoreFailed, "the data folder cannot be written")?;
        let steps =
            Steps { installer: self, sources: &sources, turn: &turn, attempt: &attempt, spec };
        let installing = async {
            let record = timeout(TIMEOUT, steps.run(configured, package, old)).await;
            let record = record.map_err(|_| failed("the install took more than 30 minutes"))??;
            let version = record.version.clone();
            self.shelf
                .change(&turn, |versions| drop(versions.agents.insert(spec.name.clone(), record)))
                .await?;
            Ok(version)
        };
        let outcome = self.unless_stopped(installing).await;
        attempt.end(outcome.as_ref().err());
        self.sandboxes.settle().await;
        self.sweep(&turn).await;
        outcome
    }

    /// Returns whether it was installed. Its files go once no sandbox has them.
    pub async fn remove(&self, agent: &str) -> Result<bool> {
        let (turn, mut was_installed) = (self.wait_for_turn().await?, false);
        let remove = |versions: &mut shelf::Versions| {
            was_installed = versions.agents.remove(agent).is_some();
            versions.node.take_if(|_| versions.agents.is_empty());
        };
        self.shelf.change(&turn, remove).await?;
        if was_installed {
            std::fs::remove_file(self.attempt_file(agent)).ok();
        }
        self.sweep(&turn).await;
        Ok(was_installed)
    }

    /// The folders that an agent would get if it started now.
    pub(crate) fn edition(&self, spec: &AgentSpec) -> Vec<String> {
        self.record(spec).ok().flatten().map(|record| record.edition()).unwrap_or_default()
    }

    pub(crate) async fn sweep_forever(&self) {
        loop {
            sleep(SWEEP_EVERY).await;
            if let Ok(Some(turn)) = self.shelf.try_turn() {
                self.sweep(&turn).await;
            }
        }
    }

    /// Fails the installs that are under way, and waits until their sandboxes are gone.
    pub async fn stop(&self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.sandboxes.settle().await;
    }

    async fn unless_stopped<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.stop
            .run_until_cancelled(work)
            .await
            .unwrap_or_else(|| Err(failed("the install was stopped")))
    }

    async fn wait_for_turn(&self) -> Result<Turn> {
        self.unless_stopped(async {
            let mut turn = self.shelf.try_turn()?;
            if turn.is_none() {
                tracing::info!("waiting for another install");
            }
            loop {
                match turn {
                    Some(turn) => return Ok(turn),
                    None => sleep(TURN_POLL).await,
                }
                turn = self.shelf.try_turn()?;
            }
        })
        .await
    }

    async fn sweep(&self, turn: &Turn) {
        if let Err(error) = self.shelf.sweep(turn).await {
            tracing::warn!(%error, "old versions are left for later");
        }
    }

    /// What is installed for this agent, if it can run in its sandbox.
    fn record(&self, spec: &AgentSpec) -> Result<Option<Record>> {
        let Some(package) = &spec.npm else { return Ok(None) };
        let fits = |record: &Record| {
            record.package.name == package.name
                && record.sandbox == self.sandbox_of(spec)
                && record.edition().iter().all(|name| self.shelf.folder(name).exists())
        };
        Ok(self.shelf.read()?.agents.remove(&spec.name).filter(fits))
    }

    fn is_current(&self, record: &Record, spec: &AgentSpec) -> bool {
        Some(&record.package) == spec.npm.as_ref() && self.sources.load().takes(&record.node)
    }

    fn equip(&self, spec: &AgentSpec, record: &Record) -> AgentSpec {
        self.shelf.equip(spec, Some(&record.folder), record.node.folder.as_deref())
    }

    fn sandbox_of(&self, spec: &AgentSpec) -> String {
        match self.sandboxes.kind {
            BackendKind::Local => BackendKind::Local.to_string(),
            BackendKind::Docker | BackendKind::Kubernetes => spec.image.clone(),
        }
    }

    fn attempt_file(&self, agent: &str) -> std::path::PathBuf {
        self.shelf.path("attempts").join(agent)
    }
}

impl Sources {
    fn takes(&self, found: &Node) -> bool {
        match &found.folder {
            Some(folder) => folder.starts_with(&node::build_name(&self.node_version)),
            None => node::major(&found.version) >= node::major(&self.node_version),
        }
    }
}

fn failed(why: impl Into<String>) -> Error {
    Reason::AgentStartFailed.because(why)
}
