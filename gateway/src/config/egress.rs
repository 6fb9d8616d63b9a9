//! The `[egress]` and `[routes.NAME]` tables, and what tells a sandbox of them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use acpgate_runtime::egress_url;
use acpgate_runtime::settings::{AgentSpec, Hosts, RouteSpec};
use anyhow::{Context, Result, ensure};
use http::{HeaderMap, HeaderName, HeaderValue, header};
use secrecy::ExposeSecret;
use serde::Deserialize;
use url::Url;

use super::secret::{Secret, Text};
use super::source::Source;
use super::tls;
use crate::egress::{Auth, NamedRoute, Outbound, ROUTES_PATH, Upstream};

/// The git hosts take a token under any name, and GitHub's apps need this one.
const GIT_USERNAME: &str = "x-access-token";
/// Where a sandbox has the roots of trust, if some are private, and the variables that say so.
const ROOTS: &str = "/tmp/acpgate-roots.pem";
const ROOTS_VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "CARGO_HTTP_CAINFO",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct EgressTable {
    proxy: Option<Text>,
    no_proxy: Hosts,
    ca_file: Option<PathBuf>,
    pub(super) webhook_hosts: Hosts,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteTable {
    base_url: Url,
    #[serde(default)]
    git: bool,
    secret: Option<Secret>,
    auth_header: Option<String>,
    username: Option<String>,
    #[serde(default)]
    headers: BTreeMap<String, Text>,
}

impl EgressTable {
    pub(super) fn resolve(&self, source: &Source) -> Result<Outbound> {
        let mut outbound = Outbound::default();
        if let Some(proxy) = &self.proxy {
            let set = proxy
                .read(source)
                .and_then(|url| outbound.set_proxy(url.expose_secret(), self.no_proxy.clone()));
            set.map_err(|problem| source.error(&["egress", "proxy"], problem))?;
        }
        if let Some(file) = &self.ca_file {
            let trusted =
                tls::certificates(&source.resolve(file)).and_then(|roots| outbound.trust(roots));
            trusted.map_err(|problem| source.error(&["egress", "ca_file"], problem))?;
        }
        Ok(outbound)
    }
}

impl RouteTable {
    pub(super) fn resolve(&self, name: &str, source: &Source) -> Result<NamedRoute> {
        super::check_name(&["routes", name], source)?;
        let error = |key| move |problem| source.error(&["routes", name, key], problem);
        let auth = match (&self.auth_header, &self.username) {
            (Some(_), Some(_)) => {
                return Err(source
                    .error(&["routes", name, "username"], "give this or auth_header, not both"));
            }
            (Some(name), None) => Auth::Header(header_name(name).map_err(error("auth_header"))?),
            (None, Some(username)) => Auth::Basic { username: username.clone() },
            (None, None) if self.git => Auth::Basic { username: GIT_USERNAME.into() },
            (None, None) => Auth::Header(header::AUTHORIZATION),
        };
        let upstream = Upstream {
            base_url: base_url(&self.base_url).map_err(error("base_url"))?,
            auth,
            headers: headers(&self.headers, source).map_err(error("headers"))?,
            secret: self
                .secret
                .as_ref()
                .map(|secret| secret.key(source))
                .transpose()
                .map_err(error("secret"))?,
        };
        Ok(NamedRoute { upstream, is_git: self.git })
    }
}

pub(super) fn base_url(url: &Url) -> Result<Url> {
    let is_plain = url.username().is_empty() && url.password().is_none() && url.query().is_none();
    ensure!(
        is_plain && matches!(url.scheme(), "http" | "https"),
        "it must be an http or https URL with no user and no query"
    );
    Ok(url.clone())
}

pub(super) fn header_name(name: &str) -> Result<HeaderName> {
    name.parse().ok().with_context(|| format!("{name:?} is not the name of a header"))
}

pub(super) fn headers(written: &BTreeMap<String, Text>, source: &Source) -> Result<HeaderMap> {
    let header = |(name, text): (&String, &Text)| {
        let text = if let Text::Secret(secret) = text {
            secret.read_key(source)
        } else {
            text.read(source)
        };
        let value = HeaderValue::from_str(text?.expose_secret());
        Ok((header_name(name)?, value.with_context(|| format!("{name} must be one line of text"))?))
    };
    written.iter().map(header).collect()
}

/// Points an agent's tools at the gateway. The agent's own `env` is laid over this.
pub(super) fn equip(spec: &mut AgentSpec, routes: &[(&String, &NamedRoute)], outbound: &Outbound) {
    let mut set = |name: &str, value: &str| drop(spec.env.insert(name.into(), value.into()));
    // curl and git read only the lower case, and Node's own fetch neither without the last.
    for (name, value) in [
        ("HTTP_PROXY", &*egress_url("")),
        ("HTTPS_PROXY", &egress_url("")),
        ("NO_PROXY", "127.0.0.1,localhost"),
    ] {
        set(name, value);
        set(&name.to_lowercase(), value);
    }
    set("NODE_USE_ENV_PROXY", "1");
    if let Some(roots) = outbound.roots() {
        ROOTS_VARIABLES.iter().for_each(|name| set(name, ROOTS));
        spec.files.insert(ROOTS.into(), roots.into());
    }

    let mut rewrites = 0;
    for (name, route) in routes {
        let outside = route.upstream.base_url.as_str().trim_end_matches('/').to_owned();
        let inside = egress_url(&format!("{ROUTES_PATH}{name}"));
        if route.is_git {
            set(&format!("GIT_CONFIG_KEY_{rewrites}"), &format!("url.{inside}/.insteadOf"));
            set(&format!("GIT_CONFIG_VALUE_{rewrites}"), &format!("{outside}/"));
            rewrites += 1;
            set("GIT_CONFIG_COUNT", &rewrites.to_string());
        }
        spec.routes.push(RouteSpec { name: name.to_string(), outside, inside });
    }
}
