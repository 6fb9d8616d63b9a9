//! How a sandbox is given what has been installed for it.

use super::shelf::Shelf;
use crate::sandbox::HOME;
use crate::settings::{AgentSpec, Mount};

pub(super) const AGENT_DIR: &str = "/opt/acpgate/agent";
const NODE_DIR: &str = "/opt/acpgate/node";
/// A login shell, in which some agents run their commands, sets `PATH` anew.
const PROFILE: &str = "profile.sh";

impl Shelf {
    pub(super) fn write_profile(&self) -> std::io::Result<()> {
        let (path, text) = (self.path(PROFILE), format!("PATH=\"{}\"\n", search_path("$PATH")));
        if path.exists() { Ok(()) } else { std::fs::write(path, text) }
    }

    /// `spec`, with these folders mounted and on its `PATH`.
    pub(super) fn equip(
        &self,
        spec: &AgentSpec,
        agent: Option<&str>,
        node: Option<&str>,
    ) -> AgentSpec {
        let mut spec = spec.clone();
        for (name, target) in [(agent, AGENT_DIR), (node, NODE_DIR)] {
            spec.edition.extend(name.map(String::from));
            spec.mounts.extend(name.map(|name| Mount {
                source: self.folder(name),
                target: target.into(),
                writable: false,
            }));
        }
        if agent.is_some() {
            spec.mounts.push(Mount {
                source: self.path(PROFILE),
                target: "/etc/profile.d/acpgate.sh".into(),
                writable: false,
            });
        }
        let path = search_path(spec.env.get("PATH").map_or("$PATH", String::as_str));
        spec.env.insert("PATH".into(), path);
        // Native addons would fetch Node's headers from a host that a sandbox cannot reach.
        spec.env.extend(node.map(|_| ("npm_config_nodedir".into(), NODE_DIR.into())));
        // The root is read-only, so what is installed for the whole system goes to the home folder.
        for (name, value) in [
            ("NPM_CONFIG_PREFIX", format!("{HOME}/.local")),
            ("PIP_BREAK_SYSTEM_PACKAGES", "1".into()),
        ] {
            spec.env.entry(name.into()).or_insert(value);
        }
        spec
    }
}

fn search_path(own: &str) -> String {
    format!("{AGENT_DIR}/bin:{NODE_DIR}/bin:{own}:{HOME}/.local/bin")
}
