//! The configuration: read, checked, and with its secrets and presets filled in.

mod agent;
mod cluster;
mod egress;
mod install;
mod previews;
mod program;
mod secret;
mod source;
mod tenant;
mod tls;

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::settings::{Lifecycle, Limits, Offering, Permissions};
use acpgate_runtime::{BackendChoice, BackendKind};
use anyhow::{Context, Result};
use arc_swap::ArcSwap;
use bytesize::ByteSize;
use etcetera::BaseStrategy;
use rustls::sign::CertifiedKey;
use secrecy::SecretString;
use serde::Deserialize;
use toml::Table;
use url::Url;

use agent::{AgentTable, PRESETS, Shared};
use cluster::{ClusterConfig, ClusterTable, KubernetesTable};
use egress::{EgressTable, RouteTable};
use install::InstallTable;
pub(crate) use previews::PreviewDomain;
use previews::PreviewsTable;
use program::Program;
pub(crate) use secret::Key;
use source::Source;
pub(crate) use source::read_text;
use tenant::TenantTable;
use tls::Tls;

use crate::auth::{Issuer, IssuerSettings};
use crate::data_dir::DataDir;
use crate::egress::{Outbound, Rules};

/// The configuration in force. A reload swaps it.
pub(crate) type Live = Arc<ArcSwap<Config>>;

/// What the presets may reach when there is no file.
const USUAL_HOSTS: [&str; 3] = ["@npm", "@pypi", "@github"];
/// No time in a configuration may pass this, so that adding it to a clock cannot overflow.
const MAX_TIME: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

pub(crate) struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) tls: Option<Arc<CertifiedKey>>,
    pub(crate) keepalive: Duration,
    pub(crate) data_dir: PathBuf,
    pub(crate) program: Program,
    pub(crate) previews: Option<PreviewDomain>,
    pub(crate) backend: BackendChoice,
    pub(crate) cluster: Option<ClusterConfig>,
    pub(crate) limits: Limits,
    pub(crate) offering: Offering,
    pub(crate) default_agent: Option<String>,
    pub(crate) issuers: Vec<Arc<Issuer>>,
    pub(crate) allowed_origins: Vec<String>,
    pub(crate) egress: Arc<Rules>,
    /// The presets that are not offered, each with the secret that it lacks.
    pub(crate) skipped: Vec<(String, String)>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    listen: SocketAddr,
    behind_tls_proxy: bool,
    #[serde(with = "humantime_serde")]
    keepalive: Duration,
    data_dir: Option<PathBuf>,
    default_agent: Option<String>,
    tls: Option<Tls>,
    auth: Auth,
    cluster: Option<ClusterTable>,
    egress: EgressTable,
    install: InstallTable,
    previews: PreviewsTable,
    routes: BTreeMap<String, RouteTable>,
    tenants: BTreeMap<String, TenantTable>,
    sandbox: Sandbox,
    lifecycle: Lifecycle,
    permissions: Permissions,
    limits: Limits,
    /// Read here to find mistakes at their lines. [`AgentTable::merged`] gives their values.
    agents: BTreeMap<String, AgentTable>,
}

impl Default for File {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 8080).into(),
            behind_tls_proxy: false,
            keepalive: Duration::from_secs(15),
            data_dir: None,
            default_agent: None,
            tls: None,
            auth: Auth::default(),
            cluster: None,
            egress: EgressTable::default(),
            install: InstallTable::default(),
            previews: PreviewsTable::default(),
            routes: BTreeMap::new(),
            tenants: BTreeMap::new(),
            sandbox: Sandbox::default(),
            lifecycle: Lifecycle::default(),
            permissions: Permissions::default(),
            limits: Limits::default(),
            agents: BTreeMap::new(),
        }
    }
}

