//! What a caller asks of a new session. It is stored encrypted, and holds again at each wake.

use std::collections::BTreeMap;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use url::Url;

use super::account::CredentialChanges;
use super::briefing::{Briefing, RemoteServer};
use crate::settings::{AgentSpec, Policy};
use crate::tenant::Terms;
use crate::{Reason, Result};

const MAX_LABELS: usize = 32;
const MAX_LABEL: usize = 512;
/// The kernel takes no longer variable or argument.
const MAX_WORD: usize = 100 * 1024;
/// With these, any agent can be made to run other code or to read other settings.
const POWERFUL: [&str; 7] = ["HOME", "PATH", "SHELL", "BASH_ENV", "NODE_OPTIONS", "LD_", "XDG_"];

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "NewSession")]
pub struct Wishes {
    /// Over REST, unless the gateway has a default.
    #[serde(skip_serializing)]
    pub agent: Option<String>,
    /// The same key gives the same session. Over REST it can also be the header `Idempotency-Key`.
    #[serde(skip_serializing)]
    pub idempotency_key: Option<String>,
    /// A secret for each named route. It never enters the sandbox.
    // It is read apart, since the error for a wrong one would quote it.
    #[serde(skip_serializing)]
    #[schemars(with = "Option<BTreeMap<String, String>>")]
    credentials: Option<Box<RawValue>>,
    pub(crate) git: Option<Git>,
    /// Runs once, before the first turn.
    pub(crate) setup: Option<SetupCommand>,
    /// Variables that the agent can see.
    env: BTreeMap<String, String>,
    instructions: Option<String>,
    pub(super) model: Option<String>,
    pub(super) mcp_servers: Vec<RemoteServer>,
    policy: Option<Policy>,
    /// The model tokens that the session may use in all.
    pub(super) max_tokens: Option<u64>,
    /// Labels to filter by. They are not encrypted.
    pub(super) metadata: BTreeMap<String, String>,
}

/// A repository to start from.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Git {
    #[schemars(with = "String")]
    pub(crate) url: Url,
    /// A branch, a tag or a commit.
    #[serde(rename = "ref")]
    pub(crate) revision: Option<String>,
    pub(crate) author: Option<Author>,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = r#"give "Name <address>", or a name and an email"#)]
pub(crate) enum Author {
    Line(String),
    Parts { name: String, email: String },
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(
    untagged,
    rename_all_fields = "camelCase",
    expecting = "give a command, or a command and a timeoutMs"
)]
pub(crate) enum SetupCommand {
    Line(String),
    Timed { command: String, timeout_ms: Option<u32> },
}

impl Author {
    pub(crate) fn parts(&self) -> (&str, &str) {
        match self {
            Self::Parts { name, email } => (name, email),
            Self::Line(line) => line.split_once('<').map_or((line, ""), |(name, rest)| {
                (name.trim(), rest.trim_end().trim_end_matches('>'))
            }),
        }
    }
}

impl SetupCommand {
    pub(crate) fn parts(&self) -> (&str, Option<u32>) {
        match self {
            Self::Line(command) => (command, None),
            Self::Timed { command, timeout_ms } => (command, *timeout_ms),
        }
    }
}

impl Wishes {
    pub fn read(json: &[u8]) -> Result<Self> {
        let read =
            serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json));
        read.map_err(|error| {
            Reason::InvalidParams.because(format!("the session's setup is wrong: {error}"))
        })
    }

    pub(super) fn take_credentials(&mut self) -> Result<CredentialChanges> {
        self.credentials.take().map_or_else(
            || Ok(Default::default()),
            |raw| CredentialChanges::read(raw.get().as_bytes()),
        )
    }

    /// `spec` is the agent as it serves the tenant.
    pub(super) fn check(&self, spec: &AgentSpec, terms: &Terms) -> Result<()> {
        let require = |holds: bool, problem: &str| {
            holds.then_some(()).ok_or_else(|| Reason::InvalidParams.because(problem))
        };
        if let Some(Git { url, revision, .. }) = &self.git {
            require(
                matches!(url.scheme(), "http" | "https"),
                "git.url must begin with https:// or http://",
            )?;
            require(
                url.username().is_empty() && url.password().is_none(),
                "git.url would bring its login into the sandbox; give that in credentials",
            )?;
            require(
                revision
                    .as_ref()
                    .is_none_or(|name| !name.starts_with(['-', '+']) && !name.contains(':')),
                "git.ref must name a branch, a tag or a commit",
            )?;
            require(
                spec.workspace.is_none(),
                "this agent works in a folder of the host, so it cannot start from git",
            )?;
        }
        let is_word = |text: &str| text.len() <= MAX_WORD && !text.contains('\0');
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        };
        require(
            self.setup.iter().all(|setup| is_word(setup.parts().0)),
            "setup takes up to 100 KiB, with no NUL",
        )?;
        require(
            self.env.iter().all(|(name, value)| is_name(name) && is_word(value)),
            "a variable's name has letters, digits and _, and its value up to 100 KiB with no NUL",
        )?;
        require(
            self.metadata.len() <= MAX_LABELS
                && self.metadata.iter().all(|(key, value)| key.len().max(value.len()) <= MAX_LABEL),
            "metadata takes 32 labels, of up to 512 bytes",
        )?;
        require(
            spec.takes_mcp_servers || self.mcp_servers.is_empty(),
            "this agent cannot use MCP servers",
        )?;

        self.setup.iter().try_for_each(|_| spec.check_writable())?;
        if self.policy > Some(loosest(spec, terms)) {
            return Err(
                Reason::Forbidden.because("that policy is looser than the tenant's max_policy")
            );
        }
        match self.env.keys().find(|name| is_reserved(name, spec)) {
            Some(name) => {
                Err(Reason::Forbidden
                    .because(format!("a session may not set {name} for this agent")))
            }
            None => Ok(()),
        }
    }

    /// The agent as it serves this session, from `spec` as it serves the tenant.
    pub(super) fn apply_to(&self, mut spec: Arc<AgentSpec>, terms: &Terms) -> Arc<AgentSpec> {
        let own = Briefing {
            instructions: self.instructions.clone(),
            model: self.model.clone(),
            mcp_servers: self.mcp_servers.clone(),
        };
        if self.policy.is_some() || !self.env.is_empty() || !own.is_empty() {
            let env = Vec::from_iter(
                self.env.clone().into_iter().filter(|(name, _)| !is_reserved(name, &spec)),
            );
            let spec = Arc::make_mut(&mut spec);
            spec.permissions.policy =
                self.policy.map_or(spec.permissions.policy, |own| own.min(loosest(spec, terms)));
            spec.has_own_env = !env.is_empty();
            spec.env.extend(env);
            spec.briefing.add(own);
        }
        spec
    }
}

fn loosest(spec: &AgentSpec, terms: &Terms) -> Policy {
    terms.settings.max_policy.unwrap_or(spec.permissions.policy)
}

/// Whether setting it could undo the operator's settings, or stop the agent asking.
fn is_reserved(name: &str, spec: &AgentSpec) -> bool {
    let mut patterns = POWERFUL.into_iter().chain(spec.asking.env.iter().map(String::as_str));
    let fits =
        |pattern: &str| name == pattern || (pattern.ends_with('_') && name.starts_with(pattern));
    spec.env.contains_key(name) || (spec.permissions.need_asking() && patterns.any(fits))
}
