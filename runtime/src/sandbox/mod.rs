//! Sandboxes: starting one on a backend, linking to its shim, and being sure that it goes.

mod backend;
#[cfg(test)]
mod contract;
mod docker;
mod folder;
mod job;
mod kubernetes;
mod layout;
mod live;
mod local;
mod occupancy;
mod upkeep;

use std::collections::HashSet;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

pub(crate) use backend::Ending;
use backend::{Backend, Plan};
pub use backend::{BackendKind, EMPTY_IMAGE};
pub(crate) use folder::{Files, Folder};
pub use kubernetes::{PodSettings, porter};
use layout::Layout;
pub(crate) use layout::editions_in_use;
pub(crate) use live::Sandbox;
pub(crate) use occupancy::{Claim, Signal};
pub use occupancy::{Egress, ModelCall, Occupancy};

use crate::agent::failed_to_start;
use crate::budget::Budget;
use crate::cluster::{Cluster, Lease};
use crate::id::{FolderId, SandboxId};
use crate::link::wire::{self, Down, Purpose, SHIM_PATH, Start, Timing};
use crate::link::{Arrival, Link};
use crate::settings::{AgentSpec, Limits};
use crate::store::Recovery;
use crate::{Context, Reason, Result};

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/agent";

/// Heartbeats that a shim sends within one `heartbeat_timeout`.
const BEATS_PER_TIMEOUT: u32 = 5;

/// Which backend to use.
#[derive(Clone, PartialEq)]
pub struct BackendChoice {
    /// Unset: Docker if it answers, and else the local backend.
    pub kind: Option<BackendKind>,
    /// Docker's runtime, such as `runsc`.
    pub runtime: Option<String>,
    /// Set for Kubernetes.
    pub pods: Option<PodSettings>,
}

/// All sandboxes of this gateway.
pub(crate) struct Sandboxes {
    pub(crate) kind: BackendKind,
    backend: Box<dyn Backend>,
    cluster: Option<Arc<Cluster>>,
    layout: Layout,
    limits: Arc<Limits>,
    budget: Budget,
    egress: mpsc::Sender<Egress>,
    /// From before a sandbox is made until it has been removed.
    live: DashMap<SandboxId, (Arc<Occupancy>, Folder)>,
    /// Starts and removals, which outlive whoever asked for them.
    tasks: TaskTracker,
}

impl Sandboxes {
    pub(crate) async fn open(
        data_dir: &Path,
        (choice, cluster): (BackendChoice, Option<Arc<Cluster>>),
        limits: Arc<Limits>,
        budget: Budget,
        egress: mpsc::Sender<Egress>,
    ) -> Result<Arc<Self>> {
        let layout = Layout::create(data_dir)
            .or_fail(Reason::Internal, "the data folder cannot be set up")?;
        let local = || -> (_, Box<dyn Backend>) {
            (BackendKind::Local, Box::new(local::Local::new(layout.links())))
        };
        let (kind, backend) = match (choice.kind, choice.pods) {
            (Some(BackendKind::Local), _) => local(),
            (_, Some(pods)) => (
                BackendKind::Kubernetes,
                Box::new(
                    kubernetes::Kubernetes::connect(
                        Layout::installation(&layout.root),
                        pods,
                        cluster.clone(),
                    )
                    .await?,
                ) as _,
            ),
            (kind, None) => match docker::Docker::connect(&layout.root, choice.runtime).await {
                Ok(docker) => (BackendKind::Docker, Box::new(docker) as _),
                Err(error) if kind.is_some() => return Err(error),
                Err(_) => local(),
            },
        };
        backend.ping().await?;
        let (live, tasks) = (DashMap::new(), TaskTracker::new());
        Ok(Arc::new(Self { kind, backend, cluster, layout, limits, budget, egress, live, tasks }))
    }

    pub(crate) async fn ping(&self) -> Result<()> {
        self.backend.ping().await
    }

    pub(crate) async fn backend_version(&self) -> Result<String> {
        self.backend.version().await
    }

    pub(crate) async fn has_image(&self, spec: &AgentSpec) -> Result<bool> {
        self.backend.has(&spec.image).await
    }

    /// Makes a folder that sandboxes can write to.
    pub(crate) fn make_folder(&self, path: &Path) -> io::Result<()> {
        std::fs::create_dir_all(path)?;
        std::os::unix::fs::chown(path, Some(self.layout.user.uid), Some(self.layout.user.gid))
    }

