//! A model provider's API, as the files in `conf/apis/` describe it, and one agent's route to it.

use acpgate_runtime::{Error, Reason};
use anyhow::Context;
use http::{HeaderName, HeaderValue, Method, header};
use pingora::http::RequestHeader;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use url::{Position, Url};

use super::MODEL_PATH;
use super::inspect::{Rule, Rules, matches};

/// These pass to every API. Anything else could pick another account, method or host.
const PLAIN_HEADERS: [HeaderName; 5] = [
    header::ACCEPT,
    header::ACCEPT_ENCODING,
    header::CONTENT_LENGTH,
    header::TRANSFER_ENCODING,
    header::USER_AGENT,
];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Api {
    pub(crate) base_url: Url,
    key_header: String,
    /// The inference paths.
    paths: Vec<String>,
    /// The API's own request headers that an agent may set.
    headers: Vec<String>,
    pub(crate) refuse: Vec<Rule>,
}

pub(crate) struct Route {
    pub(super) base_url: Url,
    pub(super) rules: Rules,
    paths: Vec<String>,
    headers: Vec<String>,
    key: (HeaderName, HeaderValue),
}

impl Route {
    pub(crate) fn new(api: Api, key: &SecretString) -> anyhow::Result<Self> {
        let mut value = HeaderValue::from_str(key.expose_secret())
            .context("the key must be one line of text")?;
        value.set_sensitive(true);
        let Api { base_url, key_header, paths, headers, refuse } = api;
        Ok(Self {
            base_url,
            rules: Rules::new(refuse),
            paths,
            headers,
            key: (key_header.parse()?, value),
        })
    }

    /// The path and query at the provider, if the request is for inference.
    pub(super) fn target(&self, request: &RequestHeader) -> Result<String, Error> {
        let path = request
            .uri
            .path()
            .strip_prefix(MODEL_PATH)
            .filter(|path| self.paths.iter().any(|known| known == path));
        let path = path.filter(|_| request.method == Method::POST);
        let path =
            path.ok_or_else(|| Reason::Forbidden.because("the model route serves only inference"))?;
        let query = request.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        Ok(format!("{}{path}{query}", self.base_url.path().trim_end_matches('/')))
    }

    /// Turns the agent's request into the provider's, with the real key.
    pub(super) fn rewrite(&self, request: &mut RequestHeader, target: &str) -> pingora::Result<()> {
        let passes = |name: &HeaderName| {
            PLAIN_HEADERS.contains(name)
                || self.headers.iter().any(|known| matches(known, name.as_str()))
        };
        let mut rewritten = RequestHeader::build(Method::POST, target.as_bytes(), None)?;
        for (name, value) in request.headers.iter().filter(|(name, _)| passes(name)) {
            rewritten.append_header(name, value)?;
        }
        rewritten.insert_header(
            header::HOST,
            &self.base_url[Position::BeforeHost..Position::AfterPort],
        )?;
        // The provider must read the body as it was inspected.
        rewritten.insert_header(header::CONTENT_TYPE, "application/json")?;
        rewritten.insert_header(&self.key.0, &self.key.1)?;
        *request = rewritten;
        Ok(())
    }
}