/// The tables that are laid over each other, as they were written.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Layers {
    lifecycle: Table,
    agents: BTreeMap<String, Table>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Auth {
    issuers: Vec<IssuerSettings>,
    allowed_origins: Vec<Url>,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sandbox {
    backend: BackendKind,
    max_agents: NonZeroUsize,
    runtime: Option<String>,
    kubernetes: Option<KubernetesTable>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            backend: BackendKind::Docker,
            max_agents: const { NonZeroUsize::new(64).unwrap() },
            runtime: None,
            kubernetes: None,
        }
    }
}

impl Config {
    /// Only the key that signs tokens, for a command that needs no secret of an agent's.
    pub(crate) fn token_key(path: Option<&Path>) -> Result<SecretString> {
        let source = path.map_or_else(|| Ok(Source::empty()), Source::read)?;
        let file: File = source.parse()?;
        match &file.cluster {
            Some(cluster) => Ok(cluster::derive_key(&cluster.secret(&source)?, "tokens")),
            None => DataDir::open(file.data_dir(&source)?)?.token_key(),
        }
    }

    /// The keys of tokens and of the store.
    pub(crate) fn keys(&self, data_dir: &DataDir) -> Result<[SecretString; 2]> {
        match &self.cluster {
            Some(cluster) => Ok(["tokens", "store"]
                .map(|purpose| cluster::derive_key(&cluster.settings.secret, purpose))),
            None => Ok([data_dir.token_key()?, data_dir.store_key()?]),
        }
    }

    pub(crate) fn load(path: Option<&Path>) -> Result<Self> {
        Self::resolve(path, true)
    }

    /// For commands that call no model, and so may be run where the keys are not set. An agent that
    /// lacks its key is among the agents, and also among those that are skipped.
    pub(crate) fn load_without_keys(path: Option<&Path>) -> Result<Self> {
        Self::resolve(path, false)
    }

