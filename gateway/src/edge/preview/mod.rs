//! Previews: a port of a sandbox, on an origin of its own.

mod headers;
mod passage;

use std::time::Duration;

use acpgate_runtime::{Error, Reason};
use aws_lc_rs::digest::{SHA256, digest};
use http::{Method, StatusCode, header};
use pingora::http::RequestHeader;
use pingora::protocols::http::ServerSession;

pub(super) use passage::Passage;

use super::respond::Response;
use super::{Edge, Outcome, head};
use crate::auth::{PreviewGrant, Principal};
use crate::config::PreviewDomain;

/// A link has its grant in this parameter, which is exchanged for a cookie.
const PARAMETER: &str = "acpgate_grant=";
const LABEL_BYTES: usize = 12;

/// Where one preview lies.
pub(super) struct Origin {
    label: String,
    /// As a browser writes it.
    url: String,
}

/// It does not give away the session's id, since names are seen by resolvers.
fn label(session: &str, port: u16) -> String {
    format!("p{port}-{}", hex::encode(&digest(&SHA256, session.as_bytes()).as_ref()[..LABEL_BYTES]))
}

fn is_label(text: &str) -> bool {
    let parts = text.strip_prefix('p').and_then(|rest| rest.split_once('-'));
    parts.is_some_and(|(port, hash)| {
        port.parse::<u16>().is_ok() && hex::decode(hash).is_ok_and(|hash| hash.len() == LABEL_BYTES)
    })
}

impl Edge {
    fn preview_domain(&self) -> PreviewDomain {
        let config = self.live.load();
        config
            .previews
            .clone()
            .unwrap_or_else(|| PreviewDomain::local(config.tls.is_some(), self.port))
    }

    /// Also returns when it ends, since 1970.
    pub(super) fn preview_link(
        &self,
        to: &Principal,
        session: &str,
        port: u16,
        ttl: Duration,
    ) -> Result<(String, Duration), Error> {
        let (grant, ends) = PreviewGrant::issue(&self.tokens, to, session, port, ttl)?;
        Ok((
            format!("{}/?{PARAMETER}{grant}", self.preview_domain().origin(&label(session, port))),
            ends,
        ))
    }

    /// Set if the request is for a preview. Nothing of the gateway's own is served there.
    pub(super) fn preview_origin(&self, request: &RequestHeader) -> Option<Origin> {
        let (label, rest) =
            head::host(request)?.split_once('.').filter(|(label, _)| is_label(label))?;
        let domain = Some(self.preview_domain()).filter(|domain| domain.is(rest))?;
        // A tunnel may bring the browser to another port than the configured one.
        Some(Origin { label: label.into(), url: format!("{}://{label}.{rest}", domain.scheme()) })
    }

    pub(super) async fn admit_preview(
        &self,
        http: &mut ServerSession,
        origin: Origin,
    ) -> Result<Outcome, Error> {
        let (request, config) = (http.req_header(), self.live.load_full());
        let pairs = request.uri.query().into_iter().flat_map(|query| query.split('&'));
        let (linked, others): (Vec<_>, Vec<_>) =
            pairs.partition(|pair| pair.starts_with(PARAMETER));
        let linked = linked.first().map(|pair| &pair[PARAMETER.len()..]);
        let target = format!(
            "{}{}{}",
            request.uri.path(),
            if others.is_empty() { "" } else { "?" },
            others.join("&")
        );

        // A page can set cookies for its neighbours, so there may be several.
        let texts = linked.into_iter().chain(headers::grants(request, &origin));
        let mut grants =
            texts.map(|text| PreviewGrant::verify(&self.tokens, text).map(|grant| (text, grant)));
        let is_own = |grant: &PreviewGrant| label(&grant.session, grant.port) == origin.label;
        let found = grants.find_map(|found| found.ok().filter(|(_, grant)| is_own(grant)));
        let (text, grant) = found.ok_or_else(|| {
            Reason::Unauthorized.because("this preview needs a link that has not expired")
        })?;
        let life = grant.pass.time_left();
        let principal = grant.pass.admit(&config.issuers, &self.runtime).await?;

        if Some(text) != linked {
            headers::check_source(request, &origin)?;
        } else if request.method == Method::GET && !http.is_upgrade_req() {
            let moved = Response::empty(StatusCode::SEE_OTHER)
                .header(header::LOCATION, format!("{}{target}", origin.url))
                .header(header::SET_COOKIE, headers::cookie(text, life, &origin))
                .header(header::CACHE_CONTROL, "no-store");
            return Ok(moved.into());
        }
        if let Some(hop) = self.hop_for(http, &principal, Some(&grant.session)).await? {
            return Ok(hop);
        }
        let inward = headers::inward(request, &target, grant.port, &config.issuers)?;
        let (port, sandbox) =
            self.runtime.dial(&principal.caller, &grant.session, grant.port).await?;
        Ok(Outcome::Preview(
            Passage {
                principal,
                session: grant.session,
                origin,
                number: grant.port,
                request: inward,
                port,
                sandbox,
            }
            .into(),
        ))
    }
}
