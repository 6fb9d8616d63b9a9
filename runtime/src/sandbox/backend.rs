//! What a way of isolating agents must offer. Every backend passes the suite in `contract`.

use std::path::Path;
use std::{fmt, io};

use async_trait::async_trait;
use serde::Deserialize;

use crate::id::SandboxId;
use crate::link::Listener;
use crate::settings::{Mount, Resources};
use crate::{Error, Reason, Result};

/// The image that holds nothing, for a static agent that is mounted in.
pub const EMPTY_IMAGE: &str = "scratch";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Docker,
    Local,
    Kubernetes,
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Docker => "docker",
            Self::Local => "local",
            Self::Kubernetes => "kubernetes",
        })
    }
}

#[async_trait]
pub(super) trait Backend: Send + Sync {
    async fn ping(&self) -> Result<()>;

    async fn version(&self) -> Result<String>;

    async fn has(&self, image: &str) -> Result<bool>;

    /// Makes sure that `image` is there, which can take minutes.
    async fn prepare(&self, image: &str) -> Result<()>;

    /// Runs the shim as PID 1: as `user`, with a read-only root, no capabilities and no network.
    async fn start(&self, plan: &Plan) -> Result<()>;

    /// Where its shim's streams arrive. On this machine that is a socket in its link's `folder`.
    fn listen(&self, _: SandboxId, folder: &Path, _epoch: u64) -> io::Result<Listener> {
        Listener::bind(folder)
    }

    /// Says that it serves a session from now on.
    async fn protect(&self, _: SandboxId) {}

    /// Brings what it has written to a mount back to this machine, if it is not there already.
    async fn collect(&self, _: SandboxId, _: &Mount) -> Result<()> {
        Ok(())
    }

    /// Waits until the shim has ended.
    async fn wait(&self, id: SandboxId) -> Ending;

    /// Ends every process of the sandbox and forgets it. One that is already gone is no error.
    async fn remove(&self, id: SandboxId) -> Result<()>;

    /// The sandboxes of this installation that no other living gateway has started.
    async fn list(&self) -> Result<Vec<SandboxId>>;
}

/// One sandbox to start.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) id: SandboxId,
    pub(super) agent: String,
    pub(super) image: String,
    pub(super) user: User,
    pub(super) mounts: Vec<Mount>,
    pub(super) resources: Resources,
    /// What its files may take.
    pub(super) disk: bytesize::ByteSize,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct User {
    pub(super) uid: u32,
    pub(super) gid: u32,
}

impl User {
    /// The gateway's own user, or a fixed unprivileged one if that is root.
    pub(super) fn for_sandboxes() -> Self {
        match rustix::process::geteuid().as_raw() {
            0 => Self { uid: 65532, gid: 65532 },
            uid => Self { uid, gid: rustix::process::getegid().as_raw() },
        }
    }
}

/// What a backend knows of a shim's end.
#[derive(Clone, Debug, Default)]
pub(crate) struct Ending {
    pub(crate) out_of_memory: bool,
    /// The backend starts another shim on the same files.
    pub(crate) comes_back: bool,
    /// What a client may be told of it.
    pub(crate) cause: Option<String>,
    /// The exit status, and what the shim or the backend printed.
    pub(crate) account: String,
}

impl Ending {
    pub(crate) fn into_error(self) -> Error {
        let cause = self.cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        Reason::AgentExited
            .because(format!("the agent's sandbox has stopped{cause}"))
            .with_detail(self.account.trim())
    }
}
