//! The `[cluster]` and `[sandbox.kubernetes]` tables.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use acpgate_runtime::settings::{ClusterSettings, PodSettings};
use anyhow::{Result, anyhow};
use aws_lc_rs::hmac;
use rustls::pki_types::CertificateDer;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use super::secret::{Secret, Text};
use super::source::Source;
use super::{check_time, tls};

const MIN_SECRET: usize = 32;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ClusterTable {
    database_url: Secret,
    database_ca_file: Option<PathBuf>,
    snapshots: Url,
    listen: SocketAddr,
    advertise: Option<Text>,
    secret: Secret,
    #[serde(default, with = "humantime_serde")]
    lease: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    drain_delay: Option<Duration>,
    #[serde(default, with = "humantime_serde")]
    drain_timeout: Option<Duration>,
}

pub(crate) struct ClusterConfig {
    pub(crate) settings: ClusterSettings,
    /// How long a node that is told to stop goes on serving, so that the balancer notices.
    pub(crate) drain_delay: Duration,
    /// How long it then waits for turns that no other node could go on with.
    pub(crate) drain_timeout: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KubernetesTable {
    namespace: Option<String>,
    image: String,
    owner: String,
    require_isolation: Option<bool>,
    #[serde(default, with = "humantime_serde")]
    schedule_timeout: Option<Duration>,
    /// A table, or JSON in a string.
    pod_template: Option<Value>,
}

impl ClusterTable {
    pub(super) fn secret(&self, source: &Source) -> Result<SecretString> {
        let long_enough = |secret: SecretString| {
            Some(secret).filter(|secret| secret.expose_secret().len() >= MIN_SECRET)
        };
        let secret = self.secret.read(source).and_then(|secret| {
            long_enough(secret).ok_or_else(|| {
                anyhow!("it needs {MIN_SECRET} characters; try `openssl rand -hex 32`")
            })
        });
        secret.map_err(|problem| source.error(&["cluster", "secret"], problem))
    }

    /// `roots` are those that all outbound traffic trusts.
    pub(super) fn resolve(
        &self,
        mut roots: Vec<CertificateDer<'static>>,
        source: &Source,
    ) -> Result<ClusterConfig> {
        let error = |key| move |problem: anyhow::Error| source.error(&["cluster", key], problem);
        let listen = self.listen;
        let advertise = self
            .advertise
            .as_ref()
            .map(|host| host.read(source))
            .transpose()
            .map_err(error("advertise"))?;
        if listen.ip().is_unspecified() && advertise.is_none() {
            return Err(error("listen")(anyhow!(
                "the other nodes cannot call that address, so set cluster.advertise"
            )));
        } else if listen.ip().is_loopback() && advertise.is_some() {
            return Err(error("listen")(anyhow!("no other machine can call a loopback address")));
        } else if !matches!(self.snapshots.scheme(), "s3" | "file") {
            return Err(error("snapshots")(anyhow!(
                "give s3://BUCKET/PREFIX, or file:///PATH on a shared disk"
            )));
        }
        if let Some(file) = &self.database_ca_file {
            roots.extend(
                tls::certificates(&source.resolve(file)).map_err(error("database_ca_file"))?,
            );
        }
        let [lease, drain_delay, drain_timeout] =
            [(self.lease, 10), (self.drain_delay, 5), (self.drain_timeout, 60)]
                .map(|(time, usual)| time.unwrap_or(Duration::from_secs(usual)));
        if lease < Duration::from_secs(1) {
            return Err(error("lease")(anyhow!("it must be at least 1s")));
        }
        [("lease", lease), ("drain_delay", drain_delay), ("drain_timeout", drain_timeout)]
            .into_iter()
            .try_for_each(|(key, time)| check_time(time, source, &["cluster", key]))?;
        let settings = ClusterSettings {
            database_url: self.database_url.read_key(source).map_err(error("database_url"))?,
            snapshots: self.snapshots.clone(),
            listen,
            advertise: advertise.map(|host| host.expose_secret().into()),
            secret: self.secret(source)?,
            lease,
            roots,
        };
        Ok(ClusterConfig { settings, drain_delay, drain_timeout })
    }
}

impl ClusterConfig {
    /// Differs between two that need a restart to change from one to the other.
    pub(super) fn fingerprint(&self) -> Value {
        let it = &self.settings;
        json!([
            it.database_url.expose_secret(),
            it.snapshots,
            it.listen,
            it.advertise,
            it.secret.expose_secret(),
            it.lease
        ])
    }
}

/// The key for one purpose, which is the same on every node.
pub(super) fn derive_key(secret: &SecretString, purpose: &str) -> SecretString {
    hex::encode(hmac::sign(
        &hmac::Key::new(hmac::HMAC_SHA256, secret.expose_secret().as_bytes()),
        purpose.as_bytes(),
    ))
    .into()
}

impl KubernetesTable {
    pub(super) fn resolve(self, secret: SecretString, source: &Source) -> Result<PodSettings> {
        let key = |key| ["sandbox", "kubernetes", key];
        let template = match self.pod_template {
            Some(Value::String(json)) => serde_json::from_str(&json)
                .map_err(|problem| source.error(&key("pod_template"), problem))?,
            template => template.unwrap_or(json!({})),
        };
        let schedule_timeout = self.schedule_timeout.unwrap_or(Duration::from_secs(5 * 60));
        check_time(schedule_timeout, source, &key("schedule_timeout"))?;
        let require_isolation = self.require_isolation.unwrap_or(true);
        Ok(PodSettings {
            namespace: self.namespace,
            image: self.image,
            owner: self.owner,
            require_isolation,
            schedule_timeout,
            template,
            secret,
        })
    }
}
