//! Keeping the host in order: the probe at start, leftovers, and disk use.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use futures_util::StreamExt;
use futures_util::stream;
use tokio::time::{sleep, timeout};

use super::job::Finished;
use super::{EMPTY_IMAGE, Folder, SHIM_PATH, Sandboxes, Signal, WORKSPACE};
use crate::id::{FolderId, SandboxId};
use crate::settings::{AgentSpec, Mount};
use crate::{Context, Error, Reason, Result};

const RECONCILE_EVERY: Duration = Duration::from_secs(60);
const REMOVALS_AT_ONCE: usize = 8;
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);

impl Sandboxes {
    /// Removes what an earlier gateway left, except what is to be `adopted`, and proves that a
    /// sandbox works.
    pub(crate) async fn recover(self: &Arc<Self>, adopted: &HashSet<SandboxId>) -> Result<()> {
        self.reconcile(adopted).await?;
        for id in ids_in(&self.layout.folders())
            .into_iter()
            .filter(|id: &FolderId| !adopted.contains(&SandboxId(id.0)))
        {
            self.folder(id).erase_if_unowned().await;
        }
        let probed =
            timeout(if self.are_remote() { Duration::MAX } else { PROBE_TIMEOUT }, self.probe())
                .await;
        let probed = probed.or_fail(Reason::AgentStartFailed, "it took too long").flatten();
        probed.or_fail(
            Reason::AgentStartFailed,
            &format!("the {} backend cannot run a sandbox", self.kind),
        )
    }

    /// Runs a program that ends at once, and looks for a file that the sandbox wrote.
    async fn probe(self: &Arc<Self>) -> Result<()> {
        let mut spec = AgentSpec::new("probe", EMPTY_IMAGE, [SHIM_PATH, "--exit"]);
        spec.files.insert(format!("{WORKSPACE}/probe"), String::new());
        let Finished { sandbox, is_success, .. } = self.run(&spec, |_| {}).await?;
        if !is_success {
            return Err(Reason::AgentStartFailed.because("a program failed in it"));
        }
        let workspace =
            Mount { source: sandbox.folder.workspace(), target: WORKSPACE.into(), writable: true };
        self.backend.collect(sandbox.occupancy.sandbox, &workspace).await?;
        let written = fs::symlink_metadata(sandbox.folder.workspace().join("probe"));
        written
            .map(drop)
            .or_fail(Reason::AgentStartFailed, "it does not see the gateway's data folder")
    }

    /// Removes the sandboxes of this installation that this gateway does not know.
    pub(super) async fn reconcile(&self, except: &HashSet<SandboxId>) -> Result<()> {
        let mut strays = self.backend.list().await?;
        strays.extend(ids_in::<SandboxId>(&self.layout.links()));
        strays.sort_unstable();
        strays.dedup();
        strays.retain(|id| !self.live.contains_key(id) && !except.contains(id));
        stream::iter(self.retired(strays).await)
            .for_each_concurrent(REMOVALS_AT_ONCE, |id| self.remove(id))
            .await;
        Ok(())
    }

    pub(crate) async fn reconcile_forever(&self) {
        loop {
            sleep(RECONCILE_EVERY).await;
            if let Err(error) = self.reconcile(&HashSet::new()).await {
                tracing::warn!(%error, "leftover sandboxes could not be looked for");
            }
        }
    }

    /// Refuses if the free space that is kept for the store is all that is left.
    pub(crate) fn check_reserve(&self) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.layout.root)
            .or_fail(Reason::Internal, "the disk cannot be measured")?;
        if disk.f_bavail.saturating_mul(disk.f_frsize) < self.limits.disk_reserve.as_u64() {
            return Err(Error::at_capacity("the gateway's disk is nearly full"));
        }
        Ok(())
    }

    /// A session past its limit may wake to clear up. One past twice the limit would only grow.
    pub(crate) async fn check_wake(&self, folder: &Folder) -> Result<()> {
        let limit = self.limits.disk;
        match folder.size().await {
            Ok(size) if size / 2 > limit.as_u64() => Err(Reason::QuotaExceeded
                .because(format!("the session's files passed twice the limit of {limit}"))),
            Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => Err(too_deep(&error)),
            _ => Ok(()),
        }
    }

    /// Stops each sandbox that is past its limit, or that grows while the disk is nearly full.
    pub(crate) async fn watch_disk_forever(&self) {
        // The files of a pod are measured as they are saved.
        if self.are_remote() {
            return;
        }
        let mut sizes = HashMap::new();
        loop {
            sleep(self.limits.disk_check).await;
            let before = std::mem::take(&mut sizes);
            let live: Vec<_> = self.live.iter().map(|entry| entry.value().clone()).collect();
            for (occupancy, folder) in
                live.iter().filter(|(occupancy, _)| occupancy.account().is_ok())
            {
                let fault = match folder.size().await {
                    Ok(size) => self.limits.check_disk(size).err().or_else(|| {
                        sizes.insert(occupancy.sandbox, size);
                        occupancy.signal(Signal::Measured(size));
                        self.check_reserve()
                            .err()
                            .filter(|_| size > before.get(&occupancy.sandbox).copied().unwrap_or(0))
                    }),
                    Err(error) if error.kind() == io::ErrorKind::QuotaExceeded => {
                        Some(too_deep(&error))
                    }
                    Err(_) => None,
                };
                if let Some(fault) = fault {
                    occupancy.signal(Signal::Fault(fault.into()));
                }
            }
        }
    }
}

fn too_deep(error: &io::Error) -> Error {
    Reason::QuotaExceeded.because(format!("the session's {error}"))
}

fn ids_in<Id: FromStr>(folder: &Path) -> Vec<Id> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
}
