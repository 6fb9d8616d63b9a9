//! What a pod's status means for its sandbox.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::{ContainerState, Pod};

use super::manifest::AGENT;
use crate::sandbox::Ending;
use crate::{Error, Reason};

/// A container that waits for one of these would wait for ever, or for longer than anyone will.
const HOPELESS: [&str; 7] = [
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "InvalidImageName",
    "CreateContainerConfigError",
    "RunContainerError",
    "CrashLoopBackOff",
];

/// Each container's name, image and state.
fn containers(pod: &Pod) -> impl Iterator<Item = (&str, &str, &ContainerState)> {
    let all = pod
        .status
        .iter()
        .flat_map(|status| status.init_container_statuses.iter().chain(&status.container_statuses))
        .flatten();
    all.filter_map(|container| {
        Some((&*container.name, &*container.image, container.state.as_ref()?))
    })
}

pub(super) fn address_if_running(pod: &Pod, container: &str) -> Option<IpAddr> {
    containers(pod).find(|(name, _, state)| *name == container && state.running.is_some())?;
    pod.status.as_ref()?.pod_ip.as_ref()?.parse().ok()
}

/// What keeps it from being scheduled, to follow a sentence.
pub(super) fn hindrance(pod: &Pod) -> String {
    let mut conditions = pod.status.iter().flat_map(|status| &status.conditions).flatten();
    let unscheduled = conditions
        .find(|condition| condition.type_ == "PodScheduled" && condition.status == "False");
    unscheduled
        .map(|condition| {
            format!(
                "; it cannot be scheduled: {}",
                condition.message.as_deref().unwrap_or_default()
            )
        })
        .unwrap_or_default()
}

/// Why it will not start, if that is clear.
pub(super) fn failure(pod: Option<&Pod>) -> Option<Error> {
    let stuck = pod.into_iter().flat_map(containers).find_map(|(_, image, state)| {
        let waiting = state.waiting.as_ref()?;
        let reason = waiting.reason.as_deref().filter(|reason| HOPELESS.contains(reason))?;
        let error = Reason::AgentStartFailed
            .because(format!("the agent's pod cannot run the image {image}: {reason}"));
        Some(error.with_detail(waiting.message.as_deref().unwrap_or_default()))
    });
    stuck.or_else(|| {
        ending(pod).map(|ending| Error { reason: Reason::AgentStartFailed, ..ending.into_error() })
    })
}

pub(super) fn ending(pod: Option<&Pod>) -> Option<Ending> {
    let because = |cause: &str| Ending { cause: Some(cause.into()), ..Ending::default() };
    let Some(pod) = pod else { return Some(because("its pod was deleted")) };
    let status = pod.status.as_ref()?;
    let disruption = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.type_ == "DisruptionTarget" && condition.status == "True");
    let agent =
        status.container_statuses.iter().flatten().find(|container| container.name == AGENT);
    let states = agent.into_iter().flat_map(|agent| [&agent.state, &agent.last_state]);
    let ended = states.flatten().find_map(|state| state.terminated.as_ref());
    if let Some(message) =
        status.message.as_ref().filter(|_| status.phase.as_deref() == Some("Failed"))
    {
        Some(because(&format!("its pod was evicted or refused: {message}")))
    } else if pod.metadata.deletion_timestamp.is_some() {
        Some(because(if disruption.is_some() {
            "its pod was evicted"
        } else {
            "its pod was deleted"
        }))
    } else {
        ended.map(|ended| Ending {
            out_of_memory: ended.reason.as_deref() == Some("OOMKilled"),
            comes_back: ended.exit_code != 0,
            cause: None,
            account: format!(
                "exit code {} {}",
                ended.exit_code,
                ended.message.as_deref().unwrap_or_default()
            ),
        })
    }
}
