//! What each side is told that the other can do. Both directions are allow-lists.

use agent_client_protocol::schema::ProtocolVersion;
use serde::Deserialize;
use serde_json::{Map, json};

use super::schema::{
    AgentCapabilities, ClientCapabilities, ClientSessionCapabilities, Implementation,
    InitializeRequest, InitializeResponse, SessionCapabilities, SessionCloseCapabilities,
    SessionDeleteCapabilities, SessionListCapabilities, SessionResumeCapabilities,
};
use super::{Frame, Kind, Method, Update, extension};

/// The `initialize` that an agent gets for a client that sent `theirs`.
pub(crate) fn toward_agent(theirs: InitializeRequest) -> InitializeRequest {
    let offered = theirs.client_capabilities;
    let session = offered.session.map(|session| {
        ClientSessionCapabilities::new().notices(session.notices).compaction(session.compaction)
    });
    InitializeRequest::new(ProtocolVersion::V1)
        .client_capabilities(
            ClientCapabilities::new().session(session).elicitation(offered.elicitation),
        )
        .client_info(theirs.client_info)
}

/// The `initialize` that an agent gets before it has a client.
pub(crate) fn before_any_client() -> InitializeRequest {
    InitializeRequest::new(ProtocolVersion::V1).client_info(gateway_info())
}

/// The answer to a client's `initialize`, given the agent's answer if one could be started.
pub(crate) fn toward_client(agent: Option<&InitializeResponse>) -> InitializeResponse {
    let offered = agent.map(|agent| agent.agent_capabilities.clone()).unwrap_or_default();
    let sessions = SessionCapabilities::new()
        .list(SessionListCapabilities::new())
        .resume(SessionResumeCapabilities::new())
        .close(SessionCloseCapabilities::new())
        .delete(SessionDeleteCapabilities::new())
        .system_prompt(offered.session_capabilities.system_prompt);
    let mut capabilities = AgentCapabilities::new()
        .load_session(true)
        .prompt_capabilities(offered.prompt_capabilities)
        .session_capabilities(sessions)
        .meta(Map::from_iter([(extension::NAME.into(), json!({}))]));
    capabilities.mcp_capabilities.http = offered.mcp_capabilities.http;
    capabilities.mcp_capabilities.sse = offered.mcp_capabilities.sse;
    InitializeResponse::new(ProtocolVersion::V1)
        .agent_capabilities(capabilities)
        .agent_info(agent.and_then(|agent| agent.agent_info.clone()).unwrap_or_else(gateway_info))
}

fn gateway_info() -> Implementation {
    Implementation::new("acpgate", env!("CARGO_PKG_VERSION"))
}

/// The gated messages that one client takes.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Gates {
    /// It has opted in to the gateway's extensions.
    pub(crate) extensions: bool,
    pub(crate) notices: bool,
    compaction: bool,
    forms: bool,
    urls: bool,
}

impl Gates {
    pub(crate) const ALL: Self =
        Self { extensions: true, notices: true, compaction: true, forms: true, urls: true };

    pub(crate) fn of(client: &ClientCapabilities) -> Self {
        let (session, elicitation) = (client.session.as_ref(), client.elicitation.as_ref());
        Self {
            extensions: client.meta.as_ref().is_some_and(|meta| meta.contains_key(extension::NAME)),
            notices: session.is_some_and(|session| session.notices.is_some()),
            compaction: session.is_some_and(|session| session.compaction.is_some()),
            forms: elicitation.is_some_and(|elicitation| elicitation.form.is_some()),
            urls: elicitation.is_some_and(|elicitation| elicitation.url.is_some()),
        }
    }

    /// Whether the client may be sent this message of an agent's.
    pub(crate) fn admit(self, frame: &Frame<&str>) -> bool {
        #[derive(Deserialize)]
        struct Elicitation {
            mode: String,
        }
        match (frame.kind(), frame.update()) {
            (Kind::Notification(Method::Update), Update::Notice) => self.notices,
            (Kind::Notification(Method::Update), Update::Compaction) => self.compaction,
            (Kind::Notification(Method::ElicitationComplete), _) => self.urls,
            (Kind::Request(Method::Elicit), _) => {
                frame.params().is_ok_and(|Elicitation { mode }| {
                    (mode == "form" && self.forms) || (mode == "url" && self.urls)
                })
            }
            _ => true,
        }
    }
}
