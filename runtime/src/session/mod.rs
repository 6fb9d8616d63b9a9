//! Sessions: the rules as a state machine, and one task for each live session that drives it.

mod driver;
mod machine;
mod memory;
pub(crate) mod question_id;
mod settings;

use std::sync::Arc;
use std::time::Duration;

use dashmap::DashMap;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use driver::Driver;
pub(crate) use machine::{Event, Request, Response, Ticket};
pub(crate) use memory::Setup;

use crate::connection::{Outbox, Reply};
use crate::journal::Committer;
use crate::pool::Pool;
use crate::sandbox::Sandboxes;
use crate::settings::{AgentSpec, Limits};
use crate::store::{Sealer, Store};
use crate::{Budget, Error, Owner, Result, SessionId};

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
    /// Also attaches the client, if it is not attached. `replay` sends it the history first.
    Request {
        reply: Reply,
        request: Request,
        replay: bool,
    },
    Event(Event<'static>),
    Detach(Arc<Outbox>),
}

impl Handle {
    /// If the session has ended, dropping the command answers it.
    pub(crate) async fn send(&self, command: Command) {
        self.commands.send(command.into()).await.ok();
    }

    /// For a command whose loss costs only a little memory for a while.
    pub(crate) fn try_send(&self, command: Command) {
        self.commands.try_send(command.into()).ok();
    }
}

impl Sessions {
    /// A session that waits for [`Request::Create`].
    pub(crate) fn create(
        self: &Arc<Self>,
        owner: &Owner,
        spec: &Arc<AgentSpec>,
        setup: Setup,
        cwd: String,
    ) -> Handle {
        self.spawn(SessionId::random(), owner, spec, Some((setup, cwd)))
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
                    Ok(self.spawn(id, owner, spec, None))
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
        new: Option<(Setup, String)>,
    ) -> Handle {
        let entry = self.live.entry(id).or_insert_with(|| {
            let (commands, inbox) = mpsc::channel(COMMANDS);
            self.tasks.spawn(Driver::run(
                self.clone(),
                id,
                owner.clone(),
                spec.clone(),
                new.map(Box::new),
                inbox,
            ));
            Handle { id, owner: owner.clone(), spec: spec.clone(), commands }
        });
        entry.clone()
    }
}
