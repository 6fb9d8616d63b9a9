//! What an agent's settings, a tenant's and a session's can each add for the agent to go by.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

#[derive(Clone, Debug, Default)]
pub struct Briefing {
    pub instructions: Option<String>,
    pub model: Option<String>,
    pub mcp_servers: Vec<RemoteServer>,
}

/// An MCP server that speaks HTTP.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoteServer {
    #[serde(default, rename = "type")]
    kind: Transport,
    name: String,
    #[schemars(with = "String")]
    #[serde(deserialize_with = "web_url")]
    url: Url,
    /// They stay at the gateway, which adds them to each request.
    #[serde(default)]
    headers: Headers,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Transport {
    #[default]
    Http,
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
#[serde(untagged, expecting = "headers are an object, or a list of names and values")]
enum Headers {
    Object(BTreeMap<String, String>),
    List(Vec<Header>),
}

#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
struct Header {
    name: String,
    value: String,
}

impl Default for Headers {
    fn default() -> Self {
        Self::List(Vec::new())
    }
}

impl Briefing {
    pub(crate) fn is_empty(&self) -> bool {
        self.instructions.is_none() && self.model.is_none() && self.mcp_servers.is_empty()
    }

    /// Instructions add up. A model, and a server of the same name, replace the ones before.
    pub(crate) fn add(&mut self, more: Self) {
        let both = Vec::from_iter(self.instructions.take().into_iter().chain(more.instructions));
        self.instructions = (!both.is_empty()).then(|| both.join("\n\n"));
        self.model = more.model.or(self.model.take());
        self.mcp_servers.retain(|old| more.mcp_servers.iter().all(|new| new.name != old.name));
        self.mcp_servers.extend(more.mcp_servers);
    }
}

impl RemoteServer {
    /// As ACP has it.
    pub(super) fn to_json(&self) -> Value {
        let headers = match &self.headers {
            Headers::Object(all) => {
                all.iter().map(|(name, value)| json!({ "name": name, "value": value })).collect()
            }
            Headers::List(all) => json!(all),
        };
        json!({ "type": self.kind, "name": self.name, "url": self.url, "headers": headers })
    }
}

fn web_url<'de, D: serde::Deserializer<'de>>(text: D) -> Result<Url, D::Error> {
    let url = Some(Url::deserialize(text)?).filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| {
        serde::de::Error::custom("an MCP server's URL begins with https:// or http://")
    })
}
