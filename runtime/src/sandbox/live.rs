//! One sandbox that this gateway answers for.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedMutexGuard, oneshot};
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;

use super::{Egress, Ending, Folder, Occupancy, Sandboxes};
use crate::id::SandboxId;
use crate::link::wire::Purpose;
use crate::link::{Arrival, Listener};
use crate::settings::AgentSpec;

/// Dropping it removes it, and its folder too if no session has kept that.
pub(crate) struct Sandbox {
    pub(crate) occupancy: Arc<Occupancy>,
    pub(crate) folder: Folder,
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
        let occupancy = Arc::new(Occupancy::new(id, spec.name.clone(), all.limits.model_calls));
        let held = Some((folder.occupy().await, Box::new(held) as _));
        all.live.insert(id, (occupancy.clone(), folder.clone()));
        Self { occupancy, folder, all: all.clone(), held, is_left: false.into(), _accepting: None }
    }

    /// Hands each egress stream to the gateway, and the first other stream to the receiver.
    pub(super) fn listen(&mut self) -> io::Result<oneshot::Receiver<Arrival>> {
        let listener = Listener::bind(&self.all.layout.link(self.occupancy.sandbox))?;
        let (occupancy, egress) = (self.occupancy.clone(), self.all.egress.clone());
        let (control, hello) = oneshot::channel();
        let mut control = Some(control);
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
                        occupancy.standby.put(arrival)
                    }
                    arrival => drop(control.take().map(|control| control.send(arrival))),
                }
            }
        })));
        Ok(hello)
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
            all.remove(id).await;
            all.live.remove(&id);
            drop(held);
            folder.erase_if_unowned().await;
        });
    }
}
