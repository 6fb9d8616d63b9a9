//! A service that the operator has named, and how it takes its secret.

use acpgate_runtime::{Context, Error, Reason};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, HeaderName, HeaderValue, Method, header};
use pingora::http::RequestHeader;
use secrecy::{ExposeSecret, SecretString};
use url::{Position, Url};

use crate::config::Key;

pub(crate) struct Upstream {
    pub(crate) base_url: Url,
    pub(crate) auth: Auth,
    /// Set on every request.
    pub(crate) headers: HeaderMap,
    /// The operator's.
    pub(crate) secret: Option<Key>,
}

pub(crate) enum Auth {
    /// In `Authorization`, it is a bearer token.
    Header(HeaderName),
    Basic {
        username: String,
    },
}

impl Upstream {
    /// The request for `rest`, below the base URL, with the headers of `from` that pass.
    pub(super) fn request(
        &self,
        from: &RequestHeader,
        rest: &str,
        passes: impl Fn(&HeaderName) -> bool,
        secret: Option<SecretString>,
    ) -> Result<RequestHeader, Error> {
        let base = self.base_url.path();
        let path = if rest.is_empty() {
            base.into()
        } else {
            format!("{}{rest}", base.trim_end_matches('/'))
        };
        let query = from.uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        let mut request =
            forwarded(&self.base_url, &from.method, &(path + &query), &from.headers, passes)?;

        let credential = secret.or_else(|| self.secret.as_ref().map(Key::get)).map(|secret| {
            let (name, value) = match (&self.auth, secret.expose_secret()) {
                (Auth::Basic { username }, secret) => {
                    (header::AUTHORIZATION, basic(username, secret))
                }
                (Auth::Header(header::AUTHORIZATION), secret) => {
                    (header::AUTHORIZATION, format!("Bearer {secret}"))
                }
                (Auth::Header(name), secret) => (name.clone(), secret.into()),
            };
            HeaderValue::try_from(value)
                .map(|value| (name, value))
                .or_fail(Reason::Internal, "the route's secret is not one line of text")
        });
        let own = self.headers.iter().map(|(name, value)| (name.clone(), value.clone()));
        for (name, mut value) in own.chain(credential.transpose()?) {
            value.set_sensitive(true);
            request
                .insert_header(name, value)
                .or_fail(Reason::Internal, "a header could not be set")?;
        }
        Ok(request)
    }
}

/// A request for `target` at the host of `url`.
pub(super) fn forwarded(
    url: &Url,
    method: &Method,
    target: &str,
    headers: &HeaderMap,
    passes: impl Fn(&HeaderName) -> bool,
) -> Result<RequestHeader, Error> {
    let build = || -> pingora::Result<_> {
        let mut request = RequestHeader::build(method, target.as_bytes(), None)?;
        for (name, value) in headers.iter().filter(|(name, _)| passes(name)) {
            request.append_header(name, value)?;
        }
        request.insert_header(header::HOST, &url[Position::BeforeHost..Position::AfterPort])?;
        Ok(request)
    };
    build().map_err(|_| Reason::InvalidRequest.because("the request's target is not valid"))
}

/// Whether a header is for the next server, and not about this connection or the gateway.
pub(super) fn is_end_to_end(name: &HeaderName) -> bool {
    !matches!(
        name.as_str(),
        "connection"
            | "keep-alive"
            | "upgrade"
            | "te"
            | "expect"
            | "proxy-connection"
            | "proxy-authorization"
    )
}

pub(super) fn basic(username: &str, password: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
}
