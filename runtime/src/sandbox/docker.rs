//! Sandboxes as containers, through the Docker API.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use async_trait::async_trait;
use bollard::errors::Error as DockerError;
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, Mount, MountType,
};
use bollard::query_parameters::{
    CreateContainerOptionsBuilder, CreateImageOptionsBuilder, EventsOptionsBuilder,
    ListContainersOptionsBuilder, RemoveContainerOptionsBuilder, WaitContainerOptionsBuilder,
};
use bytesize::ByteSize;
use dashmap::DashMap;
use futures_util::{StreamExt, TryStreamExt};
use tokio::time::timeout;

use super::backend::{Backend, EMPTY_IMAGE, Ending, Plan};
use super::{Layout, SHIM_PATH, WORKSPACE};
use crate::id::SandboxId;
use crate::{Context, Reason, Result};

const INSTALLATION_LABEL: &str = "acpgate.installation";
const SANDBOX_LABEL: &str = "acpgate.sandbox";
const AGENT_LABEL: &str = "acpgate.agent";
/// Docker reserves the name `scratch`, so the gateway imports an empty image under this one.
const EMPTY_IMAGE_TAG: &str = "localhost/acpgate-empty:1";
const CPU_PERIOD_MICROS: i64 = 100_000;
const REMOVAL_TIMEOUT: Duration = Duration::from_secs(30);
const PROGRESS_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Docker {
    client: bollard::Docker,
    installation: String,
    runtime: Option<String>,
    /// If the gateway is in a container itself: its mounts, and their paths for the daemon.
    own_mounts: Vec<(PathBuf, PathBuf)>,
    /// One pull of an image at a time.
    pulls: DashMap<String, Arc<tokio::sync::Mutex<()>>>,
}

impl Docker {
    pub(super) async fn connect(data_dir: &Path, runtime: Option<String>) -> Result<Self> {
        let client = async { bollard::Docker::connect_with_defaults()?.negotiate_version().await };
        let client = client.await.or_fail(Reason::AgentStartFailed, "Docker does not answer")?;
        let own_mounts = own_mounts(&client).await;
        let mut docker = Self {
            client,
            installation: String::new(),
            runtime,
            own_mounts,
            pulls: DashMap::new(),
        };
        docker.installation = Layout::installation(&docker.for_daemon(data_dir));
        Ok(docker)
    }

    fn for_daemon(&self, path: &Path) -> PathBuf {
        let within = self
            .own_mounts
            .iter()
            .filter_map(|(here, there)| Some((here, there.join(path.strip_prefix(here).ok()?))));
        within.max().map_or_else(|| path.into(), |(_, there)| there)
    }

    async fn import_empty_image(&self) -> Result<(), DockerError> {
        let options = CreateImageOptionsBuilder::new().from_src("-").repo(EMPTY_IMAGE_TAG).build();
        let empty_tar = bollard::body_full(vec![0; 1024].into());
        self.client
            .create_image(Some(options), Some(empty_tar), None)
            .map_ok(drop)
            .try_collect()
            .await
    }

    async fn pull(&self, image: &str) -> Result<(), DockerError> {
        tracing::info!(image, "pulling the image");
        // With no tag, the API would pull every tag.
        let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains(':'));
        let options = CreateImageOptionsBuilder::new().from_image(image).tag(if has_tag {
            ""
        } else {
            "latest"
        });

