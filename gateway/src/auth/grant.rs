//! Preview grants. One opens one port of one session, for as long as the token that got it is good.

use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Context, Error, Owner, Reason, Revoked, Role, Runtime};
use jsonwebtoken::Algorithm;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Issuer, OWN_NAME, Principal, Tokens, refuse, rules, since_1970, unverified_claims};

/// No access token has it, and no grant has another.
const AUDIENCE: &str = "acpgate-preview";
const NO_GOOD: &str = "this preview's link has expired, or is not valid; ask for a new one";

#[derive(Deserialize, Serialize)]
pub(crate) struct PreviewGrant {
    pub(crate) session: String,
    pub(crate) port: u16,
    iss: String,
    aud: String,
    exp: u64,
    sub: Arc<str>,
    tenant: Arc<str>,
    /// These are of the token that got it.
    issuer: Arc<str>,
    is_admin: bool,
    names: Vec<Revoked>,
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
        let (owner, left) =
            (to.caller.owner().clone(), to.expires.saturating_duration_since(Instant::now()));
        let grant = Self {
            session: session.into(),
            port,
            iss: OWN_NAME.into(),
            aud: AUDIENCE.into(),
            exp: (since_1970() + ttl.min(left)).as_secs_f64().round() as u64,
            sub: owner.subject,
            tenant: owner.tenant,
            issuer: owner.issuer,
            is_admin: to.caller.role().is_tenant_admin,
            names: to.caller.token_names().into(),
        };
        Ok((
            own.sign(&grant).or_fail(Reason::Internal, "the grant could not be signed")?,
            Duration::from_secs(grant.exp),
        ))
    }

    pub(crate) fn verify(own: &Tokens, text: &str) -> Result<Self, Error> {
        own.read(text, &rules(Algorithm::HS256, OWN_NAME, AUDIENCE)).map_err(|_| refuse(NO_GOOD))
    }

    pub(crate) fn time_left(&self) -> Duration {
        Duration::from_secs(self.exp).saturating_sub(since_1970())
    }

    /// Its bearer, who is refused if the token has been revoked or its issuer removed.
    pub(crate) async fn bearer(
        &self,
        issuers: &[Arc<Issuer>],
        runtime: &Runtime,
    ) -> Result<Principal, Error> {
        let standing = match issuers.iter().find(|issuer| issuer.name() == &*self.issuer) {
            _ if self.time_left().is_zero() => return Err(refuse(NO_GOOD)),
            Some(issuer) => issuer.standing().clone(),
            None if &*self.issuer == OWN_NAME => Default::default(),
            None => return Err(refuse(NO_GOOD)),
        };
        let owner = Owner {
            issuer: self.issuer.clone(),
            tenant: self.tenant.clone(),
            subject: self.sub.clone(),
        };
        let role = Role { is_tenant_admin: self.is_admin, is_operator: false };
        let caller = runtime.admit(owner, role, self.names.clone()).await?;
        Ok(Principal { caller, expires: Instant::now() + self.time_left(), standing })
    }
}

/// Whether `text` claims to be a token that this gateway takes, or a grant.
pub(crate) fn is_credential(text: &str, issuers: &[Arc<Issuer>]) -> bool {
    unverified_claims(text).is_ok_and(|claims| {
        claims["iss"] == OWN_NAME || issuers.iter().any(|issuer| claims["iss"] == issuer.name())
    })
}
