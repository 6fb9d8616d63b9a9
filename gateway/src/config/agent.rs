//! One `[agents.NAME]` table, laid over its preset.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use acpgate_runtime::settings::{
    AgentSpec, Asking, Briefing, HostFolder, Hosts, Lifecycle, Mount, Permissions, RemoteServer,
    Resources,
};
use acpgate_runtime::{BackendKind, HOME, egress_url};
use anyhow::{Error, Result, anyhow};
use bytesize::ByteSize;
use serde::Deserialize;
use toml::Table;
use url::Url;

use super::egress;
use super::program::Program;
use super::secret::{Secret, Text};
use super::source::Source;
use crate::egress::{
    AgentRules, Api, Auth, MODEL_PATH, ModelRoute, NamedRoute, Outbound, Upstream,
};

/// A preset is the defaults of an agent's table.
pub(super) const PRESETS: &[(&str, &str)] = &[
    ("claude", include_str!("../../presets/claude.toml")),
    ("codex", include_str!("../../presets/codex.toml")),
    ("demo", include_str!("../../presets/demo.toml")),
    ("gemini", include_str!("../../presets/gemini.toml")),
    ("opencode", include_str!("../../presets/opencode.toml")),
];
const APIS: &[(&str, &str)] = &[
    ("anthropic", include_str!("../../apis/anthropic.toml")),
    ("google", include_str!("../../apis/google.toml")),
    ("openai", include_str!("../../apis/openai.toml")),
];
/// For an agent from npm. It has git, Python and a compiler, for amd64 and arm64.
const USUAL_IMAGE: &str = "docker.io/library/python:3.13-bookworm";

/// As the first word of a command, the gateway's own program.
const OWN_PROGRAM: &str = "{acpgate}";
/// In an environment value or a file, the address of the model route.
const MODEL_URL: &str = "{model_url}";
/// There too, the name of its API.
const API: &str = "{api}";
/// Docker's own floor, with room for the shim.
const MIN_MEMORY: ByteSize = ByteSize::mib(8);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AgentTable {
    preset: Option<String>,
    image: Option<String>,
    npm: Option<Npm>,
    command: Vec<String>,
    /// Where it listens inside its sandbox, if it speaks WebSocket.
    url: Option<Url>,
    env: BTreeMap<String, String>,
    /// By their path within the home folder.
    files: BTreeMap<String, HomeFile>,
    mounts: Vec<Mount>,
    workspace: Option<HostFolder>,
    /// Those on which the agent itself listens.
    ports: Vec<u16>,
    instructions: Option<String>,
    model: Option<String>,
    mcp_servers: Vec<RemoteServer>,
    memory: Option<ByteSize>,
    cpus: Option<f64>,
    processes: Option<std::num::NonZeroU32>,
    tmp: Option<ByteSize>,
    warm: Option<usize>,
    pass_meta: Vec<String>,
    takes_mcp_servers: Option<bool>,
    asking: Asking,
    api: Option<String>,
    pub(super) api_key: Option<Secret>,
    base_url: Option<Url>,
    /// It has no key of the operator's, whatever its preset says.
    tenant_keys_only: bool,
    auth_header: Option<String>,
    headers: BTreeMap<String, Text>,
    models: Option<Vec<String>>,
    allow_provider_tools: bool,
    allow_hosts: Hosts,
    routes: Vec<String>,
    lifecycle: Lifecycle,
}

#[derive(Debug, Deserialize)]
#[serde(untagged, expecting = r#"give "package@version", or false if the image has the agent"#)]
enum Npm {
    Package(String),
    Off(bool),
}

#[derive(Debug, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = r#"give a text, or { link = "TARGET" }"#)]
enum HomeFile {
    Text(String),
    Link { link: String },
}

/// What every agent is checked against.
pub(super) struct Shared<'a> {
    pub(super) source: &'a Source,
    /// The top-level `[lifecycle]`, as it was written.
    pub(super) lifecycle: Table,
    pub(super) backend: Option<BackendKind>,
    pub(super) permissions: &'a Permissions,
    pub(super) routes: &'a BTreeMap<String, Arc<NamedRoute>>,
    pub(super) outbound: &'a Outbound,
    pub(super) program: &'a Program,
}

