//! What an operator can set, with the defaults.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

pub use crate::cluster::ClusterSettings;
pub use crate::hosts::Hosts;
pub use crate::install::{Outside, Package, Sources};
pub use crate::permission::{Asking, Permissions, Policy, Rule};
pub use crate::sandbox::PodSettings;
pub use crate::session::briefing::{Briefing, RemoteServer};
pub use crate::tenant::{Layer, TenantSettings, Webhook};
use crate::{Error, Reason};

/// The times that rule a session's life.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Lifecycle {
    /// How long an idle agent is reserved for its session.
    #[serde(with = "humantime_serde")]
    pub reuse_grace: Duration,
    /// How long an agent has to obey a cancel.
    #[serde(with = "humantime_serde")]
    pub cancel_grace: Duration,
    /// How long an idle agent is kept.
    #[serde(with = "humantime_serde")]
    pub idle_ttl: Duration,
    /// How long an agent has to get ready, once its image is there.
    #[serde(with = "humantime_serde")]
    pub start_timeout: Duration,
    /// How long a shim may be silent. A new one has twice as long.
    #[serde(with = "humantime_serde")]
    pub heartbeat_timeout: Duration,
    /// How long a turn may take, not counting time spent waiting for a person.
    #[serde(with = "humantime_serde")]
    pub turn_timeout: Duration,
    /// The age at which a sandbox is retired, between turns.
    #[serde(with = "humantime_serde")]
    pub max_lifetime: Duration,
    /// How long a sandbox waits for a gateway that has gone.
    #[serde(with = "humantime_serde")]
    pub orphan_timeout: Duration,
    /// How long after its last turn a session is deleted. Unset, it is kept.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    pub retention: Option<Duration>,
}

impl Default for Lifecycle {
    fn default() -> Self {
        Self {
            reuse_grace: Duration::from_secs(60),
            cancel_grace: Duration::from_secs(2),
            idle_ttl: Duration::from_secs(3 * 60),
            start_timeout: Duration::from_secs(60),
            heartbeat_timeout: Duration::from_secs(15),
            turn_timeout: Duration::from_secs(2 * 60 * 60),
            max_lifetime: Duration::from_secs(24 * 60 * 60),
            orphan_timeout: Duration::from_secs(5 * 60),
            retention: None,
        }
    }
}

/// The bounds on queues, buffers and disk use.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// One message, either way.
    pub message: ByteSize,
    /// All large messages that are being received, together.
    pub messages_in_flight: ByteSize,
    /// The headers of one HTTP request.
    pub headers: ByteSize,
    /// The time to send them.
    #[serde(with = "humantime_serde")]
    pub headers_timeout: Duration,
    /// ACP connections, in all.
    pub connections: usize,
    /// Unanswered requests, and also attached sessions, per connection.
    pub requests: usize,
    /// Prompts that wait behind a turn, per session.
    pub queued_prompts: usize,
    /// Unanswered questions, per session.
    pub open_questions: usize,
    /// Model calls at once, per sandbox.
    pub model_calls: usize,
    /// The journal of one session, before compression.
    pub journal: ByteSize,
    /// How much of the end of a session's log is kept.
    pub log: ByteSize,
    /// The workspace and home of one session.
    pub disk: ByteSize,
    /// Free space that sandboxes must leave to the store.
    pub disk_reserve: ByteSize,
    /// How often disk use is measured.
    #[serde(with = "humantime_serde")]
    pub disk_check: Duration,
    /// How long a session waits for room among `max_agents`.
    #[serde(with = "humantime_serde")]
    pub capacity_wait: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            message: ByteSize::mib(64),
            messages_in_flight: ByteSize::gib(1),
            headers: ByteSize::kib(64),
            headers_timeout: Duration::from_secs(10),
            connections: 10_000,
            requests: 256,
            queued_prompts: 8,
            open_questions: 64,
            model_calls: 16,
            journal: ByteSize::gib(1),
            log: ByteSize::mib(1),
            disk: ByteSize::gib(10),
            disk_reserve: ByteSize::mib(256),
            disk_check: Duration::from_secs(30),
            capacity_wait: Duration::from_secs(5),
        }
    }
}

impl Limits {
    pub fn max_message(&self) -> usize {
        self.message.as_u64() as usize
    }

    pub(crate) fn check_disk(&self, size: u64) -> Result<(), Error> {
        let too_large = || {
            Reason::QuotaExceeded
                .because(format!("the session's files passed the limit of {}", self.disk))
        };
        if size > self.disk.as_u64() { Err(too_large()) } else { Ok(()) }
    }

    pub fn message_too_large(&self) -> Error {
        Reason::MessageTooLarge.because(format!("a message may take up to {}", self.message))
    }

    /// How much of a client's message is read. One that passes the limit but not this is refused
    /// under its own id, and its connection lives.
    pub fn max_read(&self) -> usize {
        2 * self.max_message()
    }
}

