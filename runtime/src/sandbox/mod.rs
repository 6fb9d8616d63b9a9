//! Sandboxes: starting one on a backend, linking to its shim, and being sure that it goes.

mod backend;
#[cfg(test)]
mod contract;
mod docker;
mod folder;
mod job;
mod layout;
mod live;
mod local;
mod occupancy;
mod upkeep;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

pub(crate) use backend::Ending;
use backend::{Backend, Plan};
pub use backend::{BackendKind, EMPTY_IMAGE};
pub(crate) use folder::Folder;
use layout::Layout;
pub(crate) use layout::editions_in_use;
pub(crate) use live::Sandbox;
pub(crate) use occupancy::{Claim, Signal};
pub use occupancy::{Egress, ModelCall, Occupancy};

use crate::agent::failed_to_start;
use crate::budget::Budget;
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
#[derive(Clone, Debug, PartialEq)]
pub struct BackendChoice {
    /// Unset: Docker if it answers, and else the local backend.
    pub kind: Option<BackendKind>,
    /// Docker's runtime, such as `runsc`.
    pub runtime: Option<String>,
}

/// All sandboxes of this gateway.
pub(crate) struct Sandboxes {
    pub(crate) kind: BackendKind,
    backend: Box<dyn Backend>,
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
        choice: BackendChoice,
        limits: Arc<Limits>,
        budget: Budget,
        egress: mpsc::Sender<Egress>,
    ) -> Result<Arc<Self>> {
        let layout = Layout::create(data_dir)
            .or_fail(Reason::Internal, "the data folder cannot be set up")?;
        let local = || -> (_, Box<dyn Backend>) {
            (BackendKind::Local, Box::new(local::Local::new(layout.links())))
        };
        let (kind, backend) = match choice.kind {
            Some(BackendKind::Local) => local(),
            kind => match docker::Docker::connect(layout.installation(), choice.runtime).await {
                Ok(docker) => (BackendKind::Docker, Box::new(docker) as _),
                Err(error) if kind.is_some() => return Err(error),
                Err(_) => local(),
            },
        };
        backend.ping().await?;
        let (live, tasks) = (DashMap::new(), TaskTracker::new());
        Ok(Arc::new(Self { kind, backend, layout, limits, budget, egress, live, tasks }))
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

    /// Starts `spec` in a new sandbox, on `folder` or else on a new one. `held` is dropped when the
    /// sandbox is gone.
    pub(crate) async fn start(
        self: &Arc<Self>,
        spec: &AgentSpec,
        folder: Option<Folder>,
        held: impl Send + Sync + 'static,
        id: SandboxId,
    ) -> Result<(Arc<Sandbox>, Link)> {
        let is_new = folder.is_none();
        let folder = folder.unwrap_or_else(|| self.folder(FolderId::random()));
        let mut sandbox = Sandbox::new(self, id, spec, folder, held).await;
        let mut set_up = || {
            if is_new {
                sandbox.folder.disown()?;
            }
            sandbox.folder.create(self.layout.user)?;
            let hello = sandbox.listen()?;
            self.layout.note_edition(id, &spec.edition).map(|()| hello)
        };
        let hello =
            set_up().or_fail(Reason::AgentStartFailed, "the sandbox's folders cannot be made")?;

        // If the caller gives up, the removal must still come after the start.
        let plan = self.plan(spec, id, &sandbox.folder);
        let sandbox = Arc::new(sandbox);
        let (all, kept) = (self.clone(), sandbox.clone());
        let starting =
            self.tasks.spawn(async move { (all.backend.start(&plan).await, drop(kept)).0 });
        starting.await.or_fail(Reason::Internal, "the sandbox's start was cut short")??;

        let (mut link, _) = self.link(id, spec, hello).await.map_err(failed_to_start)?;
        link.send(&Down::Start(self.orders(spec)));
        Ok((sandbox, link))
    }

    /// Takes over a sandbox that an earlier gateway left running for the session of `claim`.
    pub(crate) async fn adopt(
        self: &Arc<Self>,
        spec: &AgentSpec,
        folder: Folder,
        held: impl Send + Sync + 'static,
        id: SandboxId,
        (claim, stored): (Option<Claim>, &Recovery),
    ) -> Result<(Arc<Sandbox>, Link)> {
        let mut sandbox = Sandbox::new(self, id, spec, folder, held).await;
        // A model call may be waiting at the socket already.
        claim.into_iter().for_each(|claim| sandbox.occupancy.claim(claim));
        let hello = sandbox
            .listen()
            .or_fail(Reason::AgentExited, "the agent's sandbox cannot be reached")?;
        let (mut link, shim) = self.link(id, spec, hello).await?;
        link.resume(stored, shim, timing(spec));
        Ok((sandbox.into(), link))
    }

    /// Waits for the shim to dial. Also returns where it stands; see [`Link::resume`].
    async fn link(
        &self,
        id: SandboxId,
        spec: &AgentSpec,
        hello: oneshot::Receiver<Arrival>,
    ) -> Result<(Link, (u64, u64))> {
        let failed = |why: &str| Reason::AgentExited.because(format!("the agent's sandbox {why}"));
        let arrival = tokio::select! {
            biased;
            arrival = timeout(2 * spec.lifecycle.heartbeat_timeout, hello) => arrival.ok().and_then(Result::ok),
            ending = self.backend.wait(id) => return Err(failed("has stopped").with_detail(ending.account.trim())),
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
