//! What passes between a browser and a server in a sandbox, and what is kept from each.

use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Error, Reason};
use http::{HeaderMap, Method, header};
use pingora::http::{RequestHeader, ResponseHeader};

use super::{Origin, PARAMETER};
use crate::auth::{Issuer, is_credential};

const COOKIE: &str = "acpgate-preview";
/// These are about one connection, or would tell the server of a host that it does not expect.
const DROPPED: [&str; 10] = [
    "acpgate-passed-on",
    "connection",
    "keep-alive",
    "te",
    "proxy-connection",
    "proxy-authorization",
    "http2-settings",
    "forwarded",
    "x-forwarded-host",
    "x-forwarded-proto",
];
/// With these, one preview would rule over its neighbours, or over the gateway's own origin.
const WITHHELD: [&str; 4] =
    ["keep-alive", "alt-svc", "clear-site-data", "strict-transport-security"];

fn cookie_name(origin: &Origin) -> String {
    // Browsers let no neighbour set a cookie with this prefix.
    format!("{}{COOKIE}", if origin.url.starts_with("https") { "__Host-" } else { "" })
}

pub(super) fn cookie(grant: &str, life: Duration, origin: &Origin) -> String {
    // The first kind also works in a frame of another site.
    let kind = if origin.url.starts_with("https") {
        "Secure; SameSite=None; Partitioned"
    } else {
        "SameSite=Lax"
    };
    format!("{}={grant}; Path=/; Max-Age={}; HttpOnly; {kind}", cookie_name(origin), life.as_secs())
}

fn cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    headers
        .get_all(header::COOKIE)
        .iter()
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b';'))
        .map(<[u8]>::trim_ascii)
}

fn is_own(cookie: &[u8]) -> bool {
    cookie.strip_prefix(b"__Host-").unwrap_or(cookie).starts_with(COOKIE.as_bytes())
}

pub(super) fn grants<'r>(
    request: &'r RequestHeader,
    origin: &Origin,
) -> impl Iterator<Item = &'r str> + use<'r> {
    let name = cookie_name(origin);
    cookies(&request.headers)
        .filter_map(move |cookie| {
            str::from_utf8(cookie).ok()?.strip_prefix(&name)?.strip_prefix('=')
        })
        .take(4)
}

/// Another page may lead a browser to a preview, and may do nothing else with its cookie.
pub(super) fn check_source(request: &RequestHeader, origin: &Origin) -> Result<(), Error> {
    let text =
        |name: &str| request.headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_foreign = text("origin").is_some_and(|from| from != origin.url && from != "null")
        || matches!(text("sec-fetch-site"), Some("same-site" | "cross-site"))
        || (text("origin") == Some("null") && text("sec-fetch-site") != Some("same-origin"));
    let is_visit = request.method == Method::GET && text("sec-fetch-mode") == Some("navigate");
    if is_foreign && !is_visit {
        Err(Reason::Forbidden.because("another page may not use this preview"))
    } else {
        Ok(())
    }
}

/// The request as the server gets it: for `localhost`, and with no credential of the gateway's.
pub(super) fn inward(
    from: &RequestHeader,
    target: &str,
    port: u16,
    issuers: &[Arc<Issuer>],
) -> Result<RequestHeader, Error> {
    let build = || -> pingora::Result<_> {
        let mut request = RequestHeader::build(from.method.clone(), target.as_bytes(), None)?;
        for (name, value) in &from.headers {
            let text = value.to_str().unwrap_or_default();
            let is_secret = text.contains(PARAMETER)
                || text.split(' ').any(|word| is_credential(word, issuers));
            if !is_secret && name != header::COOKIE && !DROPPED.contains(&name.as_str()) {
                request.append_header(name, value)?;
            }
        }
        let others = Vec::from_iter(cookies(&from.headers).filter(|cookie| !is_own(cookie)));
        if !others.is_empty() {
            request.insert_header(header::COOKIE, others.join(&b"; "[..]))?;
        }
        request.insert_header(header::HOST, format!("localhost:{port}"))?;
        if from.headers.contains_key(header::ORIGIN) {
            request.insert_header(header::ORIGIN, format!("http://localhost:{port}"))?;
        }
        Ok(request)
    };
    build().map_err(|_| Reason::InvalidRequest.because("the request's target is not valid"))
}

pub(super) fn outward(
    response: &mut ResponseHeader,
    origin: &Origin,
    port: u16,
) -> pingora::Result<()> {
    WITHHELD.iter().for_each(|name| drop(response.remove_header(*name)));
    let own = |line: &http::HeaderValue| {
        let parts = line.as_bytes().split(|byte| *byte == b';').map(<[u8]>::trim_ascii);
        let is_domain = |part: &[u8]| {
            part.split(|byte| *byte == b'=')
                .next()
                .is_some_and(|name| name.trim_ascii().eq_ignore_ascii_case(b"domain"))
        };
        Vec::from_iter(
            parts
                .enumerate()
                .filter(|(at, part)| *at == 0 || !is_domain(part))
                .map(|(_, part)| part),
        )
        .join(&b"; "[..])
    };
    let set = Vec::from_iter(response.headers.get_all(header::SET_COOKIE).iter().map(own));
    response.remove_header(&header::SET_COOKIE);
    set.into_iter()
        .filter(|line| !is_own(line))
        .try_for_each(|line| response.append_header(header::SET_COOKIE, line).map(drop))?;

    let location =
        response.headers.get(header::LOCATION).and_then(|location| location.to_str().ok());
    let inside =
        location.and_then(|location| location.strip_prefix(&format!("http://localhost:{port}")));
    if let Some(rest) = inside.filter(|rest| rest.is_empty() || rest.starts_with(['/', '?'])) {
        response.insert_header(header::LOCATION, format!("{}{rest}", origin.url))?;
    }
    Ok(())
}
