//! One sandbox that this gateway answers for.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Egress, Ending, Folder, Occupancy, Sandboxes};
use crate::id::SandboxId;
use crate::link::wire::Purpose;
use crate::link::{Arrival, Latest};
use crate::settings::AgentSpec;

/// Dropping it removes it, and its folder too if no session has kept that. In a cluster it stays for as
/// long as a session's lease names it.
pub(crate) struct Sandbox {
    pub(crate) occupancy: Arc<Occupancy>,
    pub(crate) folder: Folder,
    pub(super) control: Arc<Latest>,
    all: Arc<Sandboxes>,
    held: Option<(OwnedMutexGuard<()>, Box<dyn Send + Sync>)>,
    is_left: AtomicBool,
    _accepting: Option<AbortOnDropHandle<()>>,
}

impl Sandbox {
    /// Waits until no other sandbox has `folder`. `held` is dropped when this one is gone.
    pub(crate) async fn new(
        all: &Arc<Sandboxes>,
        id: SandboxId,
        spec: &AgentSpec,
        folder: Folder,
        held: impl Send + Sync + 'static,
    ) -> Self {
        let occupancy = Arc::new(Occupancy::new(id, spec.name.clone(), all));
        let held = Some((folder.occupy().await, Box::new(held) as _));
        all.live.insert(id, (occupancy.clone(), folder.clone()));
        Self {
            occupancy,
            folder,
            control: Arc::default(),
            all: all.clone(),
            held,
            is_left: false.into(),
            _accepting: None,
        }
    }

    /// Hands each egress stream to the gateway, and keeps the latest of the other kinds.
    pub(super) fn listen(&mut self, epoch: u64) -> io::Result<()> {
        let (id, all) = (self.occupancy.sandbox, &self.all);
        let listener = all.backend.listen(id, &all.layout.link(id), epoch)?;
        let (occupancy, egress, control) =
            (self.occupancy.clone(), all.egress.clone(), self.control.clone());
        self._accepting = Some(AbortOnDropHandle::new(tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Arrival { stream, purpose: Purpose::Egress, place } => {
                        egress
                            .send(Egress { stream, occupancy: occupancy.clone(), place })
                            .await
                            .ok();
                    }
                    arrival if arrival.purpose == Purpose::Standby => {
                        occupancy.standby.0.put(arrival)
                    }
                    arrival => control.put(arrival),
                }
            }
        })));
        Ok(())
    }

    /// Asks that it not be moved for the sake of saving machines.
    pub(crate) fn protect(&self) {
        let (all, id) = (self.all.clone(), self.occupancy.sandbox);
        tokio::spawn(async move { all.backend.protect(id).await });
    }

    /// What the backend knows, once the link has closed.
    pub(crate) async fn ending(&self) -> Ending {
        timeout(Duration::from_secs(2), self.all.backend.wait(self.occupancy.sandbox))
            .await
            .unwrap_or_default()
    }

    /// Lets it outlive this gateway, for the next to adopt.
    pub(crate) fn leave(&self) {
        self.is_left.store(true, Ordering::Relaxed);
    }
}

impl Drop for Sandbox {
    fn drop(&mut self) {
        if *self.is_left.get_mut() {
            return;
        }
        let (all, id) = (self.all.clone(), self.occupancy.sandbox);
        let (folder, held) = (self.folder.clone(), self.held.take());
        self.all.tasks.spawn(async move {
            let is_retired = all.retired(vec![id]).await.contains(&id);
            if is_retired {
                all.remove(id).await;
            }
            all.live.remove(&id);
            drop(held);
            if is_retired {
                folder.erase_if_unowned().await;
            }
        });
    }
}
