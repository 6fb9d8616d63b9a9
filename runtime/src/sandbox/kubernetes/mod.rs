//! Sandboxes as pods. A pod shares no file with the gateway, so its [`porter`] takes delivery of its
//! mounts, and carries its link.

mod manifest;
pub mod porter;
mod status;
mod visit;

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use dashmap::DashMap;
use futures_util::{FutureExt, StreamExt};
use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use kube::api::{DeleteParams, ListParams, Patch, WatchEvent, WatchParams};
use kube::{Api, Client, Config, ResourceExt};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use manifest::{AGENT, INSTALLATION_LABEL, NODE_LABEL, OWNER_LABEL, PORTER};

use super::backend::{Backend, Ending, Plan};
use crate::cluster::{Cluster, Identity};
use crate::link::Listener;
use crate::settings::Mount;
use crate::{Context, Reason, Result, SandboxId};

const RETRY: Duration = Duration::from_secs(1);
/// A watch that is quiet for this long is begun anew, and any other call fails.
const SILENCE: Duration = Duration::from_secs(60);
const NO_ANSWER: &str = "Kubernetes does not answer";

#[derive(Clone)]
pub struct PodSettings {
    /// That of the gateway's own credentials, if unset.
    pub namespace: Option<String>,
    /// The gateway's own, for the porter.
    pub image: String,
    /// The ConfigMap that owns the pods.
    pub owner: String,
    pub require_isolation: bool,
    /// For scheduling, pulling and delivery.
    pub schedule_timeout: Duration,
    /// Part of a pod, which is laid over each.
    pub template: Value,
    /// The cluster's.
    pub secret: SecretString,
}

impl PartialEq for PodSettings {
    fn eq(&self, other: &Self) -> bool {
        let all = |it: &Self| {
            json!([
                it.namespace,
                it.image,
                it.owner,
                it.require_isolation,
                it.schedule_timeout,
                it.template,
                it.secret.expose_secret()
            ])
        };
        all(self) == all(other)
    }
}

pub(super) struct Kubernetes(Arc<Pods>);

struct Pods {
    api: Api<Pod>,
    client: Client,
    settings: PodSettings,
    template: Pod,
    owner_uid: String,
    identity: Identity,
    /// With the node, it marks the pods that this backend has made.
    installation: String,
    cluster: Option<Arc<Cluster>>,
    addresses: DashMap<SandboxId, IpAddr>,
}

impl Kubernetes {
    pub(super) async fn connect(
        installation: String,
        settings: PodSettings,
        cluster: Option<Arc<Cluster>>,
    ) -> Result<Self> {
        let template = serde_json::from_value(settings.template.clone())
            .or_fail(Reason::AgentStartFailed, "pod_template is not part of a pod")?;
        rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
        let no_credentials = "there are no credentials for Kubernetes";
        let mut config = Config::infer().await.or_fail(Reason::AgentStartFailed, no_credentials)?;
        config.read_timeout = Some(SILENCE);
        let client = Client::try_from(config).or_fail(Reason::AgentStartFailed, no_credentials)?;
        let namespace =
            settings.namespace.clone().unwrap_or_else(|| client.default_namespace().into());
        let owner =
            Api::<ConfigMap>::namespaced(client.clone(), &namespace).get(&settings.owner).await;
        let owner = owner.or_fail(
            Reason::AgentStartFailed,
            &format!("the ConfigMap {namespace}/{} cannot be read", settings.owner),
        )?;
        Ok(Self(Arc::new(Pods {
            api: Api::namespaced(client.clone(), &namespace),
            client,
            template,
            owner_uid: owner.uid().unwrap_or_default(),
            identity: Identity::new(&settings.secret),
            installation,
            settings,
            cluster,
            addresses: DashMap::new(),
        })))
    }
}

impl Pods {
    /// Shows `look` each state of a pod, or that there is none, until it has an answer.
    async fn until<T>(&self, id: SandboxId, mut look: impl FnMut(Option<&Pod>) -> Option<T>) -> T {
        let only = format!("metadata.name={}", name_of(id));
        loop {
            if let Ok(found) = self.api.list(&ListParams::default().fields(&only)).await {
                if let Some(answer) = look(found.items.first()) {
                    return answer;
                }
                let changes = self
                    .api
                    .watch(
                        &WatchParams::default().fields(&only),
                        found.metadata.resource_version.as_deref().unwrap_or("0"),
                    )
                    .await;
                let mut changes = futures_util::stream::iter(changes).flatten().boxed();
                while let Some(Ok(change)) = changes.next().await {
                    let answer = match change {
                        WatchEvent::Added(pod) | WatchEvent::Modified(pod) => look(Some(&pod)),
                        WatchEvent::Deleted(_) => look(None),
                        WatchEvent::Bookmark(_) => None,
                        WatchEvent::Error(_) => break,
                    };
                    if let Some(answer) = answer {
                        return answer;
                    }
                }
            }
            sleep(RETRY).await;
        }
    }