/// A kind of agent: what to run, and under which rules.
#[derive(Clone, Debug)]
pub struct AgentSpec {
    pub name: String,
    /// For the `docker` backend.
    pub image: String,
    pub command: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Files to write at each start, by their path in the sandbox.
    pub files: BTreeMap<String, String>,
    /// The same for symbolic links, with their targets.
    pub links: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    /// What the installer provides for it.
    pub npm: Option<Package>,
    /// The installed folders among `mounts`. The installer sets it for each start.
    pub edition: Vec<String>,
    pub resources: Resources,
    /// How many to keep started.
    pub warm: usize,
    /// The keys of a client's `_meta` that reach the agent when a session is set up.
    pub pass_meta: Vec<String>,
    pub takes_mcp_servers: bool,
    /// What an operator should do if the agent asks for a login.
    pub login_remedy: String,
    pub lifecycle: Lifecycle,
    pub permissions: Permissions,
    pub asking: Asking,
    pub routes: Vec<RouteSpec>,
    /// The start of a command that runs the gateway's own program in the sandbox.
    pub own_program: Vec<String>,
    pub workspace: Option<HostFolder>,
    /// Those on which the agent itself listens. No preview leads to one.
    pub ports: Vec<u16>,
    pub briefing: Briefing,
    /// `env` has a session's own variables, so no warm agent will do.
    pub has_own_env: bool,
}

/// A folder of the host that is the workspace of all of an agent's sessions.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct HostFolder {
    pub source: PathBuf,
    /// No other may use the agent.
    pub tenant: String,
}

impl AgentSpec {
    /// Differs between two specs if an agent that was started by one does not fit the other.
    pub(crate) fn launch(&self) -> String {
        let Lifecycle { heartbeat_timeout, orphan_timeout, .. } = self.lifecycle;
        format!(
            "{:?}",
            (
                &self.image,
                &self.command,
                &self.env,
                &self.files,
                &self.links,
                &self.mounts,
                &self.npm,
                &self.workspace,
                self.resources,
                heartbeat_timeout,
                orphan_timeout
            )
        )
    }

    /// A caller's own commands pass no broker, and must not get round `read-only` in a folder of the host.
    pub(crate) fn check_writable(&self) -> Result<(), Error> {
        match self.workspace.is_some() && self.permissions.policy == Policy::ReadOnly {
            true => Err(Reason::Forbidden
                .because("this workspace is a folder of the host, and the policy is read-only")),
            false => Ok(()),
        }
    }

    /// The gateway's own program, with these arguments.
    pub(crate) fn own_command<'a>(&'a self, arguments: &[&'a str]) -> Vec<&'a str> {
        self.own_program.iter().map(String::as_str).chain(arguments.iter().copied()).collect()
    }

    pub(crate) fn serves(&self, tenant: &str) -> bool {
        self.workspace.as_ref().is_none_or(|folder| folder.tenant == tenant)
    }

    /// An agent with the default settings, and none kept warm.
    pub fn new(name: &str, image: &str, command: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            name: name.into(),
            image: image.into(),
            command: command.into_iter().map(Into::into).collect(),
            env: BTreeMap::new(),
            files: BTreeMap::new(),
            links: BTreeMap::new(),
            mounts: Vec::new(),
            npm: None,
            edition: Vec::new(),
            resources: Resources::default(),
            warm: 0,
            pass_meta: Vec::new(),
            takes_mcp_servers: true,
            login_remedy: format!("give it a key in agents.{name}.api_key"),
            lifecycle: Lifecycle::default(),
            permissions: Permissions::default(),
            asking: Asking::default(),
            routes: Vec::new(),
            own_program: Vec::new(),
            workspace: None,
            ports: Vec::new(),
            briefing: Briefing::default(),
            has_own_env: false,
        }
    }
}

/// A named route, on which the gateway adds a credential.
#[derive(Clone, Debug)]
pub struct RouteSpec {
    pub name: String,
    /// These two have no `/` at their end.
    pub outside: String,
    pub inside: String,
}

impl RouteSpec {
    /// Where a sandbox reaches `url` by this route, if it does.
    pub(crate) fn lead(&self, url: &str) -> Option<String> {
        let rest = url
            .strip_prefix(&self.outside)
            .filter(|rest| rest.is_empty() || rest.starts_with(['/', '?']))?;
        Some(format!("{}{rest}", self.inside))
    }
}

/// What a reload can change.
#[derive(Clone)]
pub struct Offering {
    pub agents: Vec<AgentSpec>,
    pub max_agents: usize,
    pub sources: Sources,
    /// For the sessions of agents that are not among them.
    pub retention: Option<Duration>,
    /// By their names. The layer `default` lies under all others.
    pub tenants: BTreeMap<String, Layer>,
    /// By their tenant.
    pub webhooks: BTreeMap<String, Webhook>,
}

/// A path of the host that a sandbox can see.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    #[serde(default)]
    pub writable: bool,
}

/// What one sandbox may use.
#[derive(Clone, Copy, Debug)]
pub struct Resources {
    pub memory: ByteSize,
    pub cpus: f64,
    pub processes: u32,
    /// The size of `/tmp`, which counts as memory.
    pub tmp: ByteSize,
}

impl Default for Resources {
    fn default() -> Self {
        Self { memory: ByteSize::gib(2), cpus: 2.0, processes: 512, tmp: ByteSize::mib(512) }
    }
}
