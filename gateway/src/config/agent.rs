//! One `[agents.NAME]` table, laid over its preset.

use std::collections::BTreeMap;
use std::path::Path;

use acpgate_runtime::settings::{AgentSpec, Asking, Lifecycle, Mount, Permissions, Resources};
use acpgate_runtime::{BackendKind, EGRESS_PORT, HOME};
use anyhow::Result;
use bytesize::ByteSize;
use serde::Deserialize;
use toml::Table;
use url::Url;

use super::secret::Secret;
use super::source::Source;
use crate::demo;
use crate::egress::{Api, MODEL_PATH, Route};

/// A preset is the defaults of an agent's table.
pub(super) const PRESETS: &[(&str, &str)] = &[
    ("claude", include_str!("../../presets/claude.toml")),
    ("demo", include_str!("../../presets/demo.toml")),
];
const APIS: &[(&str, &str)] = &[("anthropic", include_str!("../../apis/anthropic.toml"))];

/// As the first word of a command, the gateway's own program.
const OWN_PROGRAM: &str = "{acpgate}";
/// In an environment value or a file, the address of the model route.
const MODEL_URL: &str = "{model_url}";
/// Docker's own floor, with room for the shim.
const MIN_MEMORY: ByteSize = ByteSize::mib(8);

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AgentTable {
    preset: Option<String>,
    image: Option<String>,
    command: Vec<String>,
    env: BTreeMap<String, String>,
    /// By their path within the home folder.
    files: BTreeMap<String, String>,
    mounts: Vec<Mount>,
    memory: Option<ByteSize>,
    cpus: Option<f64>,
    processes: Option<std::num::NonZeroU32>,
    tmp: Option<ByteSize>,
    warm: Option<usize>,
    pass_meta: Vec<String>,
    asking: Asking,
    api: Option<String>,
    pub(super) api_key: Option<Secret>,
    base_url: Option<Url>,
    allow_provider_tools: bool,
    lifecycle: Lifecycle,
}

/// What every agent is checked against.
pub(super) struct Shared<'a> {
    pub(super) source: &'a Source,
    /// The top-level `[lifecycle]`, as it was written.
    pub(super) lifecycle: Table,
    pub(super) backend: Option<BackendKind>,
    pub(super) permissions: &'a Permissions,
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

    pub(super) fn resolve(self, name: &str, shared: &Shared) -> Result<(AgentSpec, Option<Route>)> {
        let error = |key: &str, problem: &dyn std::fmt::Display| {
            shared.source.error(&["agents", name, key], problem)
        };
        let require = |holds: bool, key: &str, problem: &str| {
            if holds { Ok(()) } else { Err(error(key, &problem)) }
        };
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        if name.is_empty() || !name.chars().all(is_plain) {
            return Err(shared
                .source
                .error(&["agents", name], "a name is made of letters, digits, - and _"));
        }
        require(!self.command.is_empty(), "command", "give a command or a preset")?;
        require(
            self.image.is_some() || shared.backend == Some(BackendKind::Local),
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

        let route = self.route(name, shared.source)?;
        let mut spec =
            AgentSpec::new(name, self.image.as_deref().unwrap_or_default(), self.command);
        for mut mount in self.mounts {
            require(mount.target.is_absolute(), "mounts", "a target must be an absolute path")?;
            let source = shared.source.resolve(&mount.source);
            mount.source = source
                .canonicalize()
                .map_err(|why| error("mounts", &format_args!("{}: {why}", source.display())))?;
            spec.mounts.push(mount);
        }
        if spec.command[0] == OWN_PROGRAM {
            let (command, mounts) = demo::own_program()?;
            spec.command.splice(..1, command);
            spec.mounts.extend(mounts);
        }

        let model_url = format!("http://127.0.0.1:{EGRESS_PORT}{MODEL_PATH}");
        let fill = |text: String| text.replace(MODEL_URL, &model_url);
        let in_home = |path: String| Path::new(HOME).join(path).display().to_string();
        spec.env = self.env.into_iter().map(|(name, value)| (name, fill(value))).collect();
        spec.files =
            self.files.into_iter().map(|(path, text)| (in_home(path), fill(text))).collect();
        spec.login_remedy = match &self.api_key {
            Some(key) => format!("check the key in {key} (agents.{name}.api_key)"),
            None => format!("it has no key, so set agents.{name}.api_key"),
        };
        let spec = AgentSpec {
            resources,
            warm: self.warm.unwrap_or(1),
            pass_meta: self.pass_meta,
            lifecycle: self.lifecycle,
            permissions: shared.permissions.clone(),
            asking: self.asking,
            ..spec
        };
        Ok((spec, route))
    }

    fn route(&self, name: &str, source: &Source) -> Result<Option<Route>> {
        let error = |key: &str, problem: &dyn std::fmt::Display| {
            source.error(&["agents", name, key], problem)
        };
        let (api, key) = match (&self.api, &self.api_key) {
            (Some(api), Some(key)) => (api, key),
            (None, None) if self.base_url.is_none() => return Ok(None),
            (Some(_), None) => return Err(error("api_key", &"a model route needs a key")),
            (None, _) => {
                return Err(error("api", &"a key or a base_url needs the API that it is for"));
            }
        };
        let mut api: Api =
            toml::from_str(look_up(APIS, api).map_err(|problem| error("api", &problem))?)?;
        if let Some(url) = &self.base_url {
            let is_plain =
                url.username().is_empty() && url.password().is_none() && url.query().is_none();
            if !is_plain || !matches!(url.scheme(), "http" | "https") {
                return Err(error(
                    "base_url",
                    &"it must be an http or https URL with no user and no query",
                ));
            }
            api.base_url = url.clone();
        }
        if self.allow_provider_tools {
            api.refuse.clear();
        }
        let route = key.read(source).and_then(|key| Route::new(api, &key));
        route.map(Some).map_err(|problem| error("api_key", &format_args!("{problem:#}")))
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
