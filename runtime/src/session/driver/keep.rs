//! Keeping a session's files safe in a cluster, where a sandbox has the only copy of its latest work.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Driver;
use crate::agent::Agent;
use crate::cluster::Lease;
use crate::sandbox::Sandbox;
use crate::session::Event;
use crate::tenant::Place;
use crate::{Reason, Result};

/// A prompt that follows a turn at once is not worth a snapshot in between.
const AFTER_TURN: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(2);
/// While an idle sandbox keeps changing, snapshots take one part in this many of its time.
const SPACING: u32 = 10;
/// How often a sandbox may fail at its last snapshot. The object store may fail for ever.
const TRIES: usize = 3;
/// How long whoever has stopped a sandbox waits for it to be gone.
const STOP_WAIT: Duration = Duration::from_secs(1);

type Parted = (Result<u64>, Option<Arc<Sandbox>>);

pub(super) struct Keeper {
    pub(super) lease: Arc<Lease>,
    /// A snapshot of an idle sandbox. It gives the files' size, and how long it took.
    saving: Option<BoxFuture<'static, (Result<u64>, Duration)>>,
    /// There has been activity since that one was begun.
    is_due_again: bool,
    /// The time before the next.
    pause: Duration,
    /// The spell of an eviction that waits for it.
    evicts: Option<u64>,
    /// A snapshot has used the CPU since the last heartbeat, which must not keep the agent awake.
    has_worked: Arc<AtomicBool>,
    /// The last snapshot of a sandbox that has been stopped. It gives the sandbox back.
    parting: Option<Shared<BoxFuture<'static, Parted>>>,
    /// Cancelled once the lease names no sandbox but the running one.
    pub(super) parted: CancellationToken,
    /// The loss of a sandbox is told with the next step, and only then is that one let go.
    lost: Option<Option<Arc<Sandbox>>>,
}

pub(super) enum Kept {
    Saved(Result<u64>, Duration),
    Parted(Result<u64>, Option<Arc<Sandbox>>),
}

impl Keeper {
    pub(super) fn new(lease: Arc<Lease>) -> Box<Self> {
        let parted = CancellationToken::new();
        parted.cancel();
        Box::new(Self {
            lease,
            saving: None,
            is_due_again: false,
            pause: AFTER_TURN,
            evicts: None,
            has_worked: Arc::default(),
            parting: None,
            parted,
            lost: None,
        })
    }

    /// Cancel-safe.
    pub(super) async fn next(&mut self) -> Kept {
        match (&self.parting, &mut self.saving) {
            (Some(parting), _) => {
                parting.clone().map(|(outcome, sandbox)| Kept::Parted(outcome, sandbox)).await
            }
            (_, Some(saving)) => saving.map(|(outcome, took)| Kept::Saved(outcome, took)).await,
            _ => pending().await,
        }
    }

    /// A snapshot that a prompt overlaps is dropped.
    pub(super) fn on_busy(&mut self) {
        (self.saving, self.is_due_again, self.evicts, self.pause) = (None, false, None, AFTER_TURN);
    }

    pub(super) fn is_parting(&self) -> bool {
        !self.parted.is_cancelled()
    }

    pub(super) fn has_worked(&self) -> bool {
        self.has_worked.fetch_and(self.saving.is_some(), Ordering::Relaxed)
    }
}

impl Driver {
    /// Makes a snapshot after a pause. With `evicts`, it does so now, and the eviction follows.
    pub(super) fn save_soon(&mut self, evicts: Option<u64>) {
        let limit = self.max_snapshot();
        let (Some(keeper), Some(running)) = (&mut self.keeper, &self.agent) else { return };
        keeper.is_due_again = keeper.saving.is_some() && evicts.is_none();
        if keeper.is_due_again {
            return;
        }
        keeper.evicts = evicts.or(keeper.evicts);
        let (lease, has_worked, pause) = (
            keeper.lease.clone(),
            keeper.has_worked.clone(),
            if evicts.is_some() { Duration::ZERO } else { keeper.pause },
        );
        let (sandbox, spec) = (running.agent.sandbox.occupancy.clone(), self.spec.clone());
        let saving = async move {
            sleep(pause).await;
            has_worked.store(true, Ordering::Relaxed);
            let began = Instant::now();
            (lease.save(&sandbox, &spec, limit).await, began.elapsed())
        };
        keeper.saving = Some(saving.boxed());
    }

    fn max_snapshot(&self) -> u64 {
        2 * self.all.limits.disk.as_u64()
    }