    /// A sandbox that still has the folder also has its lock.
    pub(crate) fn folder(&self, id: FolderId) -> Folder {
        let held = self.live.iter().find(|live| live.1.id == id).map(|live| live.1.clone());
        held.unwrap_or_else(|| Folder::new(&self.layout.folders(), id))
    }

    /// A folder for what the gateway can make anew.
    pub(crate) fn system(&self) -> PathBuf {
        self.layout.system()
    }

    pub(crate) async fn prepare(&self, spec: &AgentSpec) -> Result<()> {
        self.backend.prepare(&spec.image).await
    }

    /// Whether another node can reach this one's sandboxes.
    pub(crate) fn are_remote(&self) -> bool {
        self.kind == BackendKind::Kubernetes
    }

    /// The one that a sandbox has been given, unless it was woken on this machine's files.
    pub(crate) fn own_folder(&self, id: SandboxId) -> Folder {
        self.folder(FolderId(id.0))
    }

    /// Starts `spec` in a new sandbox, on `files` or else on none. `held` is dropped when the sandbox
    /// is gone.
    pub(crate) async fn start(
        self: &Arc<Self>,
        spec: &AgentSpec,
        files: Option<Files>,
        held: impl Send + Sync + 'static,
        id: SandboxId,
    ) -> Result<(Arc<Sandbox>, Link)> {
        let (folder, is_new) = match &files {
            Some(Files::Here(folder)) => (folder.clone(), false),
            _ => (self.own_folder(id), true),
        };
        let mut sandbox = Sandbox::new(self, id, spec, folder, held).await;
        let mut set_up = || {
            if is_new {
                sandbox.folder.disown()?;
            }
            sandbox.folder.create(self.layout.user)?;
            std::fs::create_dir_all(self.layout.link(id))?;
            sandbox.listen(0)?;
            self.layout.note_edition(id, &spec.edition)
        };
        set_up().or_fail(Reason::AgentStartFailed, "the sandbox's folders cannot be made")?;

        // If the caller gives up, the removal must still come after the start.
        let plan = self.plan(spec, id, &sandbox.folder);
        let sandbox = Arc::new(sandbox);
        let (all, kept) = (self.clone(), sandbox.clone());
        let starting =
            self.tasks.spawn(async move { (all.backend.start(&plan).await, drop(kept)).0 });
        starting.await.or_fail(Reason::Internal, "the sandbox's start was cut short")??;

        let (mut link, _) = self.link(&sandbox, spec).await.map_err(failed_to_start)?;
        if let Some(Files::Saved(lease)) = files {
            link.hold(0, timing(spec))
                .await
                .or_fail(Reason::AgentStartFailed, "the agent's sandbox has stopped")?;
            lease.restore(&sandbox.occupancy, spec).await?;
        }
        link.send(&Down::Start(self.orders(spec)));
        Ok((sandbox, link))
    }

    /// Takes over a sandbox that an earlier gateway left running for the session of `claim`.
    pub(crate) async fn take_over(
        self: &Arc<Self>,
        spec: &AgentSpec,
        folder: Folder,
        held: impl Send + Sync + 'static,
        id: SandboxId,
        (claim, lease): (Option<Claim>, Option<&Lease>),
    ) -> Result<Arc<Sandbox>> {
        let mut sandbox = Sandbox::new(self, id, spec, folder, held).await;
        // A model call may be waiting at the socket already.
        claim.into_iter().for_each(|claim| sandbox.occupancy.claim(claim));
        let listening = sandbox.listen(lease.map_or(0, |lease| lease.epoch));
        listening.or_fail(Reason::AgentExited, "the agent's sandbox cannot be reached")?;
        Ok(sandbox.into())
    }

    /// Goes on with its agent, from where the store says.
    pub(crate) async fn resume(
        &self,
        sandbox: &Sandbox,
        spec: &AgentSpec,
        stored: &Recovery,
    ) -> Result<Link> {
        let (mut link, shim) = self.link(sandbox, spec).await?;
        // An agent that is ready has had input, so this shim has taken the place of one that died.
        if shim.0 == 0 {
            return Err(sandbox.ending().await.into_error());
        }
        link.resume(stored, shim, timing(spec));
        Ok(link)
    }