    fn resolve(path: Option<&Path>, needs_keys: bool) -> Result<Self> {
        let mut source = path.map_or_else(|| Ok(Source::empty()), Source::read)?;
        source.needs_keys = needs_keys;
        let file: File = source.parse()?;
        file.check(&source)?;
        let Layers { lifecycle, agents: mut tables } = source.parse()?;
        let backend = path.map(|_| file.sandbox.backend);
        let outbound = Arc::new(file.egress.resolve(&source)?);
        let sources = file.install.resolve(&outbound, &source)?;
        let routes = file
            .routes
            .iter()
            .map(|(name, route)| Ok((name.clone(), route.resolve(name, &source)?.into())));
        let routes = &routes.collect::<Result<_>>()?;
        let data_dir = file.data_dir(&source)?;
        let program = Program::within(&data_dir)?;
        let shared = Shared {
            program: &program,
            source: &source,
            lifecycle,
            backend,
            permissions: &file.permissions,
            routes,
            outbound: &outbound,
        };

        if file.agents.is_empty() {
            let hosts =
                toml::Value::from(if path.is_none() { USUAL_HOSTS.to_vec() } else { Vec::new() });
            tables.extend(PRESETS.iter().map(|(name, _)| {
                (
                    name.to_string(),
                    Table::from_iter([
                        ("preset".into(), (*name).into()),
                        ("allow_hosts".into(), hosts.clone()),
                    ]),
                )
            }));
        }
        let (mut agents, mut agent_rules, mut skipped) = (Vec::new(), HashMap::new(), Vec::new());
        for (name, table) in tables {
            let table = AgentTable::merged(&name, table, &shared)?;
            if let Some(key) = table
                .api_key
                .as_ref()
                .filter(|key| file.agents.is_empty() && key.read(&source).is_err())
            {
                skipped.push((name.clone(), key.to_string()));
                if needs_keys {
                    continue;
                }
            }
            let (spec, rules) = table.resolve(&name, &shared)?;
            agents.push(spec);
            agent_rules.insert(name, rules);
        }
        let installer = (sources.registry.clone(), file.install.allow_hosts.clone());
        let mut egress = Rules {
            outbound,
            installer,
            agents: agent_rules,
            webhook_hosts: file.egress.webhook_hosts,
            tenant_secrets: HashMap::new(),
        };
        let mut webhooks = BTreeMap::new();
        for (name, tenant) in &file.tenants {
            webhooks.extend(tenant.webhook(name, &source)?.map(|webhook| (name.clone(), webhook)));
            egress.tenant_secrets.extend(tenant.resolve(name, &egress, &source)?);
        }

        let cluster = file
            .cluster
            .as_ref()
            .map(|cluster| cluster.resolve(egress.outbound.all_roots(), &source))
            .transpose()?;
        let pods = file
            .sandbox
            .kubernetes
            .zip(cluster.as_ref())
            .map(|(pods, cluster)| pods.resolve(cluster.settings.secret.clone(), &source));
        let default_agent = match (&file.default_agent, &agents[..]) {
            (Some(name), _) if agents.iter().all(|agent| agent.name != *name) => {
                return Err(source.error(&["default_agent"], "no agent has that name"));
            }
            (None, [only]) => Some(only.name.clone()),
            (name, _) => name.clone(),
        };
        Ok(Self {
            listen: file.listen,
            tls: file.tls.as_ref().map(|tls| tls.load(&source)).transpose()?.map(Arc::new),
            keepalive: file.keepalive,
            data_dir,
            program,
            previews: file.previews.url,
            backend: BackendChoice {
                kind: backend,
                runtime: file.sandbox.runtime,
                pods: pods.transpose()?,
            },
            cluster,
            limits: file.limits,
            default_agent,
            issuers: file.auth.issuers(&egress.outbound, &source)?,
            allowed_origins: file
                .auth
                .allowed_origins
                .iter()
                .map(|url| url[..url::Position::AfterPort].into())
                .collect(),
            offering: Offering {
                agents,
                max_agents: file.sandbox.max_agents.get(),
                sources,
                retention: file.lifecycle.retention,
                webhooks,
                tenants: file
                    .tenants
                    .into_iter()
                    .map(|(name, tenant)| (name, tenant.settings))
                    .collect(),
            },
            egress: egress.into(),
            skipped,
        })
    }

    /// The first setting in which `new` differs, of those that only a restart can change.
    pub(crate) fn needs_restart(&self, new: &Self) -> Option<&'static str> {
        let changes = [
            ("listen", self.listen != new.listen),
            ("tls, from on to off or back,", self.tls.is_some() != new.tls.is_some()),
            ("data_dir", self.data_dir != new.data_dir),
            ("sandbox, but for max_agents,", self.backend != new.backend),
            (
                "cluster",
                self.cluster.as_ref().map(ClusterConfig::fingerprint)
                    != new.cluster.as_ref().map(ClusterConfig::fingerprint),
            ),
            ("limits", self.limits != new.limits),
        ];
        changes.into_iter().find_map(|(key, has_changed)| has_changed.then_some(key))
    }
}

impl Auth {
    fn issuers(&self, outbound: &Outbound, source: &Source) -> Result<Vec<Arc<Issuer>>> {
        let issuer = |(at, settings): (usize, &IssuerSettings)| {
            let error = |(key, problem): (&str, &str)| {
                source.error(&["auth", "issuers", &at.to_string(), key], problem)
            };
            if self.issuers[..at].iter().any(|earlier| earlier.issuer == settings.issuer) {
                return Err(error(("issuer", "it is listed twice")));
            }
            Issuer::new(settings.clone(), outbound.client(reqwest::redirect::Policy::none())?)
                .map(Arc::new)
                .map_err(error)
        };
        self.issuers.iter().enumerate().map(issuer).collect()
    }
}

impl File {
    fn data_dir(&self, source: &Source) -> Result<PathBuf> {
        match &self.data_dir {
            Some(path) => Ok(source.resolve(path)),
            None => Ok(etcetera::choose_base_strategy()
                .context("this user has no home folder, so set data_dir")?
                .data_dir()
                .join("acpgate")),
        }
    }