impl AgentTable {
    /// Lays `own` over its preset, and that over the top-level `[lifecycle]`.
    pub(super) fn merged(name: &str, own: Table, shared: &Shared) -> Result<Self> {
        let mut table = Table::from_iter([("lifecycle".into(), shared.lifecycle.clone().into())]);
        if let Some(preset) = own.get("preset").and_then(toml::Value::as_str) {
            let text = look_up(PRESETS, preset)
                .map_err(|problem| shared.source.error(&["agents", name, "preset"], problem))?;
            lay_over(&mut table, text.parse()?);
        }
        lay_over(&mut table, own);
        Ok(table.try_into()?)
    }

    pub(super) fn resolve(self, name: &str, shared: &Shared) -> Result<(AgentSpec, AgentRules)> {
        let error = |key: &str, problem: &dyn std::fmt::Display| {
            shared.source.error(&["agents", name, key], problem)
        };
        let require = |holds: bool, key: &str, problem: &str| {
            if holds { Ok(()) } else { Err(error(key, &problem)) }
        };
        super::check_name(&["agents", name], shared.source)?;
        require(!self.command.is_empty(), "command", "give a command or a preset")?;
        let npm = match &self.npm {
            Some(Npm::Package(package)) => {
                Some(package.parse().map_err(|problem: String| error("npm", &problem))?)
            }
            Some(Npm::Off(true)) => return Err(error("npm", &"name a package")),
            _ => None,
        };
        let image = self.image.as_deref().or(npm.as_ref().map(|_| USUAL_IMAGE));
        require(
            image.is_some() || shared.backend == Some(BackendKind::Local),
            "image",
            "the docker backend needs an image",
        )?;
        super::check_lifecycle(&self.lifecycle, shared.source, &["agents", name, "lifecycle"])?;

        let defaults = Resources::default();
        let resources = Resources {
            memory: self.memory.unwrap_or(defaults.memory),
            cpus: self.cpus.unwrap_or(defaults.cpus),
            processes: self.processes.map_or(defaults.processes, u32::from),
            tmp: self.tmp.unwrap_or(defaults.tmp),
        };
        require(resources.memory >= MIN_MEMORY, "memory", "it must be at least 8MiB")?;
        require((0.01..=1024.0).contains(&resources.cpus), "cpus", "it must be from 0.01 to 1024")?;
        require(resources.tmp.as_u64() > 0, "tmp", "it must be more than zero")?;

        let model = self.model_route(name, shared.source)?.map(Arc::new);
        let routes = self.routes.iter().map(|route| {
            let found = shared.routes.get_key_value(route);
            found.ok_or_else(|| error("routes", &format_args!("there is no [routes.{route}]")))
        });
        let routes: Vec<_> = routes.collect::<Result<_>>()?;
        let mut spec = AgentSpec::new(name, image.unwrap_or_default(), self.command);
        let find = |key, path: &Path| {
            let path = shared.source.resolve(path);
            path.canonicalize()
                .map_err(|why| error(key, &format_args!("{}: {why}", path.display())))
        };
        for mount in self.mounts {
            require(mount.target.is_absolute(), "mounts", "a target must be an absolute path")?;
            spec.mounts.push(Mount { source: find("mounts", &mount.source)?, ..mount });
        }
        if let Some(folder) = self.workspace {
            let source = find("workspace", &folder.source)?;
            require(source.is_dir(), "workspace", "its source must be a folder")?;
            require(
                !shared.program.lies_within(&source),
                "workspace",
                "it holds data_dir, and with that every tenant's sessions",
            )?;
            spec.workspace = Some(HostFolder { source, ..folder });
        }
        let is_shared = spec.workspace.is_some() || spec.mounts.iter().any(|mount| mount.writable);
        require(
            !is_shared || shared.backend != Some(BackendKind::Kubernetes),
            "mounts",
            "a pod gets copies, so it has no writable mount and no workspace of the host",
        )?;
        spec.ports = self
            .ports
            .into_iter()
            .chain(self.url.as_ref().and_then(Url::port_or_known_default))
            .collect();
        if let Some(url) = &self.url {
            let is_inside = matches!(url.host_str(), Some("127.0.0.1" | "localhost" | "[::1]"));
            require(
                url.scheme() == "ws" && is_inside,
                "url",
                "it lies inside the sandbox, as in ws://127.0.0.1:PORT/acp",
            )?;
            spec.command
                .splice(..0, [OWN_PROGRAM, "relay-agent", url.as_str(), "--"].map(String::from));
        }
        spec.own_program = Program::command();
        spec.mounts.push(shared.program.mount());
        if spec.command[0] == OWN_PROGRAM {
            spec.command.splice(..1, spec.own_program.clone());
        }

        egress::equip(
            &mut spec,
            &Vec::from_iter(routes.iter().map(|(name, route)| (*name, &***route))),
            shared.outbound,
        );
        let fill = |text: String| {
            let text = text
                .replace(MODEL_URL, &egress_url(MODEL_PATH))
                .replace(API, self.api.as_deref().unwrap_or_default());
            spec.routes.iter().fold(text, |text, route| {
                text.replace(&format!("{{route:{}}}", route.name), &route.inside)
            })
        };
        let in_home = |path: String| Path::new(HOME).join(path).display().to_string();
        spec.env.extend(self.env.into_iter().map(|(name, value)| (name, fill(value))));
        for (path, file) in self.files {
            match file {
                HomeFile::Text(text) => spec.files.insert(in_home(path), fill(text)),
                HomeFile::Link { link } => spec.links.insert(in_home(path), link),
            };
        }
        spec.login_remedy = match &self.api_key {
            Some(key) => format!("check the key in {key} (agents.{name}.api_key)"),
            None => format!("it has no key, so set agents.{name}.api_key"),
        };
        let takes_mcp_servers = self.takes_mcp_servers.unwrap_or(true);
        require(
            takes_mcp_servers || self.mcp_servers.is_empty(),
            "mcp_servers",
            "this agent cannot use them",
        )?;
        let spec = AgentSpec {
            npm,
            resources,
            warm: self.warm.unwrap_or(1),
            pass_meta: self.pass_meta,
            takes_mcp_servers,
            briefing: Briefing {
                instructions: self.instructions,
                model: self.model,
                mcp_servers: self.mcp_servers,
            },
            lifecycle: self.lifecycle,
            permissions: shared.permissions.clone(),
            asking: self.asking,
            ..spec
        };
        let routes =
            routes.into_iter().map(|(name, route)| (name.clone(), route.clone())).collect();
        Ok((spec, AgentRules { model, routes, hosts: self.allow_hosts }))
    }