    /// Returns the pod's address. `hindrance` says what it last waited for.
    async fn until_running(
        &self,
        id: SandboxId,
        container: &str,
        hindrance: &mut String,
    ) -> Result<IpAddr> {
        let look = |pod: Option<&Pod>| {
            *hindrance = pod.map(status::hindrance).unwrap_or_default();
            status::failure(pod)
                .map(Err)
                .or_else(|| status::address_if_running(pod?, container).map(Ok))
        };
        self.until(id, look).await
    }

    async fn address(&self, id: SandboxId) -> io::Result<IpAddr> {
        if let Some(known) = self.addresses.get(&id) {
            return Ok(*known);
        }
        let found =
            self.until(id, |pod| pod.and_then(|pod| status::address_if_running(pod, PORTER))).await;
        Ok(*self.addresses.entry(id).or_insert(found))
    }
}

#[async_trait]
impl Backend for Kubernetes {
    async fn ping(&self) -> Result<()> {
        self.version().await.map(drop)
    }

    async fn version(&self) -> Result<String> {
        Ok(self
            .0
            .client
            .apiserver_version()
            .await
            .or_fail(Reason::AgentStartFailed, NO_ANSWER)?
            .git_version)
    }

    /// Each machine of the cluster pulls for itself.
    async fn has(&self, _: &str) -> Result<bool> {
        Ok(true)
    }

    async fn prepare(&self, _: &str) -> Result<()> {
        Ok(())
    }

    async fn start(&self, plan: &Plan) -> Result<()> {
        let (pods, mut hindrance) = (&self.0, String::new());
        let starting = async {
            let made = pods.api.create(&Default::default(), &pods.manifest(plan)).await;
            made.or_fail(Reason::AgentStartFailed, "Kubernetes refused the agent's pod")?;
            let address = pods.until_running(plan.id, PORTER, &mut hindrance).await?;
            pods.addresses.insert(plan.id, address);
            tokio::select! {
                delivered = pods.deliver(plan) => delivered?,
                failure = pods.until(plan.id, status::failure) => return Err(failure),
            }
            pods.until_running(plan.id, AGENT, &mut hindrance).await.map(drop)
        };
        let limit = pods.settings.schedule_timeout;
        let late = |hindrance| {
            Reason::AgentStartFailed.because(format!(
                "the agent's pod did not start within {}{hindrance}",
                humantime::format_duration(limit)
            ))
        };
        timeout(limit, starting).await.map_err(|_| late(&hindrance))?
    }

    fn listen(&self, id: SandboxId, _: &Path, epoch: u64) -> io::Result<Listener> {
        let pods = self.0.clone();
        Ok(Listener::remote(Box::new(move || pods.clone().next_stream(id, epoch).boxed())))
    }

    async fn protect(&self, id: SandboxId) {
        let patch = Patch::Merge(
            json!({ "metadata": { "annotations": manifest::eviction_annotations(false) } }),
        );
        if let Err(error) = self.0.api.patch(&name_of(id), &Default::default(), &patch).await {
            tracing::warn!(sandbox = %id, %error, "a pod could not be marked as busy");
        }
    }

    async fn collect(&self, id: SandboxId, mount: &Mount) -> Result<()> {
        self.0
            .collect(id, mount)
            .await
            .or_fail(Reason::AgentStartFailed, "the pod's files could not be fetched")
    }

    async fn wait(&self, id: SandboxId) -> Ending {
        self.0.until(id, status::ending).await
    }

    async fn remove(&self, id: SandboxId) -> Result<()> {
        match self.0.api.delete(&name_of(id), &DeleteParams::default()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {}
            removed => {
                removed.map(drop).or_fail(Reason::Internal, "Kubernetes did not delete the pod")?
            }
        }
        self.0.addresses.remove(&id);
        Ok(())
    }

    async fn list(&self) -> Result<Vec<SandboxId>> {
        let Pods { api, settings, installation, cluster, .. } = &*self.0;
        let all = api
            .list_metadata(
                &ListParams::default().labels(&format!("{OWNER_LABEL}={}", settings.owner)),
            )
            .await;
        let mut ids = Vec::new();
        for pod in all
            .or_fail(Reason::Internal, NO_ANSWER)?
            .iter()
            .filter(|pod| pod.metadata.deletion_timestamp.is_none())
        {
            let label = |name| pod.labels().get(name).map_or("", String::as_str);
            let is_ours = match (cluster, label(NODE_LABEL).parse()) {
                (Some(cluster), Ok(node)) if node != cluster.node() => {
                    !cluster.is_member(node).await?
                }
                (cluster, node) => {
                    cluster.is_some() == node.is_ok() && label(INSTALLATION_LABEL) == installation
                }
            };
            ids.extend(
                pod.name_any()
                    .strip_prefix("acpgate-")
                    .and_then(|id| id.parse::<SandboxId>().ok())
                    .filter(|_| is_ours),
            );
        }
        Ok(ids)
    }
}

fn name_of(id: SandboxId) -> String {
    format!("acpgate-{id}")
}
