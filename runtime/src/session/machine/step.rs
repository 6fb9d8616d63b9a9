//! What goes into the machine, and what comes out.

use std::sync::Arc;
use std::time::Duration;

use serde::de::IgnoredAny;
use serde_json::Value;
use tokio::time::Instant;

use serde::{Deserialize, Serialize};

use super::prepare::{Preparation, Prepared};
use crate::acp::{Frame, Method, schema, write};
use crate::journal::{Head, Kind, Page, Sender, Span};
use crate::session::Setup;
use crate::session::account::Credentials;
use crate::settings::AgentSpec;
use crate::store::TurnResult;
use crate::{Error, Reason};

/// Names one request of one client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
pub(crate) struct Ticket(pub(crate) u64);

/// What a client asks of a session. Each gets exactly one response.
#[derive(Debug, Deserialize, Serialize)]
pub(crate) enum Request {
    /// The first request of a new session, or that request again.
    Create,
    /// A load or a resume.
    Attach {
        /// Only the owner's counts.
        setup: Option<Box<Setup>>,
        replay: Replay,
        may_wake: bool,
    },
    Prompt {
        frame: Frame,
        sender: Sender,
        /// Why it may not run. That does not keep it from joining a turn that does.
        refusal: Option<Error>,
    },
    /// Any other request, which is the agent's to answer.
    Call(Frame),
    /// It is answered once the agent is ready, so that its sandbox can be worked in.
    Visit,
    Close,
    Delete,
}

/// Which entries a client gets before the response to its load.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum Replay {
    Nothing,
    All,
    After(u64),
}

#[derive(Debug)]
pub(crate) enum Event<'a> {
    Request(Ticket, Request),
    /// `$/cancel_request` for that request.
    Withdraw(Ticket),
    /// Nobody is left to hear the response to that request.
    Abandon(Ticket),
    Cancel,
    /// Any other notification from a client.
    Notify(Frame),
    Answer {
        question: u64,
        frame: Frame,
        subject: Arc<str>,
    },

    /// [`Action::Acquire`] succeeded. `restore` is the agent's way to take up an old session.
    Acquired {
        restore: Option<Method>,
        born: Instant,
        spent: Duration,
    },
    /// The agent of the checkpoint is still there.
    Adopted,
    /// The agent of the checkpoint is not.
    NotAdopted(Error),
    /// The last sandbox has gone without a snapshot. The one before was made at this time.
    FilesLost(Error, Option<u64>),
    /// The agent could not be had, has died, or must be stopped.
    Gone(Error),
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Heartbeat {
        busy: bool,
    },
    /// One of the sandbox's processes was killed for lack of memory.
    OutOfMemory,
    /// [`Action::Prepare`] has ended.
    Prepared(Prepared),
    /// Files have been put into the workspace.
    Refilled,
    /// Someone is at work in the sandbox.
    Visited,
    /// The sandbox used the network.
    Activity,
    ModelCall(Option<String>),
    Evict {
        spell: u64,
    },

    /// The configuration or the tenant's terms have changed.
    Reconfigured(Arc<AgentSpec>),
    Credentials(Credentials),
    /// A line for the session's log.
    Log(String),
    /// A deadline may have passed.
    Tick,
    /// The gateway cannot go on with the session's work, and no later one is to.
    Abort(Error),
}

#[derive(Debug)]
pub(crate) enum Action {
    /// Entries to store, and then to deliver.
    Record(Page),
    Respond(Ticket, Response),
    /// Answers a new, load or resume between two sets of entries, and attaches its client.
    Open {
        ticket: Ticket,
        before: Option<Span>,
        result: Value,
        after: Vec<Span>,
    },
    /// A line for the agent.
    Send(Vec<u8>),
    Acquire,
    Prepare(Box<Preparation>),
    /// Ends the agent, or stops getting one.
    Stop,
    Idle {
        spell: u64,
        reserved_until: Instant,
    },
    Busy,
    /// Erases the session, and then answers these requests.
    Erase(Vec<Ticket>),
}

#[derive(Clone, Debug)]
pub(crate) enum Response {
    Result(Value),
    Error(Error),
    /// The agent's own response, which needs only the client's id.
    Agent(Frame),
}

/// All that follows from one or more events.
#[derive(Debug, Default)]
pub(crate) struct Step {
    pub(crate) actions: Vec<Action>,
    /// Text for the session's log.
    pub(crate) log: Vec<u8>,
    /// The session's memory has changed.
    pub(crate) save: bool,
    /// How many turns that reached an agent have ended.
    pub(crate) turns: u64,
    /// A turn began or ended.
    pub(crate) touched: bool,
    /// The responses of the prompts that have a `turnId`, for when they are sent again.
    pub(crate) results: Vec<(Arc<str>, TurnResult)>,
    /// Why the agent failed, if it did.
    pub(crate) loss: Option<Error>,
}

impl Response {
    pub(crate) fn empty() -> Self {
        Self::Result(Value::Object(Default::default()))
    }

    pub(crate) fn into_outcome(self) -> crate::Result<()> {
        let relayed = |error: schema::Error| {
            let data = error.data.unwrap_or_default();
            let error = Reason::deserialize(&data["reason"])
                .unwrap_or(Reason::Internal)
                .because(error.message);
            Error { retry_after: data["retryAfterMs"].as_u64().map(Duration::from_millis), ..error }
        };
        match self {
            Self::Result(_) => Ok(()),
            Self::Error(error) => Err(error),
            Self::Agent(frame) => frame.result::<IgnoredAny>().map(drop).map_err(relayed),
        }
    }

    /// Reads what [`Self::to_line`] wrote.
    pub(crate) fn from_line(line: &[u8]) -> Self {
        Frame::parse(line).map_or_else(
            |invalid| Self::Error(invalid.error),
            |frame| Self::Agent(frame.into_owned()),
        )
    }

    /// The message, under the request's id.
    pub(crate) fn to_line(&self, id: &str) -> Vec<u8> {
        match self {
            Self::Result(result) => write::response(id, result),
            Self::Agent(frame) => frame.splice(Some(id), None),
            Self::Error(error) => write::error_response(id, error),
        }
    }
}

impl Step {
    /// Adds an entry to the journal, and returns its number.
    pub(super) fn record(
        &mut self,
        head: &mut Head,
        kind: Kind,
        write: impl FnOnce(&mut Vec<u8>),
    ) -> u64 {
        if !matches!(self.actions.last(), Some(Action::Record(_))) {
            self.actions.push(Action::Record(Page::after(*head)));
        }
        if let Some(Action::Record(page)) = self.actions.last_mut() {
            page.push_with(kind, write);
            *head = page.head;
        }
        head.seq
    }
}