    fn model_route(&self, name: &str, source: &Source) -> Result<Option<ModelRoute>> {
        let error = |key| move |problem: Error| source.error(&["agents", name, key], problem);
        let key = self.api_key.as_ref().filter(|_| !self.tenant_keys_only);
        let api = match &self.api {
            Some(_) if key.is_none() && !self.tenant_keys_only => {
                return Err(error("api_key")(anyhow!(
                    "a model route needs a key, or tenant_keys_only = true"
                )));
            }
            Some(api) => look_up(APIS, api).map_err(Error::msg).map_err(error("api"))?,
            None if key.is_none() && self.base_url.is_none() && self.models.is_none() => {
                return Ok(None);
            }
            None => {
                return Err(error("api")(anyhow!(
                    "a key, a base_url or models need the API that they are for"
                )));
            }
        };
        let mut api: Api = toml::from_str(api)?;
        if self.allow_provider_tools {
            api.refuse.clear();
        }
        let mut base_url = egress::base_url(self.base_url.as_ref().unwrap_or(&api.base_url))
            .map_err(error("base_url"))?;
        // Many providers give their address with the version, which the API's paths have already.
        let path = base_url.path().trim_end_matches('/').to_owned();
        base_url.set_path(path.strip_suffix(api.version()).unwrap_or(&path));
        let upstream = Upstream {
            base_url,
            auth: Auth::Header(
                egress::header_name(self.auth_header.as_ref().unwrap_or(&api.key_header))
                    .map_err(error("auth_header"))?,
            ),
            headers: egress::headers(&self.headers, source).map_err(error("headers"))?,
            secret: key.map(|key| key.key(source)).transpose().map_err(error("api_key"))?,
        };
        Ok(Some(ModelRoute::new(upstream, api, self.models.clone())))
    }
}

fn look_up<'a>(entries: &[(&str, &'a str)], name: &str) -> Result<&'a str, String> {
    let found = entries.iter().find(|(known, _)| *known == name).map(|(_, text)| *text);
    found.ok_or_else(|| {
        format!(
            "choose one of {}",
            entries.iter().map(|(known, _)| *known).collect::<Vec<_>>().join(", ")
        )
    })
}

/// Tables of settings are joined key by key. Anything else is replaced whole.
fn lay_over(base: &mut Table, top: Table) {
    for (key, value) in top {
        match (base.get_mut(&key), value) {
            (Some(toml::Value::Table(base)), toml::Value::Table(top)) if key != "api_key" => {
                base.extend(top)
            }
            (_, value) => drop(base.insert(key, value)),
        }
    }
}
