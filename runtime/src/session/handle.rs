//! The way to a session's task, and what can be sent along it.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::account::CredentialChanges;
use super::{Acl, Event, Request};
use crate::connection::{Outbox, Reply};
use crate::journal::{Head, State};
use crate::ledger::Line;
use crate::settings::{AgentSpec, Policy};
use crate::store::Summary;
use crate::{Error, NodeId, Occupancy, Owner, Result, SessionId};

/// The task lives as long as a handle does.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(crate) id: SessionId,
    pub(crate) agent: Arc<str>,
    pub(crate) acl: Arc<Acl>,
    /// As it was last stored, for a list that must not wait for the task.
    pub(crate) state: Arc<Mutex<State>>,
    /// The node that owns it, if that is another. The task is then a relay.
    pub(crate) elsewhere: Option<NodeId>,
    commands: mpsc::Sender<Box<Command>>,
}

/// A session, as it is stored.
#[derive(Deserialize, Serialize)]
pub(crate) struct Snapshot {
    pub(crate) summary: Summary,
    pub(crate) state: State,
    pub(crate) head: Head,
    pub(crate) policy: Policy,
    /// The agent, as it serves this session. Like the sandbox, it is known only on the owner's node.
    #[serde(skip)]
    pub(crate) spec: Option<Arc<AgentSpec>>,
    pub(crate) base_commit: Option<String>,
    pub(crate) has_had_turn: bool,
    pub(crate) turn_id: Option<Arc<str>>,
    pub(crate) queued: Vec<Arc<str>>,
    /// The numbers of those that are open.
    pub(crate) questions: Vec<u64>,
    /// Set while its agent is ready.
    #[serde(skip)]
    pub(crate) sandbox: Option<Arc<Occupancy>>,
}

impl Snapshot {
    pub(crate) fn spec(&self) -> Result<&Arc<AgentSpec>> {
        self.spec.as_ref().ok_or_else(Error::session_has_moved)
    }
}

pub(crate) enum Command {
    /// Also attaches the client, if it is not attached.
    Request(Reply, Request),
    /// With whose doing it is.
    Event(Event<'static>, Owner),
    Detach(Arc<Outbox>),
    Look(oneshot::Sender<Snapshot>),
    /// With its line for the audit, and whom to tell once it is done and stored.
    Errand(Errand, Option<Line>, oneshot::Sender<Result<()>>),
    /// The size of the session's files, after its sandbox has gone.
    Measured(u64),
}

/// What is asked of a session from outside ACP.
#[derive(Deserialize, Serialize)]
pub(crate) enum Errand {
    Delete,
    /// Delete it, if it is still asleep and has had no turn since then.
    Expire {
        before: u64,
    },
    SetCredentials(CredentialChanges),
    /// Note in the audit what is done in its sandbox, and whether that changes its files.
    Note {
        has_filled: bool,
    },
    /// Detach the clients that may no longer see it.
    Recheck,
}

impl Handle {
    pub(super) fn new(
        id: SessionId,
        agent: Arc<str>,
        acl: Arc<Acl>,
        commands: mpsc::Sender<Box<Command>>,
    ) -> Self {
        Self { id, agent, acl, state: Arc::new(State::Asleep.into()), elsewhere: None, commands }
    }

    /// Gives `reply` back if the session's task has ended.
    pub(crate) async fn request(&self, reply: Reply, request: Request) -> Option<Reply> {
        let Ok(room) = self.commands.reserve().await else { return Some(reply) };
        room.send(Command::Request(reply, request).into());
        None
    }

    pub(crate) async fn run(&self, errand: Errand, audit: Option<Line>) -> Result<()> {
        let (waiter, done) = oneshot::channel();
        self.send(Command::Errand(errand, audit, waiter)).await;
        done.await.unwrap_or_else(|_| Err(Error::session_not_found()))
    }

    /// It is taken after the commands that were sent before.
    pub(crate) async fn look(&self) -> Result<Snapshot> {
        let (sender, snapshot) = oneshot::channel();
        self.send(Command::Look(sender)).await;
        snapshot.await.map_err(|_| Error::session_not_found())
    }

    pub(crate) async fn send(&self, command: Command) {
        self.commands.send(command.into()).await.ok();
    }

    /// For a command whose loss costs only a little memory for a while.
    pub(crate) fn try_send(&self, command: Command) {
        self.commands.try_send(command.into()).ok();
    }
}