        let mut updates = self.client.create_image(Some(options.build()), None, None);
        let mut layers = HashMap::new();
        let mut reported = Instant::now();
        let downloaded = |layers: &HashMap<_, i64>| ByteSize(layers.values().sum::<i64>() as u64);
        while let Some(update) = updates.try_next().await? {
            if update.status.as_deref() == Some("Downloading") {
                layers.insert(
                    update.id,
                    update.progress_detail.and_then(|layer| layer.current).unwrap_or(0),
                );
            }
            if reported.elapsed() >= PROGRESS_EVERY {
                tracing::info!(image, downloaded = %downloaded(&layers), "pulling the image");
                reported = Instant::now();
            }
        }
        tracing::info!(image, downloaded = %downloaded(&layers), "pulled the image");
        Ok(())
    }

    fn container(&self, plan: &Plan) -> ContainerCreateBody {
        let limits = plan.resources;
        let mounts = plan.mounts.iter().map(|mount| Mount {
            typ: Some(MountType::BIND),
            source: Some(self.for_daemon(&mount.source).display().to_string()),
            target: Some(mount.target.display().to_string()),
            read_only: Some(!mount.writable),
            ..Mount::default()
        });
        let host = HostConfig {
            network_mode: Some("none".into()),
            readonly_rootfs: Some(true),
            cap_drop: Some(vec!["ALL".into()]),
            security_opt: Some(vec!["no-new-privileges".into()]),
            memory: Some(limits.memory.as_u64() as i64),
            memory_swap: Some(limits.memory.as_u64() as i64),
            cpu_period: Some(CPU_PERIOD_MICROS),
            cpu_quota: Some((limits.cpus * CPU_PERIOD_MICROS as f64) as i64),
            pids_limit: Some(limits.processes.into()),
            tmpfs: Some(strings([(
                "/tmp",
                &format!("exec,nosuid,nodev,mode=1777,size={}", limits.tmp.as_u64()),
            )])),
            mounts: Some(mounts.collect()),
            init: Some(false),
            runtime: self.runtime.clone(),
            // A sandbox whose gateway never comes back leaves nothing behind.
            auto_remove: Some(true),
            log_config: Some(HostConfigLogConfig { typ: Some("none".into()), config: None }),
            ..HostConfig::default()
        };
        ContainerCreateBody {
            image: Some(tag_of(&plan.image).into()),
            entrypoint: Some(vec![SHIM_PATH.into()]),
            user: Some(format!("{}:{}", plan.user.uid, plan.user.gid)),
            working_dir: Some(WORKSPACE.into()),
            hostname: Some("sandbox".into()),
            healthcheck: Some(HealthConfig {
                test: Some(vec!["NONE".into()]),
                ..HealthConfig::default()
            }),
            labels: Some(strings([
                (INSTALLATION_LABEL, &self.installation),
                (SANDBOX_LABEL, &plan.id.to_string()),
                (AGENT_LABEL, &plan.agent),
            ])),
            host_config: Some(host),
            ..ContainerCreateBody::default()
        }
    }
}

#[async_trait]
impl Backend for Docker {
    async fn ping(&self) -> Result<()> {
        self.client
            .ping()
            .await
            .map(drop)
            .or_fail(Reason::AgentStartFailed, "Docker does not answer")
    }

    async fn version(&self) -> Result<String> {
        let version = self
            .client
            .version()
            .await
            .or_fail(Reason::AgentStartFailed, "Docker does not answer")?;
        Ok(version.version.unwrap_or_default())
    }

    async fn has(&self, image: &str) -> Result<bool> {
        match self
            .client
            .inspect_image(tag_of(image), None::<bollard::query_parameters::InspectImageOptions>)
            .await
        {
            Err(error) if status(&error) == Some(404) => Ok(false),
            found => found.map(|_| true).or_fail(
                Reason::AgentStartFailed,
                &format!("Docker cannot look up the image {image}"),
            ),
        }
    }

    async fn prepare(&self, image: &str) -> Result<()> {
        let image = tag_of(image);
        let pull = self.pulls.entry(image.into()).or_default().clone();
        let _alone = pull.lock().await;
        if self.has(image).await? {
            return Ok(());
        }
        let missing = |why: &dyn std::fmt::Display| {
            Reason::AgentStartFailed.because(format!("the image {image} is missing, and {why}"))
        };
        if image == EMPTY_IMAGE_TAG {
            self.import_empty_image()
                .await
                .map_err(|error| missing(&"cannot be made").with_detail(error))
        } else if image.starts_with("localhost/") {
            Err(missing(&"must be built on the gateway's machine"))
        } else {
            self.pull(image)
                .await
                .map_err(|error| missing(&format_args!("cannot be pulled: {error}")))
        }
    }

