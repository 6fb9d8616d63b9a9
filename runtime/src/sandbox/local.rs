//! Sandboxes as bubblewrap namespaces over the host's `/usr`, with no limits on resources.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use dashmap::DashMap;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use tokio::process::Command;

use super::backend::{Backend, Ending, Plan};
use super::{SHIM_PATH, WORKSPACE};
use crate::id::SandboxId;
use crate::{Context, Reason, Result};

/// What a sandbox sees of the host. The rest of `/etc` may hold secrets.
const HOST_PATHS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/localtime",
    "/etc/ssl/certs",
];

pub(super) struct Local {
    /// The folder of all links. A command line that names one is that sandbox's.
    links: PathBuf,
    endings: DashMap<SandboxId, Shared<BoxFuture<'static, Ending>>>,
}

impl Local {
    pub(super) fn new(links: PathBuf) -> Self {
        Self { links, endings: DashMap::new() }
    }

    /// The bubblewrap processes of this installation. Each leads the process group of its shim.
    async fn processes(&self) -> Result<Vec<(SandboxId, Pid)>> {
        let links = self.links.clone();
        let scan = move || {
            let found = fs::read_dir("/proc")?.flatten().filter_map(|entry| {
                let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
                let command = fs::read(entry.path().join("cmdline")).ok()?;
                let mut words =
                    command.split(|&byte| byte == 0).map(|word| Path::new(OsStr::from_bytes(word)));
                words.next().filter(|program| *program == "bwrap")?;
                let id = words.find_map(|word| word.strip_prefix(&links).ok())?;
                Some((id.to_str()?.parse().ok()?, pid))
            });
            std::io::Result::Ok(found.collect())
        };
        super::blocking(scan)
            .await
            .or_fail(Reason::Internal, "the host's processes cannot be listed")
    }
}

fn command(plan: &Plan) -> Command {
    // A session of its own keeps the sandbox from the gateway's terminal and signals.
    let mut bwrap = Command::new("setsid");
    bwrap.arg("bwrap").args([
        "--unshare-pid",
        "--unshare-net",
        "--unshare-ipc",
        "--unshare-uts",
        "--unshare-cgroup-try",
    ]);
    bwrap.args(["--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL"]);
    bwrap.args(["--clearenv", "--setenv", "PATH", "/usr/local/bin:/usr/bin:/bin"]);
    bwrap.args(["--proc", "/proc", "--dev", "/dev", "--perms", "1777", "--tmpfs", "/tmp"]);

    let host = HOST_PATHS.iter().map(|path| ("--ro-bind-try", Path::new(path), Path::new(path)));
    let own = plan.mounts.iter().map(|mount| {
        (if mount.writable { "--bind" } else { "--ro-bind" }, &*mount.source, &*mount.target)
    });
    for (kind, source, target) in host.chain(own) {
        // The folders that a bind makes by itself would be closed to the sandbox's user.
        bwrap.args(target.parent().into_iter().flat_map(|parent| [Path::new("--dir"), parent]));
        bwrap.arg(kind).args([source, target]);
    }
    bwrap.args(["--remount-ro", "/"]);

    if geteuid().is_root() {
        // In a user namespace of root's, the agent would be root to the host's files.
        bwrap.args(
            ["CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP"].iter().flat_map(|cap| ["--cap-add", cap]),
        );
        bwrap.args([
            "--chdir",
            "/",
            "setpriv",
            "--clear-groups",
            "--inh-caps=-all",
            "--bounding-set=-all",
        ]);
        bwrap.args([format!("--reuid={}", plan.user.uid), format!("--regid={}", plan.user.gid)]);
    } else {
        bwrap.args(["--unshare-user", "--chdir", "/"]);
    }
    bwrap.args(["env", "--chdir", WORKSPACE, SHIM_PATH]);
    // An agent can read the environment of no process outside, but a mistake here would cost keys.
    bwrap.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path)));
    bwrap.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    bwrap
}

#[async_trait]
impl Backend for Local {
    async fn ping(&self) -> Result<()> {
        self.version().await.map(drop)
    }

    async fn version(&self) -> Result<String> {
        let output = Command::new("bwrap").arg("--version").output().await;
        let output = output
            .or_fail(Reason::AgentStartFailed, "the local backend needs bubblewrap (bwrap)")?;
        Ok(String::from_utf8_lossy(&output.stdout).trim().into())
    }

    async fn has(&self, _image: &str) -> Result<bool> {
        Ok(true)
    }

    async fn prepare(&self, _image: &str) -> Result<()> {
        Ok(())
    }

    async fn start(&self, plan: &Plan) -> Result<()> {
        let child =
            command(plan).spawn().or_fail(Reason::AgentStartFailed, "bubblewrap did not start")?;
        let ending = tokio::spawn(child.wait_with_output()).map(|output| {
            let account = match output {
                Ok(Ok(output)) => {
                    format!("{} {}", output.status, String::from_utf8_lossy(&output.stderr))
                }
                _ => "its status is unknown".into(),
            };
            Ending { account, ..Ending::default() }
        });
        self.endings.insert(plan.id, ending.boxed().shared());
        Ok(())
    }

    async fn wait(&self, id: SandboxId) -> Ending {
        let ending = self.endings.get(&id).map(|ending| ending.clone());
        if let Some(ending) = ending {
            return ending.await;
        }
        // It is an earlier gateway's child, so it can only be watched.
        loop {
            tokio::time::sleep(Duration::from_millis(500)).await;
            if self.list().await.is_ok_and(|running| !running.contains(&id)) {
                return Ending::default();
            }
        }
    }

    async fn remove(&self, id: SandboxId) -> Result<()> {
        let ending = self.endings.remove(&id).map(|(_, ending)| ending);
        loop {
            if ending.clone().is_some_and(|ending| ending.now_or_never().is_some()) {
                return Ok(());
            }
            let mut leaders = self.processes().await?;
            leaders.retain(|(sandbox, _)| *sandbox == id);
            if leaders.is_empty() && ending.is_none() {
                return Ok(());
            }
            for (_, leader) in leaders {
                // When the shim dies, the kernel ends the rest of its namespace.
                kill_process_group(leader, Signal::KILL).ok();
            }
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }

    async fn list(&self) -> Result<Vec<SandboxId>> {
        Ok(self.processes().await?.into_iter().map(|(id, _)| id).collect())
    }
}
