//! Sessions: the rules as a state machine, and one task for each live session that drives it.

mod access;
pub(crate) mod account;
pub(crate) mod briefing;
mod driver;
mod handle;
mod machine;
pub(crate) mod mcp;
mod memory;
mod owning;
pub(crate) mod question_id;
mod relay;
mod settings;
pub(crate) mod wishes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use arc_swap::ArcSwap;
use dashmap::DashMap;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use access::Acl;
pub use access::{Access, Grant};
pub(crate) use driver::DELETE;
use driver::{Beginning, Driver};
pub(crate) use handle::{Command, Errand, Handle, Snapshot};
pub(crate) use machine::{Checkpoint, Event, Replay, Request, Response, Ticket};
pub(crate) use memory::Setup;
pub(crate) use settings::Settings;
pub use wishes::Wishes;

use crate::acp::extension::check_key;
use crate::cluster::{Cluster, Lease};
use crate::journal::Committer;
use crate::ledger::Line;
use crate::pool::Pool;
use crate::sandbox::Sandboxes;
use crate::settings::{AgentSpec, Limits};
use crate::store::{Change, Record, Sealer, Store};
use crate::tenant::Tenants;
use crate::{Budget, Caller, Context, Error, Owner, Reason, Result, SandboxId, SessionId};

/// How many commands can wait for a session before their senders do.
const COMMANDS: usize = 16;
/// How long the task of a sleeping session stays after its last client.
const LINGER: Duration = Duration::from_secs(10);

/// The live sessions, and what they share.
pub(crate) struct Sessions {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) committer: Arc<Committer>,
    pub(crate) sealer: Arc<Sealer>,
    pub(crate) agents: ArcSwap<BTreeMap<String, Arc<AgentSpec>>>,
    /// For the sessions of agents that are no longer offered.
    pub(crate) retention: Mutex<Option<Duration>>,
    pub(crate) tenants: Tenants,
    pub(crate) pool: Arc<Pool>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) budget: Budget,
    pub(crate) live: DashMap<SessionId, Handle>,
    pub(crate) tasks: TaskTracker,
    /// Those that store what model calls have used.
    pub(crate) charges: TaskTracker,
    /// Tells that something has been stored for a webhook.
    pub(crate) has_deliveries: Notify,
    pub(crate) stop: CancellationToken,
    /// At the stop, agents are left running for the next gateway.
    pub(crate) hands_over: AtomicBool,
}

impl Sessions {
    pub(crate) fn spec(&self, agent: &str) -> Option<Arc<AgentSpec>> {
        self.agents.load().get(agent).cloned()
    }

    /// A session that waits for [`Request::Create`]. The same idempotency key gives the same session.
    pub(crate) async fn create(
        self: &Arc<Self>,
        owner: &Owner,
        agent: &str,
        new: NewSession,
    ) -> Result<Handle> {
        let key = new.wishes.idempotency_key.as_deref();
        check_key(key)?;
        let id =
            key.map_or_else(SessionId::random, |key| self.sealer.session_id(owner, agent, key));
        if key.is_some()
            && let Some(stored) = self.reach(id, |_| true).await?
        {
            return Ok(stored);
        }
        self.own_or_relay(
            id,
            Acl::new(owner.clone(), Vec::new()),
            agent,
            Beginning::New(new.into()),
        )
        .await
    }

    /// Goes on with a session that was awake under an earlier gateway.
    pub(crate) async fn revive(
        self: &Arc<Self>,
        record: Record,
        sandbox: Option<SandboxId>,
    ) -> Result<()> {
        let acl = Acl::new(record.owner, self.store.grants(record.summary.id).await?);
        let slot = sandbox.map(|id| self.pool.count_in(id));
        self.spawn(record.summary.id, acl, &record.agent, Beginning::Stored(slot), None);
        Ok(())
    }

    /// The only way from a caller to a session that exists.
    pub(crate) async fn find(
        self: &Arc<Self>,
        caller: &Caller,
        id: SessionId,
        needed: Access,
    ) -> Result<Handle> {
        let found = self.reach(id, |acl| acl.access(caller).is_some()).await?;
        let handle = found.ok_or_else(Error::session_not_found)?;
        handle.acl.require(caller, needed).map(|()| handle)
    }

    /// Starts the session's task if it has none, and is `wanted`.
    pub(crate) async fn reach(
        self: &Arc<Self>,
        id: SessionId,
        wanted: impl FnOnce(&Acl) -> bool,
    ) -> Result<Option<Handle>> {
        if let Some(live) = self.live.get(&id) {
            return Ok(Some(live.clone()));
        }
        let Some((record, _)) = self.store.session(id).await? else { return Ok(None) };
        let acl = Acl::new(record.owner, self.store.grants(id).await?);
        match wanted(&acl) {
            true => {
                self.own_or_relay(id, acl, &record.agent, Beginning::Stored(None)).await.map(Some)
            }
            false => Ok(None),
        }
    }

    /// The files go first: that needs no room on the disk, and the record is all that names them.
    async fn erase(&self, id: SessionId, audit: Vec<Line>) -> Result<()> {
        let Some((record, _)) = self.store.session(id).await? else { return Ok(()) };
        let folder = self.sandboxes.folder(record.folder);
        folder.disown().or_fail(Reason::StoreFailed, "the session's files could not be erased")?;
        folder.erase_if_unowned().await;
        // It must be counted before it goes, or it would be taken off twice.
        let tenant = self.tenants.get(&record.owner.tenant).await;
        self.store.erase(id).await?;
        if let Ok(tenant) = tenant {
            tenant.stored.release();
            tenant.note_disk(record.disk, 0);
        }
        tracing::info!(session = %id, "a session was deleted");
        self.committer.commit(Change { lines: audit, ..Change::empty(id) }, true).await
    }

    fn spawn(
        self: &Arc<Self>,
        id: SessionId,
        acl: Arc<Acl>,
        agent: &str,
        beginning: Beginning,
        lease: Option<Arc<Lease>>,
    ) -> Handle {
        let entry = self.live.entry(id).or_insert_with(|| {
            let (commands, inbox) = mpsc::channel(COMMANDS);
            let handle = Handle::new(id, agent.into(), acl.clone(), commands);
            self.tasks.spawn(Driver::run(
                self.clone(),
                id,
                acl,
                agent.into(),
                (beginning, lease),
                inbox,
            ));
            handle
        });
        entry.clone()
    }
}

pub(crate) struct NewSession {
    pub(crate) setup: Setup,
    /// As the client sent it.
    pub(crate) cwd: String,
    pub(crate) wishes: Wishes,
}