    /// Ends the processes of one that has no link. It waits for errands while the new link is kept.
    pub(crate) async fn halt(&self, sandbox: &Sandbox, spec: &AgentSpec) -> Result<Link> {
        match self.link(sandbox, spec).await {
            Ok((link, _)) => link.end(Down::Halt).await,
            // Its files are still here, for another shim to save.
            Err(_) if !self.are_remote() && sandbox.folder.workspace().exists() => {
                while self.backend.ping().await.is_err() {
                    tokio::time::sleep(timing(spec).heartbeat).await;
                }
                let plan = self.plan(spec, sandbox.occupancy.sandbox, &sandbox.folder);
                self.backend.remove(plan.id).await?;
                self.backend.start(&plan).await?;
            }
            Err(error) => return Err(error),
        }
        let (mut link, (_, offset)) = self.link(sandbox, spec).await?;
        link.hold(offset, timing(spec))
            .await
            .or_fail(Reason::AgentExited, "the agent's sandbox has stopped")?;
        Ok(link)
    }

    /// Waits for the shim to dial. Also returns where it stands; see [`Link::resume`].
    async fn link(&self, sandbox: &Sandbox, spec: &AgentSpec) -> Result<(Link, (u64, u64))> {
        let failed = |why: &str| Reason::AgentExited.because(format!("the agent's sandbox {why}"));
        let arrival = tokio::select! {
            biased;
            arrival = timeout(2 * spec.lifecycle.heartbeat_timeout, sandbox.control.take()) => arrival.ok(),
            ending @ Ending { comes_back: false, .. } = self.backend.wait(sandbox.occupancy.sandbox) => return Err(ending.into_error()),
        };
        match arrival.ok_or_else(|| failed("did not reach the gateway"))? {
            Arrival { stream, purpose: Purpose::Control { inputs, offset }, .. } => Ok((
                Link::new(stream, self.limits.max_message(), self.budget.clone()),
                (inputs, offset),
            )),
            _ => Err(Reason::AgentIncompatible
                .because("this version of acpgate cannot speak to the agent's sandbox")),
        }
    }

    fn plan(&self, spec: &AgentSpec, id: SandboxId, folder: &Folder) -> Plan {
        Plan {
            id,
            agent: spec.name.clone(),
            image: spec.image.clone(),
            user: self.layout.user,
            mounts: [self.layout.mounts(id, folder, spec.workspace.as_ref()), spec.mounts.clone()]
                .concat(),
            resources: spec.resources,
            disk: self.limits.disk,
        }
    }

    fn orders<'a>(&self, spec: &'a AgentSpec) -> Start<'a> {
        let base = [("HOME", HOME), ("USER", "agent"), ("SHELL", "/bin/bash")];
        let borrowed = |(key, value): (&'a String, &'a String)| (key.as_str(), value.as_str());
        Start {
            timing: timing(spec),
            max_line: self.limits.max_message(),
            command: spec.command.iter().map(String::as_str).collect(),
            env: base.into_iter().chain(spec.env.iter().map(borrowed)).collect(),
            files: spec.files.iter().map(borrowed).collect(),
            links: spec.links.iter().map(borrowed).collect(),
        }
    }

    /// Those of them that may be removed. While a cluster's database is away, this waits.
    async fn retired(&self, ids: Vec<SandboxId>) -> HashSet<SandboxId> {
        match &self.cluster {
            Some(cluster) => cluster.retired(ids).await.unwrap_or_default(),
            None => ids.into_iter().collect(),
        }
    }

    async fn remove(&self, id: SandboxId) {
        match self.backend.remove(id).await {
            Ok(()) => tracing::debug!(sandbox = %id, "removed a sandbox"),
            Err(error) => {
                tracing::warn!(sandbox = %id, %error, "a sandbox is left for the reconciler")
            }
        }
        std::fs::remove_dir_all(self.layout.link(id)).ok();
    }

    /// Waits until every sandbox that was dropped is gone.
    pub(crate) async fn settle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}

/// The address, inside a sandbox, that leads to the gateway.
pub fn egress_url(path: &str) -> String {
    format!("http://127.0.0.1:{}{path}", wire::EGRESS_PORT)
}

fn timing(spec: &AgentSpec) -> Timing {
    Timing {
        heartbeat: spec.lifecycle.heartbeat_timeout / BEATS_PER_TIMEOUT,
        orphan_timeout: spec.lifecycle.orphan_timeout,
    }
}

pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