    fn check(&self, source: &Source) -> Result<()> {
        let require = |holds: bool, key: &[&str], problem: &str| {
            if holds { Ok(()) } else { Err(source.error(key, problem)) }
        };
        let is_loopback = self.listen.ip().is_loopback();
        let is_local = self.sandbox.backend == BackendKind::Local;
        require(
            is_loopback || self.tls.is_some() || self.behind_tls_proxy,
            &["listen"],
            "beyond loopback, tokens would travel in the clear; add [tls], or set behind_tls_proxy = true",
        )?;
        require(
            !is_local || (is_loopback && !self.behind_tls_proxy),
            &["sandbox", "backend"],
            "the local backend has no resource limits, so it serves loopback only",
        )?;
        require(
            self.sandbox.backend == BackendKind::Docker || self.sandbox.runtime.is_none(),
            &["sandbox", "runtime"],
            "only the docker backend has a runtime",
        )?;

        let has_pods = self.sandbox.backend == BackendKind::Kubernetes;
        require(
            has_pods == self.sandbox.kubernetes.is_some(),
            &["sandbox", "backend"],
            "the kubernetes backend and [sandbox.kubernetes] go together",
        )?;
        require(
            !has_pods || self.cluster.is_some(),
            &["sandbox", "backend"],
            "pods keep their files in snapshots, so this backend needs [cluster]",
        )?;

        let limits = &self.limits;
        let message = ByteSize::kib(64)..=ByteSize::gib(1);
        require(
            message.contains(&limits.message),
            &["limits", "message"],
            "it must be from 64KiB to 1GiB",
        )?;
        require(
            (limits.max_read() as u64..=ByteSize::tib(1).as_u64())
                .contains(&limits.messages_in_flight.as_u64()),
            &["limits", "messages_in_flight"],
            "it must be from twice limits.message to 1TiB",
        )?;
        for (key, count) in [
            ("connections", limits.connections),
            ("requests", limits.requests),
            ("model_calls", limits.model_calls),
        ] {
            require(
                (1..=10_000_000).contains(&count),
                &["limits", key],
                "it must be from 1 to 10,000,000",
            )?;
        }
        check_time(self.keepalive, source, &["keepalive"])?;
        check_time(self.permissions.timeout, source, &["permissions", "timeout"])?;
        for (key, time) in [
            ("headers_timeout", limits.headers_timeout),
            ("disk_check", limits.disk_check),
            ("capacity_wait", limits.capacity_wait),
        ] {
            check_time(time, source, &["limits", key])?;
        }
        check_lifecycle(&self.lifecycle, source, &["lifecycle"])
    }
}

fn check_lifecycle(lifecycle: &Lifecycle, source: &Source, table: &[&str]) -> Result<()> {
    for (key, value) in Table::try_from(lifecycle)? {
        let time = humantime::parse_duration(value.as_str().unwrap_or_default())?;
        // It makes sense to reserve nothing, or to give no grace.
        if !(time.is_zero() && key.ends_with("_grace")) {
            check_time(time, source, &[table, &[&key]].concat())?;
        }
    }
    Ok(())
}

fn check_time(time: Duration, source: &Source, key: &[&str]) -> Result<()> {
    let range = Duration::from_millis(10)..=MAX_TIME;
    if range.contains(&time) {
        Ok(())
    } else {
        Err(source.error(key, "it must be from 10ms to 3650 days"))
    }
}

/// The last part of `key` is a name that stands in URLs.
fn check_name(key: &[&str], source: &Source) -> Result<()> {
    let is_plain = |name: &&str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    if key.last().is_some_and(is_plain) {
        Ok(())
    } else {
        Err(source.error(key, "a name is made of letters, digits, - and _"))
    }
}
