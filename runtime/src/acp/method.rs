//! The methods, and the kinds of update, that the gateway tells apart.

use serde::Deserialize;

macro_rules! methods {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Method {
            $($variant,)*
            /// Part of a capability that the gateway never advertises. It passes in neither direction.
            Withheld,
            /// Not known here. It passes as it is.
            Other,
        }

        impl Method {
            pub(crate) fn parse(name: &str) -> Self {
                match name {
                    $($name => Self::$variant,)*
                    _ if WITHHELD.iter().any(|start| name.starts_with(start)) => Self::Withheld,
                    _ => Self::Other,
                }
            }

            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                    Self::Withheld | Self::Other => unreachable!("the gateway writes only known methods"),
                }
            }
        }
    };
}

methods! {
    Update = "session/update",
    Initialize = "initialize",
    New = "session/new",
    Load = "session/load",
    Resume = "session/resume",
    List = "session/list",
    Close = "session/close",
    Delete = "session/delete",
    Prompt = "session/prompt",
    Cancel = "session/cancel",
    SetMode = "session/set_mode",
    SetModel = "session/set_model",
    SetConfigOption = "session/set_config_option",
    RequestPermission = "session/request_permission",
    Elicit = "elicitation/create",
    ElicitationComplete = "elicitation/complete",
    CancelRequest = "$/cancel_request",
    State = "_acpgate/state",
    Decision = "_acpgate/decision",
}

const WITHHELD: &[&str] = &[
    "fs/",
    "terminal/",
    "mcp/",
    "providers/",
    "proxy/",
    "auth/",
    "quota/",
    "authenticate",
    "logout",
    "session/fork",
    "session/archive",
    "session/unarchive",
    "_acpgate/",
];

/// The `sessionUpdate` of a `session/update`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Update {
    /// What an agent replays when it loads a session.
    #[serde(
        rename = "agent_message_chunk",
        alias = "agent_thought_chunk",
        alias = "user_message_chunk",
        alias = "plan"
    )]
    Conversation,
    /// Part of the conversation too.
    #[serde(alias = "tool_call_update")]
    ToolCall,
    #[serde(rename = "current_mode_update")]
    Mode,
    #[serde(rename = "config_option_update")]
    ConfigOptions,
    #[serde(rename = "session_info_update")]
    Info,
    Notice,
    #[serde(rename = "compaction_update", alias = "compaction_summary_chunk")]
    Compaction,
    /// Gated by a capability that the gateway never advertises to an agent.
    #[serde(
        rename = "subagent_update",
        alias = "session_message",
        alias = "session_message_chunk",
        alias = "plan_update",
        alias = "plan_removed"
    )]
    Withheld,
    #[default]
    #[serde(other)]
    Other,
}
