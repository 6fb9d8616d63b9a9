//! The `[install]` table.

use std::sync::Arc;

use acpgate_runtime::settings::{Hosts, Sources};
use anyhow::Result;
use serde::Deserialize;
use url::Url;

use super::egress::base_url;
use super::source::Source;
use crate::egress::Outbound;

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct InstallTable {
    registry: Url,
    pub(super) allow_hosts: Hosts,
    node_mirror: Url,
    node_version: String,
}

impl Default for InstallTable {
    fn default() -> Self {
        let url = |text: &str| text.parse().expect("it is a URL");
        Self {
            registry: url("https://registry.npmjs.org"),
            allow_hosts: Hosts::default(),
            node_mirror: url("https://nodejs.org/dist"),
            node_version: "22.22.3".into(),
        }
    }
}

impl InstallTable {
    pub(super) fn resolve(&self, outbound: &Arc<Outbound>, source: &Source) -> Result<Sources> {
        let checked =
            |key, url| base_url(url).map_err(|problem| source.error(&["install", key], problem));
        let node_version = self.node_version.trim_start_matches('v');
        let parts = Vec::from_iter(node_version.split('.').map(|part| part.parse::<u32>().ok()));
        if !matches!(parts[..], [Some(_), Some(_), Some(_)]) {
            return Err(
                source.error(&["install", "node_version"], "give a whole version, such as 22.22.3")
            );
        }
        Ok(Sources {
            registry: checked("registry", &self.registry)?,
            node_mirror: checked("node_mirror", &self.node_mirror)?,
            node_version: node_version.into(),
            outside: outbound.clone(),
        })
    }
}