    async fn start(&self, plan: &Plan) -> Result<()> {
        let name = name_of(plan.id);
        let options = CreateContainerOptionsBuilder::new().name(&name).build();
        let started = async {
            self.client.create_container(Some(options), self.container(plan)).await?;
            self.client.start_container(&name, None).await
        };
        started
            .await
            .map(drop)
            .or_fail(Reason::AgentStartFailed, "Docker did not start the container")
    }

    async fn wait(&self, id: SandboxId) -> Ending {
        let name = name_of(id);
        let account = match self.client.wait_container(&name, None).next().await {
            Some(Err(DockerError::DockerContainerWaitError { code, .. })) => {
                format!("exit code {code}")
            }
            Some(Err(error)) => error.to_string(),
            Some(Ok(_)) | None => "exit code 0".into(),
        };
        // The container may be gone by now, but the daemon remembers its latest events.
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let kills = EventsOptionsBuilder::new()
            .since("1")
            .until(&format!("{}.{:09}", now.as_secs(), now.subsec_nanos()))
            .filters(&HashMap::from([("container", vec![&*name]), ("event", vec!["oom"])]));
        let out_of_memory =
            matches!(self.client.events(Some(kills.build())).next().await, Some(Ok(_)));
        Ending { out_of_memory, account, ..Ending::default() }
    }

    async fn remove(&self, id: SandboxId) -> Result<()> {
        let (name, options) =
            (name_of(id), RemoveContainerOptionsBuilder::new().force(true).v(true));
        match self.client.remove_container(&name, Some(options.build())).await {
            Err(error) if status(&error) == Some(404) => Ok(()),
            // Docker is removing it already.
            Err(error) if status(&error) == Some(409) => {
                let gone = WaitContainerOptionsBuilder::new().condition("removed").build();
                let waited =
                    timeout(REMOVAL_TIMEOUT, self.client.wait_container(&name, Some(gone)).next())
                        .await;
                waited.map(drop).or_fail(Reason::Internal, "Docker did not remove the container")
            }
            removed => removed.or_fail(Reason::Internal, "Docker did not remove the container"),
        }
    }

    async fn list(&self) -> Result<Vec<SandboxId>> {
        let ours =
            HashMap::from([("label", vec![format!("{INSTALLATION_LABEL}={}", self.installation)])]);
        let options = ListContainersOptionsBuilder::new().all(true).filters(&ours).build();
        let containers = self.client.list_containers(Some(options)).await;
        let containers =
            containers.or_fail(Reason::Internal, "Docker did not list its containers")?;
        Ok(containers
            .into_iter()
            .filter_map(|container| container.labels?.get(SANDBOX_LABEL)?.parse().ok())
            .collect())
    }
}

/// Docker mounts a container's `/etc/hostname` from a folder that is named after it.
async fn own_mounts(client: &bollard::Docker) -> Vec<(PathBuf, PathBuf)> {
    let table = std::fs::read_to_string("/proc/self/mountinfo").unwrap_or_default();
    let source =
        table.lines().find_map(|line| line.split_once(" /etc/hostname ")).map(|(before, _)| before);
    let id = source.and_then(|source| source.split('/').rfind(|step| step.len() == 64));
    let Some(id) = id else { return Vec::new() };
    let mounts = client
        .inspect_container(id, None)
        .await
        .ok()
        .and_then(|own| own.mounts)
        .unwrap_or_default();
    mounts
        .into_iter()
        .filter_map(|mount| Some((mount.destination?.into(), mount.source?.into())))
        .collect()
}

fn name_of(id: SandboxId) -> String {
    format!("acpgate-{id}")
}

fn tag_of(image: &str) -> &str {
    if image == EMPTY_IMAGE { EMPTY_IMAGE_TAG } else { image }
}

fn status(error: &DockerError) -> Option<u16> {
    match error {
        DockerError::DockerResponseServerError { status_code, .. } => Some(*status_code),
        _ => None,
    }
}

fn strings<const N: usize>(pairs: [(&str, &str); N]) -> HashMap<String, String> {
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}
