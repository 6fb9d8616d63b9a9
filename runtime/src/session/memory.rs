//! What a session remembers outside its journal, so that it can be woken. It is stored encrypted.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Wishes;
use super::account::Credentials;
use super::mcp::{self, McpServer};
use super::settings::Settings;
use crate::acp::schema::InitializeRequest;
use crate::acp::{Frame, Update, capabilities, extension};
use crate::permission::{Guard, Remembered};
use crate::sandbox::WORKSPACE;
use crate::settings::{AgentSpec, RemoteServer};
use crate::{Reason, Result};

/// Lists show a title, so it may not be as long as a message.
const MAX_TITLE: usize = 200;
/// A setup is held in memory and stored again with each change of the session's record.
const MAX_SETUP: usize = 1024 * 1024;
const MAX_CWD: usize = 4096;
/// How many dropped MCP servers a notice names.
const MAX_NAMES: usize = 16;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Memory {
    pub(crate) setup: Setup,
    /// The agent's own id for the session. It is unset until the session has been created.
    pub(crate) agent_session: Option<String>,
    /// That session has had a prompt, so there is something to restore.
    pub(crate) prompted: bool,
    /// The conversation could not be restored, and no prompt has been told yet.
    pub(crate) context_lost: bool,
    pub(crate) failed_loads: u8,
    pub(crate) settings: Settings,
    /// The mode that its first agent started in.
    pub(crate) first_mode: Option<String>,
    pub(crate) remembered: Remembered,
    pub(crate) credentials: Credentials,
    pub(crate) title: Option<String>,
    pub(crate) wishes: Box<Wishes>,
    /// Set once the repository has been cloned. It is empty if that has no commit.
    pub(crate) base_commit: Option<String>,
    /// Unlike `prompted`, it outlasts a lost conversation.
    pub(crate) has_had_turn: bool,
    /// The setup command has run.
    pub(crate) is_set_up: bool,
    /// Files have come since the agent read the workspace's instructions.
    pub(crate) is_refilled: bool,
}

/// How the latest client set the session up, reduced to what an agent may get.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Setup {
    pub(crate) initialize: InitializeRequest,
    /// For `session/new`, and with a `sessionId` for `session/load`.
    pub(crate) params: Map<String, Value>,
    /// The names of the client's MCP servers that a sandbox cannot use.
    pub(crate) dropped_servers: Vec<String>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            initialize: capabilities::before_any_client(),
            params: Map::new(),
            dropped_servers: Vec::new(),
        }
    }
}

impl Setup {
    /// Reads a new, load or resume request. Also returns the `cwd` as it was sent.
    pub(crate) fn read(
        frame: &Frame<&str>,
        initialize: &InitializeRequest,
        spec: &AgentSpec,
    ) -> Result<(Self, String)> {
        let invalid = |why: &str| Reason::InvalidParams.because(why);
        if frame.text().len() > MAX_SETUP {
            return Err(Reason::MessageTooLarge.because("a session's setup may take up to 1 MiB"));
        }
        let mut params: Map<String, Value> = frame.params()?;
        let cwd = match params.insert("cwd".into(), WORKSPACE.into()) {
            Some(Value::String(cwd)) if cwd.len() <= MAX_CWD => cwd,
            _ => return Err(invalid("cwd must be a path")),
        };

        let servers = match params.remove("mcpServers") {
            Some(Value::Array(servers)) => servers,
            None | Some(Value::Null) => Vec::new(),
            Some(_) => return Err(invalid("mcpServers must be a list")),
        };
        let (remote, local): (Vec<_>, Vec<_>) = servers
            .into_iter()
            .partition(|server| spec.takes_mcp_servers && mcp::is_usable(server));
        params.insert("mcpServers".into(), remote.into());
        let dropped_servers = local
            .iter()
            .take(MAX_NAMES)
            .map(|server| shorten(server["name"].as_str().unwrap_or("(unnamed)")))
            .collect();

        if let Some(Value::Object(mut meta)) = params.remove("_meta") {
            meta.retain(|key, _| spec.pass_meta.contains(key) && key != extension::NAME);
            params.extend((!meta.is_empty()).then(|| ("_meta".into(), meta.into())));
        }
        // The second names folders on the client's machine.
        params.remove("sessionId");
        params.remove("additionalDirectories");
        Ok((Self { initialize: initialize.clone(), params, dropped_servers }, cwd))
    }

    /// The client's MCP servers, and those of the briefing.
    fn servers(&self, spec: &AgentSpec) -> impl Iterator<Item = Value> {
        let own = self.params.get("mcpServers").and_then(Value::as_array).into_iter().flatten();
        let briefed = spec.briefing.mcp_servers.iter().filter(|_| spec.takes_mcp_servers);
        own.cloned().chain(briefed.map(RemoteServer::to_json))
    }

    pub(super) fn kept_servers(&self, spec: &AgentSpec) -> Vec<McpServer> {
        self.servers(spec).filter_map(|server| McpServer::read(&server)).collect()
    }

    /// The parameters, with what keeps this agent asking, and its routes in place of their servers.
    pub(crate) fn params_for(&self, spec: &AgentSpec) -> Map<String, Value> {
        let mut params = self.params.clone();
        let mut servers = Vec::from_iter(self.servers(spec));
        servers.iter_mut().for_each(|server| mcp::redirect(server, &spec.routes));
        params.extend([("cwd".into(), WORKSPACE.into()), ("mcpServers".into(), servers.into())]);
        if spec.permissions.need_asking()
            && !spec.asking.meta.is_empty()
            && let Value::Object(meta) = params.entry("_meta").or_insert_with(|| Map::new().into())
        {
            meta.extend(spec.asking.meta.clone());
        }
        params
    }
}

impl Memory {
    pub(crate) fn new(setup: Setup) -> Self {
        Self {
            setup,
            agent_session: None,
            prompted: false,
            context_lost: false,
            failed_loads: 0,
            settings: Settings::default(),
            first_mode: None,
            remembered: Remembered::default(),
            credentials: Credentials::default(),
            title: None,
            wishes: Box::default(),
            base_commit: None,
            has_had_turn: false,
            is_set_up: false,
            is_refilled: false,
        }
    }

    /// Unset if it does not matter whether the agent asks.
    pub(super) fn guard<'a>(&'a self, spec: &'a AgentSpec) -> Option<Guard<'a>> {
        let guard = Guard { asking: &spec.asking, first_mode: self.first_mode.as_deref() };
        spec.permissions.need_asking().then_some(guard)
    }

    /// Follows an update of the mode, the options or the title.
    pub(super) fn note_update(&mut self, kind: Update, update: Map<String, Value>) {
        match (kind, update.get("title")) {
            (Update::Info, Some(title)) => self.title = title.as_str().map(shorten),
            (Update::Info, None) => {}
            _ => self.settings.note_update(update),
        }
    }

    /// Names an unnamed session after the first line of a prompt. Returns whether it did.
    pub(super) fn title_from(&mut self, prompt: &Frame) -> bool {
        #[derive(Deserialize)]
        struct Params {
            prompt: Vec<Block>,
        }
        #[derive(Deserialize)]
        struct Block {
            text: Option<String>,
        }
        if self.title.is_some() {
            return false;
        }
        let text = prompt
            .params()
            .ok()
            .and_then(|Params { prompt }| prompt.into_iter().find_map(|block| block.text));
        self.title = text.and_then(|text| text.trim().lines().next().map(shorten));
        self.title.is_some()
    }
}

pub(super) fn shorten(title: &str) -> String {
    title.chars().take(MAX_TITLE).collect()
}
