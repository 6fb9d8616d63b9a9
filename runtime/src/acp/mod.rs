//! ACP v1 messages: reading as little of them as possible, and writing the gateway's own.

pub(crate) mod capabilities;
pub(crate) mod extension;
mod frame;
mod method;
pub(crate) mod write;

pub(crate) use agent_client_protocol::v1::schema;
pub(crate) use frame::Kind;
pub use frame::{Frame, Invalid};
pub(crate) use method::{Method, Update};
pub use write::error_response;
