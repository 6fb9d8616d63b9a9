//! A client's MCP servers. Their headers are often a user's secrets, so those stay at the gateway,
//! and the agent is given an address that leads through it.

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::{Value, json};
use url::Url;

use crate::sandbox::egress_url;
use crate::settings::RouteSpec;

/// Where they lie on a sandbox's egress port.
pub const MCP_PATH: &str = "/mcp/";

/// One that has headers.
#[derive(Clone)]
pub struct McpServer {
    /// It stays the same when the headers are replaced.
    pub(super) id: String,
    pub url: Url,
    pub headers: Vec<(String, String)>,
}

impl McpServer {
    pub(super) fn read(server: &Value) -> Option<Self> {
        let url = server["url"].as_str()?.parse::<Url>().ok();
        let url = url.filter(|url| matches!(url.scheme(), "http" | "https"))?;
        let pair = |header: &Value| {
            Some((header["name"].as_str()?.into(), header["value"].as_str()?.into()))
        };
        let headers = server["headers"].as_array().filter(|headers| !headers.is_empty())?;
        let id = digest(&SHA256, json!([server["name"], url]).to_string().as_bytes());
        Some(Self {
            id: hex::encode(&id.as_ref()[..8]),
            url,
            headers: headers.iter().map(pair).collect::<Option<_>>()?,
        })
    }
}

/// Whether a sandbox can use it. An SSE server names further addresses of its own, to which the
/// gateway could add no headers.
pub(super) fn is_usable(server: &Value) -> bool {
    let has_headers = !server["headers"].is_null() && server["headers"] != json!([]);
    match server["type"].as_str() {
        Some("http") => !has_headers || McpServer::read(server).is_some(),
        Some("sse") => !has_headers,
        _ => false,
    }
}

/// Makes `server` what the agent is to see.
pub(super) fn redirect(server: &mut Value, routes: &[RouteSpec]) {
    if let Some(McpServer { id, .. }) = McpServer::read(server) {
        server["url"] = egress_url(&format!("{MCP_PATH}{id}")).into();
        server["headers"] = json!([]);
    } else if let Some(url) = routes.iter().find_map(|route| route.lead(server["url"].as_str()?)) {
        server["url"] = url.into();
    }
}
