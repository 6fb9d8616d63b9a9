//! The runtime of acpgate: sessions that outlive their connections and their sandboxes.
//!
//! A transport opens a [`Connection`] and passes messages both ways. The connection hands each
//! request to its session's task, which drives a state machine, stores what follows in the journal,
//! and talks to an agent that it has borrowed from the pool.

mod acp;
mod agent;
mod budget;
mod cluster;
mod connection;
mod error;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod hosts;
mod id;
pub mod install;
mod journal;
mod ledger;
mod link;
mod permission;
mod pool;
mod runtime;
mod sandbox;
mod session;
pub mod settings;
mod store;
mod tail;
mod tenant;

pub use acp::{Frame, Invalid, error_response};
pub use budget::{Budget, Share};
pub use cluster::NodeStream;
pub use connection::{Connection, Events, Lanes, Source, Updates};
pub use error::{Context, Error, Reason, Result};
pub use id::{ConnectionId, NodeId, Owner, SandboxId, SessionId};
pub use ledger::{Book, Tokens};
pub use link::errand::{Output, Port, Printed, Process, Transcript};
pub use runtime::{
    Answer, Due, Filter, MAX_NAME, NewPrompt, Options, Page, Question, Route, Runtime,
    SessionFilter, SessionSummary, SessionView, Stop, Turn, Visit, page_size,
};
pub use sandbox::{
    BackendChoice, BackendKind, EMPTY_IMAGE, Egress, HOME, ModelCall, Occupancy, WORKSPACE,
    egress_url, porter,
};
pub use session::account::{Account, CredentialChanges};
pub use session::mcp::{MCP_PATH, McpServer};
pub use session::{Access, Grant, Wishes};
pub use tenant::{Bearer, Caller, Purpose, Revoked, Role};
