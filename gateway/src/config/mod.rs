//! The configuration: read, checked, and with its secrets and presets filled in.

mod agent;
mod secret;
mod source;

use std::collections::{BTreeMap, HashMap};
use std::net::{Ipv4Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use acpgate_runtime::settings::{AgentSpec, Lifecycle, Limits, Permissions};
use acpgate_runtime::{BackendChoice, BackendKind};
use anyhow::{Context, Result};
use bytesize::ByteSize;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::Deserialize;
use toml::Table;

use agent::{AgentTable, PRESETS, Shared};
use source::Source;
pub(crate) use source::read_text;

use crate::egress::Route;

/// No time in a configuration may pass this, so that adding it to a clock cannot overflow.
const MAX_TIME: Duration = Duration::from_secs(3650 * 24 * 60 * 60);

pub(crate) struct Config {
    pub(crate) listen: SocketAddr,
    pub(crate) tls: Option<CertifiedKey>,
    pub(crate) keepalive: Duration,
    pub(crate) data_dir: PathBuf,
    pub(crate) backend: BackendChoice,
    pub(crate) max_agents: usize,
    pub(crate) limits: Limits,
    pub(crate) agents: Vec<AgentSpec>,
    pub(crate) default_agent: Option<String>,
    /// By the name of their agent.
    pub(crate) routes: HashMap<String, Route>,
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

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Tls {
    cert: PathBuf,
    key: PathBuf,
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Sandbox {
    backend: BackendKind,
    max_agents: NonZeroUsize,
    runtime: Option<String>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            backend: BackendKind::Docker,
            max_agents: const { NonZeroUsize::new(64).unwrap() },
            runtime: None,
        }
    }
}

impl Config {
    /// Only the data folder, for commands that need no secret of an agent's.
    pub(crate) fn data_dir(path: Option<&Path>) -> Result<PathBuf> {
        let source = path.map_or_else(|| Ok(Source::empty()), Source::read)?;
        source.parse::<File>()?.data_dir(&source)
    }

    pub(crate) fn load(path: Option<&Path>) -> Result<Self> {
        let source = path.map_or_else(|| Ok(Source::empty()), Source::read)?;
        let file: File = source.parse()?;
        file.check(&source)?;
        let Layers { lifecycle, agents: mut tables } = source.parse()?;
        let backend = path.map(|_| file.sandbox.backend);
        let shared = Shared { source: &source, lifecycle, backend, permissions: &file.permissions };

        if file.agents.is_empty() {
            tables.extend(PRESETS.iter().map(|(name, _)| {
                (name.to_string(), Table::from_iter([("preset".into(), (*name).into())]))
            }));
        }
        let (mut agents, mut routes, mut skipped) = (Vec::new(), HashMap::new(), Vec::new());
        for (name, table) in tables {
            let table = AgentTable::merged(&name, table, &shared)?;
            if let Some(key) = table
                .api_key
                .as_ref()
                .filter(|key| file.agents.is_empty() && key.read(&source).is_err())
            {
                skipped.push((name, key.to_string()));
                continue;
            }
            let (spec, route) = table.resolve(&name, &shared)?;
            agents.push(spec);
            routes.extend(route.map(|route| (name, route)));
        }

        let default_agent = match (&file.default_agent, &agents[..]) {
            (Some(name), _) if agents.iter().all(|agent| agent.name != *name) => {
                return Err(source.error(&["default_agent"], "no agent has that name"));
            }
            (None, [only]) => Some(only.name.clone()),
            (name, _) => name.clone(),
        };
        Ok(Self {
            listen: file.listen,
            tls: file.tls.as_ref().map(|tls| tls.load(&source)).transpose()?,
            keepalive: file.keepalive,
            data_dir: file.data_dir(&source)?,
            backend: BackendChoice { kind: backend, runtime: file.sandbox.runtime },
            max_agents: file.sandbox.max_agents.get(),
            limits: file.limits,
            agents,
            default_agent,
            routes,
            skipped,
        })
    }
}

impl File {
    fn data_dir(&self, source: &Source) -> Result<PathBuf> {
        match &self.data_dir {
            Some(path) => Ok(source.resolve(path)),
            None => Ok(dirs::data_dir()
                .context("this user has no home folder, so set data_dir")?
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
            !is_local || self.sandbox.runtime.is_none(),
            &["sandbox", "runtime"],
            "only the docker backend has a runtime",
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

impl Tls {
    fn load(&self, source: &Source) -> Result<CertifiedKey> {
        let chain = read_text(&source.resolve(&self.cert)).and_then(|pem| {
            let chain: Vec<_> =
                CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
            Some(chain)
                .filter(|chain| !chain.is_empty())
                .context("the file holds no PEM certificate")
        });
        let chain = chain.map_err(|problem| source.error(&["tls", "cert"], problem))?;
        let key = read_text(&source.resolve(&self.key)).and_then(|pem| {
            // The parser's own errors quote the file.
            let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())
                .ok()
                .context("the file holds no unencrypted PEM private key")?;
            let provider = rustls::crypto::aws_lc_rs::default_provider();
            CertifiedKey::from_der(chain, key, &provider).context("it is not the certificate's key")
        });
        key.map_err(|problem| source.error(&["tls", "key"], problem))
    }
}
