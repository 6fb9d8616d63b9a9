//! Preview grants. One opens one port of one session, for as long as the token that got it is good.

use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Context, Error, Reason};
use jsonwebtoken::Algorithm;
use serde::{Deserialize, Serialize};

use super::{Issuer, OWN_NAME, Pass, Principal, Tokens, refuse, rules, unverified_claims};

/// No access token has it, and no grant has another.
const AUDIENCE: &str = "acpgate-preview";
const NO_GOOD: &str = "this preview's link has expired, or is not valid; ask for a new one";

#[derive(Deserialize, Serialize)]
pub(crate) struct PreviewGrant {
    pub(crate) session: String,
    pub(crate) port: u16,
    iss: String,
    aud: String,
    sub: Arc<str>,
    #[serde(flatten)]
    pub(crate) pass: Pass,
}

impl PreviewGrant {
    /// Also returns when it ends, since 1970.
    pub(crate) fn issue(
        own: &Tokens,
        to: &Principal,
        session: &str,
        port: u16,
        ttl: Duration,
    ) -> Result<(String, Duration), Error> {
        let (sub, pass) = (to.caller.owner().subject.clone(), Pass::of(to, ttl));
        let grant = Self {
            session: session.into(),
            port,
            iss: OWN_NAME.into(),
            aud: AUDIENCE.into(),
            sub,
            pass,
        };
        Ok((
            own.sign(&grant).or_fail(Reason::Internal, "the grant could not be signed")?,
            Duration::from_secs(grant.pass.exp),
        ))
    }

    pub(crate) fn verify(own: &Tokens, text: &str) -> Result<Self, Error> {
        own.read(text, &rules(Algorithm::HS256, OWN_NAME, AUDIENCE)).map_err(|_| refuse(NO_GOOD))
    }
}

/// Whether `text` claims to be a token that this gateway takes, or a grant.
pub(crate) fn is_credential(text: &str, issuers: &[Arc<Issuer>]) -> bool {
    unverified_claims(text).is_ok_and(|claims| {
        claims["iss"] == OWN_NAME || issuers.iter().any(|issuer| claims["iss"] == issuer.name())
    })
}
