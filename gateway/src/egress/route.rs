//! A named route: the way to a git host or an HTTP service, on which the gateway adds a credential.

use acpgate_runtime::{Error, Reason};
use http::{Method, header};
use percent_encoding::percent_decode_str;
use pingora::http::RequestHeader;
use secrecy::SecretString;

use super::upstream::{Upstream, is_end_to_end};

/// The endings of the paths that git uses over HTTP.
const GIT_PATHS: [&str; 3] = ["/info/refs", "/git-upload-pack", "/git-receive-pack"];

pub(crate) struct NamedRoute {
    pub(crate) upstream: Upstream,
    /// It serves git's own requests, and nothing else of the host.
    pub(crate) is_git: bool,
}

impl NamedRoute {
    /// `rest` is the path below the route's own. With no `secret`, it gets the operator's if any.
    pub(super) fn request(
        &self,
        from: &RequestHeader,
        rest: &str,
        secret: Option<SecretString>,
    ) -> Result<RequestHeader, Error> {
        // The answer to a TRACE would hold the credential.
        if from.method == Method::TRACE || !stays_below(rest) {
            return Err(
                Reason::Forbidden.because("a route serves only what lies below its base_url")
            );
        } else if self.is_git && !GIT_PATHS.iter().any(|ending| rest.ends_with(ending)) {
            return Err(Reason::Forbidden.because("this route serves only git"));
        }
        let passes = |name: &_| {
            is_end_to_end(name) && ![header::AUTHORIZATION, header::COOKIE].contains(name)
        };
        self.upstream.request(from, rest, passes, secret)
    }
}

/// Whether no server could read `path` as leading upwards.
fn stays_below(path: &str) -> bool {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    !decoded.contains(['%', '\0'])
        && decoded.split(['/', '\\', ';']).all(|step| step.trim() != "..")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_path_leads_above_the_base() {
        for path in
            ["/..", "/a/../../b", "/%2e%2E/b", "/.%2e%2fb", "/..\\b", "/..;/b", "/%252e%252e/b"]
        {
            assert!(!stays_below(path), "{path}");
        }
        assert!(["", "/", "/a..b/c.git/info/refs", "/@scope%2fname"].into_iter().all(stays_below));
    }
}
