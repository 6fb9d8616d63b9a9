//! Sandboxes: starting one on a backend, linking to its shim, and being sure that it goes.

mod backend;
#[cfg(test)]
mod contract;
mod docker;
mod folder;
mod layout;
mod local;
mod occupancy;
mod upkeep;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tokio::net::UnixStream;
use tokio::sync::{OwnedMutexGuard, mpsc, oneshot};
use tokio::time::timeout;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

pub(crate) use backend::Ending;
use backend::{Backend, Plan};
pub use backend::{BackendKind, EMPTY_IMAGE};
pub(crate) use folder::Folder;
use layout::Layout;
pub(crate) use occupancy::{Claim, Signal};
pub use occupancy::{Egress, ModelCall, Occupancy};

use crate::budget::Budget;
use crate::id::{FolderId, SandboxId};
use crate::link::wire::{self, Down, Purpose, Start};
use crate::link::{Arrival, Link, Listener};
use crate::settings::{AgentSpec, Limits};
use crate::{Context, Reason, Result};

pub const WORKSPACE: &str = "/workspace";
pub const HOME: &str = "/home/agent";
/// The port on a sandbox's loopback address that leads to the gateway.
pub const EGRESS_PORT: u16 = wire::EGRESS_PORT;
const SHIM_PATH: &str = "/.acpgate/shim";

/// Heartbeats that a shim sends within one `heartbeat_timeout`.
const BEATS_PER_TIMEOUT: u32 = 5;

/// Which backend to use.
#[derive(Clone, Debug)]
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
        let occupancy = Arc::new(Occupancy::new(id, spec.name.clone(), self.limits.model_calls));
        let held = Some((folder.occupy().await, Box::new(held) as _));
        self.live.insert(id, (occupancy.clone(), folder.clone()));
        let mut sandbox = Sandbox { occupancy, folder, all: self.clone(), held, _accepting: None };

        let set_up = || {
            if is_new {
                sandbox.folder.disown()?;
            }
            sandbox.folder.create(self.layout.user)?;
            Listener::bind(&self.layout.link(id))
        };
        let listener =
            set_up().or_fail(Reason::AgentStartFailed, "the sandbox's folders cannot be made")?;
        let (control, linked) = oneshot::channel();
        let accepting = accept(listener, control, sandbox.occupancy.clone(), self.egress.clone());
        sandbox._accepting = Some(AbortOnDropHandle::new(tokio::spawn(accepting)));

        // If the caller gives up, the removal must still come after the start.
        let plan = self.plan(spec, id, &sandbox.folder);
        let sandbox = Arc::new(sandbox);
        let starting = sandbox.clone();
        let starting = self.tasks.spawn(async move { starting.all.backend.start(&plan).await });
        starting.await.or_fail(Reason::Internal, "the sandbox's start was cut short")??;

        let stream = tokio::select! {
            biased;
            linked = timeout(2 * spec.lifecycle.heartbeat_timeout, linked) => linked.ok().and_then(Result::ok),
            ending = self.backend.wait(id) => {
                return Err(Reason::AgentStartFailed.because("the sandbox ended as it started").with_detail(ending.account.trim()));
            }
        };
        let stream = stream.ok_or_else(|| {
            Reason::AgentStartFailed.because("the sandbox did not reach the gateway")
        })?;
        let mut link = Link::new(stream, self.limits.max_message(), self.budget.clone());
        link.send(&Down::Start(self.orders(spec)));
        Ok((sandbox, link))
    }

    fn plan(&self, spec: &AgentSpec, id: SandboxId, folder: &Folder) -> Plan {
        Plan {
            id,
            agent: spec.name.clone(),
            image: spec.image.clone(),
            user: self.layout.user,
            mounts: [self.layout.mounts(id, folder), spec.mounts.clone()].concat(),
            resources: spec.resources,
        }
    }

    fn orders<'a>(&self, spec: &'a AgentSpec) -> Start<'a> {
        const NO_PROXY: &str = "127.0.0.1,localhost";
        let base = [
            ("HOME", HOME),
            ("USER", "agent"),
            ("SHELL", "/bin/bash"),
            ("NO_PROXY", NO_PROXY),
            ("no_proxy", NO_PROXY),
        ];
        let borrowed = |(key, value): (&'a String, &'a String)| (key.as_str(), value.as_str());
        Start {
            heartbeat: spec.lifecycle.heartbeat_timeout / BEATS_PER_TIMEOUT,
            orphan_timeout: spec.lifecycle.orphan_timeout,
            max_line: self.limits.max_message(),
            command: spec.command.iter().map(String::as_str).collect(),
            env: base.into_iter().chain(spec.env.iter().map(borrowed)).collect(),
            files: spec.files.iter().map(borrowed).collect(),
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

/// Hands the first control stream to `control`, and each egress stream to the gateway.
async fn accept(
    listener: Listener,
    control: oneshot::Sender<UnixStream>,
    occupancy: Arc<Occupancy>,
    egress: mpsc::Sender<Egress>,
) {
    let mut control = Some(control);
    loop {
        let Arrival { stream, purpose, place } = listener.accept().await;
        match purpose {
            Purpose::Foreign => {}
            Purpose::Control { .. } => drop(control.take().map(|control| control.send(stream))),
            Purpose::Egress => {
                drop(egress.send(Egress { stream, occupancy: occupancy.clone(), place }).await)
            }
        }
    }
}

/// One sandbox. Dropping it removes it, and its folder too if no session has kept that.
pub(crate) struct Sandbox {
    pub(crate) occupancy: Arc<Occupancy>,
    pub(crate) folder: Folder,
    all: Arc<Sandboxes>,
    held: Option<(OwnedMutexGuard<()>, Box<dyn Send + Sync>)>,
    _accepting: Option<AbortOnDropHandle<()>>,
}

impl Sandbox {
    /// What the backend knows, once the link has closed.
    pub(crate) async fn ending(&self) -> Ending {
        timeout(Duration::from_secs(2), self.all.backend.wait(self.occupancy.sandbox))
            .await
            .unwrap_or_default()
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        let (all, id) = (self.all.clone(), self.occupancy.sandbox);
        let (folder, held) = (self.folder.clone(), self.held.take());
        self.all.tasks.spawn(async move {
            all.remove(id).await;
            all.live.remove(&id);
            drop(held);
            folder.erase_if_unowned().await;
        });
    }
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
