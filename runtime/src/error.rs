//! The one error type: a stable reason, a message for the client and a detail for the log.

use std::fmt::Display;
use std::time::Duration;

use crate::acp::schema::ErrorCode;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Clients see it in snake case, and may rely on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, schemars::JsonSchema, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    ParseError,
    InvalidRequest,
    MethodNotFound,
    InvalidParams,
    RequestCancelled,
    Unauthorized,
    Forbidden,
    NotFound,
    AgentNotFound,
    ConnectionNotFound,
    SessionNotFound,
    MessageTooLarge,
    AtCapacity,
    QuotaExceeded,
    AgentStartFailed,
    AgentExited,
    AgentIncompatible,
    AgentOutOfMemory,
    AgentUnresponsive,
    TurnTimeout,
    ContextLost,
    SetupFailed,
    Unreachable,
    StoreFailed,
    ShuttingDown,
    Internal,
}

impl Reason {
    /// An error with this reason.
    pub fn because(self, message: impl Into<String>) -> Error {
        Error { reason: self, message: message.into(), detail: None, retry_after: None }
    }

    pub(crate) fn json_rpc_code(self) -> i32 {
        let code = match self {
            Self::ParseError => ErrorCode::ParseError,
            Self::InvalidRequest | Self::MessageTooLarge => ErrorCode::InvalidRequest,
            Self::MethodNotFound => ErrorCode::MethodNotFound,
            Self::InvalidParams => ErrorCode::InvalidParams,
            Self::RequestCancelled => ErrorCode::RequestCancelled,
            Self::SessionNotFound => ErrorCode::ResourceNotFound,
            _ => ErrorCode::InternalError,
        };
        code.into()
    }
}

#[derive(Clone, Debug, thiserror::Error, Deserialize, Serialize)]
#[error("{message}{}", detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default())]
pub struct Error {
    pub reason: Reason,
    /// For the client. It names no path, address or secret of the host.
    pub message: String,
    /// For the operator. `Display` includes it.
    pub detail: Option<String>,
    /// Set if the same request is worth sending again.
    pub retry_after: Option<Duration>,
}

impl Error {
    pub fn with_detail(self, detail: impl Display) -> Self {
        Self { detail: Some(format!("{detail:#}")), ..self }
    }

    pub fn retry_after(self, wait: Duration) -> Self {
        Self { retry_after: Some(wait), ..self }
    }

    /// A limit that clears by itself was reached.
    pub fn at_capacity(message: impl Into<String>) -> Self {
        Reason::AtCapacity.because(message).retry_after(Duration::from_secs(2))
    }

    /// The same for a session that is someone else's as for one that never was.
    pub(crate) fn session_not_found() -> Self {
        Reason::SessionNotFound.because("no such session")
    }

    pub(crate) fn session_has_moved() -> Self {
        Self::at_capacity("the session has moved to another node")
    }

    pub fn shutting_down() -> Self {
        Reason::ShuttingDown
            .because("the gateway is shutting down")
            .retry_after(Duration::from_secs(1))
    }
}

/// Turns any failure into an [`Error`] whose detail it is.
pub trait Context<T> {
    fn or_fail(self, reason: Reason, message: &str) -> Result<T>;
}

impl<T, E: Display> Context<T> for Result<T, E> {
    fn or_fail(self, reason: Reason, message: &str) -> Result<T> {
        self.map_err(|error| reason.because(message).with_detail(error))
    }
}
