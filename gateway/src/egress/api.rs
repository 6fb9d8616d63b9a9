//! A model provider's API, as the files in `conf/apis/` describe it, and one agent's route to it.

use acpgate_runtime::{Error, MAX_NAME, Reason};
use http::{HeaderName, Method, header};
use pingora::http::RequestHeader;
use secrecy::SecretString;
use serde::Deserialize;
use url::Url;

use super::Upstream;
use super::inspect::{Rule, Rules, matches};
use super::meter::Places;

/// These pass to every API. Anything else could pick another account, method or host, or have the
/// answer compressed, which the meter could not read.
const PLAIN_HEADERS: [HeaderName; 4] =
    [header::ACCEPT, header::CONTENT_LENGTH, header::TRANSFER_ENCODING, header::USER_AGENT];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Api {
    pub(crate) base_url: Url,
    pub(crate) key_header: String,
    /// The inference paths. In one, `{model}` is the name of the model.
    paths: Vec<String>,
    /// The only queries that pass. Another could pick a key, or leave the usage out of the answer.
    queries: Vec<String>,
    /// Those that cost nothing.
    free_paths: Vec<String>,
    /// The API's own request headers that an agent may set.
    headers: Vec<String>,
    pub(super) usage: Places,
    pub(crate) refuse: Vec<Rule>,
}

pub(crate) struct ModelRoute {
    pub(super) upstream: Upstream,
    pub(super) api: Api,
    rules: Rules,
    /// Those that may be asked for.
    pub(super) models: Option<Vec<String>>,
}

impl Api {
    /// The step that its paths begin with, such as `/v1`.
    pub(crate) fn version(&self) -> &str {
        let path = &self.paths[0];
        path[1..].find('/').map_or(path, |end| &path[..=end])
    }
}

impl ModelRoute {
    pub(crate) fn new(upstream: Upstream, api: Api, models: Option<Vec<String>>) -> Self {
        Self { upstream, rules: Rules::new(&api.refuse), api, models }
    }

    /// Turns the agent's request for `path` into the provider's, if it is for inference.
    pub(super) fn request(
        &self,
        from: &RequestHeader,
        path: &str,
        own_key: Option<SecretString>,
    ) -> Result<RequestHeader, Error> {
        let is_known = self
            .api
            .paths
            .iter()
            .chain(&self.api.free_paths)
            .any(|known| fit(known, path).is_some())
            && from
                .uri
                .query()
                .is_none_or(|query| self.api.queries.iter().any(|known| known == query));
        if from.method != Method::POST || !is_known {
            return Err(Reason::Forbidden.because("the model route serves only inference"));
        } else if own_key.is_none() && self.upstream.secret.is_none() {
            return Err(Reason::Forbidden.because("this tenant has no model key for this agent"));
        }
        let passes = |name: &HeaderName| {
            PLAIN_HEADERS.contains(name)
                || self.api.headers.iter().any(|known| matches(known, name.as_str()))
        };
        let mut request = self.upstream.request(from, path, passes, own_key)?;
        // The provider must read the body as it was inspected.
        request
            .insert_header(header::CONTENT_TYPE, "application/json")
            .expect("it is a valid header");
        Ok(request)
    }

    pub(super) fn is_free(&self, path: &str) -> bool {
        self.api.free_paths.iter().any(|free| fit(free, path).is_some())
    }

    /// Returns the model that a request asks for, if it may go on.
    pub(super) fn check(&self, path: &str, body: &[u8]) -> Result<Option<String>, Error> {
        let in_path = self
            .api
            .paths
            .iter()
            .chain(&self.api.free_paths)
            .find_map(|known| fit(known, path))
            .flatten();
        let in_body = self.rules.check(body)?;
        let model = in_path.map(String::from).or(in_body);
        match &self.models {
            Some(models)
                if !model
                    .as_ref()
                    .is_some_and(|model| models.iter().any(|known| matches(known, model))) =>
            {
                Err(Reason::Forbidden
                    .because(format!("this agent may use only the models {}", models.join(", "))))
            }
            _ => Ok(model),
        }
    }
}

/// If `path` fits `pattern`, the model that it names, if any.
fn fit<'p>(pattern: &str, path: &'p str) -> Option<Option<&'p str>> {
    let Some((before, after)) = pattern.split_once("{model}") else {
        return (pattern == path).then_some(None);
    };
    let model = path.strip_prefix(before)?.strip_suffix(after)?;
    let is_plain = model.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    (is_plain && (1..=MAX_NAME).contains(&model.len())).then_some(Some(model))
}
