//! A sandbox's pod, under the restricted profile of Pod Security.

use k8s_openapi::DeepMerge;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::porter::{self, GOODS, READY_PORT};
use super::{Pods, name_of};
use crate::sandbox::backend::{EMPTY_IMAGE, Plan};
use crate::sandbox::{SHIM_PATH, WORKSPACE};

pub(super) const PORTER: &str = "porter";
pub(super) const AGENT: &str = "agent";
pub(super) const OWNER_LABEL: &str = "acpgate/owner";
pub(super) const NODE_LABEL: &str = "acpgate/node";
pub(super) const INSTALLATION_LABEL: &str = "acpgate/installation";
/// Beside a session's files, the volume has its mounts.
const ROOM_FOR_MOUNTS: u64 = 2 << 30;

pub(super) fn eviction_annotations(may_go: bool) -> Value {
    json!({
        "cluster-autoscaler.kubernetes.io/safe-to-evict": may_go.to_string(),
        "karpenter.sh/do-not-disrupt": (!may_go).to_string(),
    })
}

impl Pods {
    pub(super) fn manifest(&self, plan: &Plan) -> Pod {
        let (settings, limits) = (&self.settings, plan.resources);
        let confined = json!({ "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": { "drop": ["ALL"] } });
        let porter = json!({
            "name": PORTER,
            "image": settings.image,
            "command": ["acpgate", "porter"],
            "env": [{ "name": porter::CREDENTIAL, "value": json!(self.identity.credential_for(plan.id)).to_string() }],
            // It goes on beside the agent, which starts when the probe says that all is delivered.
            "restartPolicy": "Always",
            "startupProbe": { "tcpSocket": { "port": READY_PORT }, "periodSeconds": 1, "failureThreshold": settings.schedule_timeout.as_secs() + 1 },
            "volumeMounts": [{ "name": "files", "mountPath": GOODS }],
            "resources": { "requests": { "cpu": "10m", "memory": "16Mi" }, "limits": { "memory": "256Mi" } },
            "securityContext": confined,
        });
        let mounts = plan.mounts.iter().map(|mount| json!({ "name": "files", "subPath": porter::place_of(&mount.target), "mountPath": mount.target, "readOnly": !mount.writable }));
        let agent = json!({
            "name": AGENT,
            "image": if plan.image == EMPTY_IMAGE { &settings.image } else { &plan.image },
            "command": [SHIM_PATH],
            "workingDir": WORKSPACE,
            "volumeMounts": Value::from_iter(mounts.chain([json!({ "name": "tmp", "mountPath": "/tmp" })])),
            "resources": {
                "requests": { "cpu": format!("{}m", (limits.cpus * 10.0).ceil()), "memory": (limits.memory.as_u64() / 4).to_string(), "ephemeral-storage": (plan.disk.as_u64() / 10).to_string() },
                "limits": { "cpu": format!("{}m", (limits.cpus * 1000.0).ceil()), "memory": limits.memory.as_u64().to_string() },
            },
            "securityContext": confined,
        });
        let mut labels = json!({ "app.kubernetes.io/name": "acpgate-sandbox", OWNER_LABEL: settings.owner, INSTALLATION_LABEL: self.installation });
        if let Some(cluster) = &self.cluster {
            labels[NODE_LABEL] = json!(cluster.node());
        }
        let mut annotations = eviction_annotations(true);
        annotations["acpgate/agent"] = json!(plan.agent);
        let pod = json!({
            "metadata": {
                "name": name_of(plan.id),
                "labels": labels,
                "annotations": annotations,
                "ownerReferences": [{ "apiVersion": "v1", "kind": "ConfigMap", "name": settings.owner, "uid": self.owner_uid, "controller": true }],
            },
            "spec": {
                // A lack of memory can kill the whole container. The next shim then saves its files.
                "restartPolicy": "OnFailure",
                "hostname": "sandbox",
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 1,
                // The shim and the agent's tools are this machine's.
                "nodeSelector": { "kubernetes.io/os": "linux", "kubernetes.io/arch": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" } },
                "securityContext": { "runAsNonRoot": true, "runAsUser": plan.user.uid, "runAsGroup": plan.user.gid, "seccompProfile": { "type": "RuntimeDefault" } },
                "volumes": [
                    { "name": "files", "emptyDir": { "sizeLimit": (plan.disk.as_u64() + ROOM_FOR_MOUNTS).to_string() } },
                    { "name": "tmp", "emptyDir": { "medium": "Memory", "sizeLimit": limits.tmp.as_u64().to_string() } },
                ],
                "initContainers": [porter],
                "containers": [agent],
            },
        });
        let mut pod: Pod = serde_json::from_value(pod).expect("it is a pod");
        pod.merge_from(self.template.clone());
        pod
    }
}
