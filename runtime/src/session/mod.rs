//! Sessions: the rules as a state machine, and one task for each live session that drives it.

mod driver;
mod machine;
mod memory;
pub(crate) mod question_id;
mod settings;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use driver::{Beginning, Driver};
pub(crate) use machine::{Event, Replay, Request, Response, Ticket};
pub(crate) use memory::Setup;

use crate::connection::{Outbox, Reply};
use crate::journal::Committer;
use crate::pool::Pool;
use crate::sandbox::Sandboxes;
use crate::settings::{AgentSpec, Limits};
use crate::store::{Record, Sealer, Store};
use crate::{Budget, Context, Error, Owner, Reason, Result, SandboxId, SessionId};

/// How many commands can wait for a session before their senders do.
const COMMANDS: usize = 16;
/// How long the task of a sleeping session stays after its last client.
const LINGER: Duration = Duration::from_secs(10);

/// The live sessions, and what they share.
pub(crate) struct Sessions {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) committer: Committer,
    pub(crate) sealer: Sealer,
    pub(crate) pool: Arc<Pool>,
    pub(crate) sandboxes: Arc<Sandboxes>,
    pub(crate) limits: Arc<Limits>,
    pub(crate) budget: Budget,
    pub(crate) live: DashMap<SessionId, Handle>,
    pub(crate) tasks: TaskTracker,
    pub(crate) stop: CancellationToken,
    /// At the stop, agents are left running for the next gateway.
    pub(crate) hands_over: AtomicBool,
}

/// The way to a session's task, which lives as long as a handle does. Only [`Sessions::create`] and
/// [`Sessions::find`] give one out, so no session is reached without its owner being checked.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(crate) id: SessionId,
    owner: Owner,
    spec: Arc<AgentSpec>,
    commands: mpsc::Sender<Box<Command>>,
}

pub(crate) enum Command {
    /// Also attaches the client, if it is not attached.
    Request(Reply, Request),
    Event(Event<'static>),
    Detach(Arc<Outbox>),
}

impl Handle {
    /// Gives `reply` back if the session's task has ended.
    pub(crate) async fn request(&self, reply: Reply, request: Request) -> Option<Reply> {
        let Ok(room) = self.commands.reserve().await else { return Some(reply) };
        room.send(Command::Request(reply, request).into());
        None
    }

    pub(crate) async fn send(&self, command: Command) {
        self.commands.send(command.into()).await.ok();
    }

    /// For a command whose loss costs only a little memory for a while.
    pub(crate) fn try_send(&self, command: Command) {
        self.commands.try_send(command.into()).ok();
    }
}

impl Sessions {
    /// A session that waits for [`Request::Create`]. The same `key` gives the same session.
    pub(crate) fn create(
        self: &Arc<Self>,
        owner: &Owner,
        spec: &Arc<AgentSpec>,
        (setup, cwd): (Setup, String),
        key: Option<&str>,
    ) -> Handle {
        let id = key
            .map_or_else(SessionId::random, |key| self.sealer.session_id(owner, &spec.name, key));
        self.spawn(
            id,
            owner,
            spec,
            Beginning::New { setup: setup.into(), cwd, may_exist: key.is_some() },
        )
    }

    /// Goes on with a session that was awake under an earlier gateway.
    pub(crate) fn revive(
        self: &Arc<Self>,
        record: &Record,
        spec: &Arc<AgentSpec>,
        sandbox: Option<SandboxId>,
    ) {
        let slot = sandbox.map(|id| self.pool.count_in(id));
        self.spawn(record.summary.id, &record.owner, spec, Beginning::Stored(slot));
    }

    /// The files go first: that needs no room on the disk, and the record is all that names them.
    async fn erase(&self, id: SessionId) -> Result<()> {
        let Some((record, _)) = self.store.session(id).await? else { return Ok(()) };
        let folder = self.sandboxes.folder(record.folder);
        folder.disown().or_fail(Reason::StoreFailed, "the session's files could not be erased")?;
        folder.erase_if_unowned().await;
        self.store.erase(id).await?;
        tracing::info!(session = %id, "a session was deleted");
        Ok(())
    }

    /// A session that is someone else's, or another agent's, is not found.
    pub(crate) async fn find(
        self: &Arc<Self>,
        owner: &Owner,
        spec: &Arc<AgentSpec>,
        id: SessionId,
    ) -> Result<Handle> {
        let live = self.live.get(&id).map(|handle| handle.clone());
        match live {
            Some(handle) if handle.owner == *owner && handle.spec.name == spec.name => Ok(handle),
            Some(_) => Err(Error::session_not_found()),
            None => match self.store.session(id).await? {
                Some((record, _)) if record.owner == *owner && record.agent == spec.name => {
                    Ok(self.spawn(id, owner, spec, Beginning::Stored(None)))
                }
                _ => Err(Error::session_not_found()),
            },
        }
    }

    fn spawn(
        self: &Arc<Self>,
        id: SessionId,
        owner: &Owner,
        spec: &Arc<AgentSpec>,
        beginning: Beginning,
    ) -> Handle {
        let entry = self.live.entry(id).or_insert_with(|| {
            let (commands, inbox) = mpsc::channel(COMMANDS);
            self.tasks.spawn(Driver::run(
                self.clone(),
                id,
                owner.clone(),
                spec.clone(),
                beginning,
                inbox,
            ));
            Handle { id, owner: owner.clone(), spec: spec.clone(), commands }
        });
        entry.clone()
    }
}