    /// Ends the processes of a sandbox that has no link, and makes its last snapshot. Until then
    /// it keeps its `place` among the tenant's.
    pub(super) async fn part_with(&mut self, sandbox: Result<Arc<Sandbox>>, place: Option<Place>) {
        let (all, spec, limit, session) =
            (self.all.clone(), self.spec.clone(), self.max_snapshot(), self.summary.id);
        let Some(keeper) = &mut self.keeper else { return };
        let (lease, kept) = (keeper.lease.clone(), sandbox.clone().ok());
        let parting = async move {
            let (sandbox, mut failures) = (sandbox?, 0);
            let link = all.sandboxes.halt(&sandbox, &spec).await?;
            let size = loop {
                match lease.save(&sandbox.occupancy, &spec, limit).await {
                    Ok(size) => break size,
                    Err(error) if error.reason == Reason::StoreFailed => {
                        tracing::warn!(%session, %error, "a sandbox is kept until its files are saved")
                    }
                    Err(error) if failures + 1 == TRIES => return Err(error),
                    Err(_) => failures += 1,
                }
                sleep(RETRY).await;
            };
            lease.hold(None).await?;
            drop(place);
            link.kill().await;
            Ok(size)
        };
        keeper.on_busy();
        keeper.parted = CancellationToken::new();
        let parting =
            keeper.parting.insert(parting.map(|outcome| (outcome, kept)).boxed().shared());
        timeout(STOP_WAIT, parting.clone()).await.ok();
    }

    pub(super) fn on_kept(&mut self, kept: Kept) {
        let Some(keeper) = &mut self.keeper else { return };
        match kept {
            Kept::Saved(Err(error), _) if error.reason == Reason::StoreFailed => {
                tracing::warn!(session = %self.summary.id, %error, "a session's files could not be saved");
                if std::mem::replace(&mut keeper.pause, RETRY) != RETRY {
                    self.machine.handle(
                        Event::Log(format!(
                            "{}; the sandbox is kept until its files are saved",
                            error.message
                        )),
                        Instant::now(),
                    );
                }
                keeper.saving = None;
                self.save_soon(None);
            }
            Kept::Saved(outcome, took) => {
                (keeper.saving, keeper.pause) = (None, AFTER_TURN + SPACING * took);
                let (evicts, is_due_again) = (keeper.evicts.take(), keeper.is_due_again);
                if is_due_again {
                    self.save_soon(None);
                }
                match outcome {
                    Ok(size) => self.note_saved_size(size),
                    Err(error) => self.machine.handle(Event::Log(error.message), Instant::now()),
                }
                evicts
                    .into_iter()
                    .for_each(|spell| self.machine.handle(Event::Evict { spell }, Instant::now()));
            }
            Kept::Parted(Ok(size), _) => {
                keeper.parting = None;
                keeper.parted.cancel();
                self.note_size(size);
            }
            Kept::Parted(Err(error), sandbox) => {
                tracing::warn!(session = %self.summary.id, reason = ?error.reason, "a session lost the files of its sandbox");
                (keeper.parting, keeper.lost) = (None, Some(sandbox));
                self.machine
                    .handle(Event::FilesLost(error, keeper.lease.saved_at()), Instant::now());
            }
        }
    }

    /// The files of a pod are measured only as they are saved.
    fn note_saved_size(&mut self, size: u64) {
        self.note_size(size);
        if let Err(error) = self.all.limits.check_disk(size) {
            self.machine.handle(Event::Gone(error), Instant::now());
        }
    }

    /// From then on the sandbox outlives this node. Sessions that start at once are counted here.
    pub(super) async fn name_in_lease(&mut self, agent: &Agent) -> Result<()> {
        let Some(lease) = self.keeper.as_ref().map(|keeper| keeper.lease.clone()) else {
            return Ok(());
        };
        lease.hold(Some(agent.sandbox.occupancy.sandbox)).await?;
        if let Err(refusal) = self.account.tenant.check_active(&lease.cluster, 0).await {
            return lease.hold(None).await.and(Err(refusal));
        }
        agent.sandbox.protect();
        Ok(())
    }

    /// Once a loss has been stored.
    pub(super) async fn let_go(&mut self) -> Result<()> {
        if let Some(keeper) = &mut self.keeper
            && let Some(_sandbox) = keeper.lost.take()
        {
            keeper.lease.hold(None).await?;
            keeper.parted.cancel();
        }
        Ok(())
    }

    /// For a session that is erased, or never came to be.
    pub(super) async fn give_up_files(&mut self) -> Result<()> {
        let Some(keeper) = &mut self.keeper else { return Ok(()) };
        keeper.lease.hold(None).await?;
        keeper.on_busy();
        keeper.parting = None;
        keeper.parted.cancel();
        Ok(())
    }
}
