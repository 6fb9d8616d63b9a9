//! What a ticket or a grant holds of the token that got it.

use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Bearer, Error, Runtime};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Issuer, OWN_NAME, Principal, refuse, since_1970};

#[derive(Deserialize, Serialize)]
pub(crate) struct Pass {
    bearer: Bearer,
    /// In seconds since 1970.
    pub(super) exp: u64,
}

impl Pass {
    /// It lasts for `ttl`, or until the token ends.
    pub(crate) fn of(principal: &Principal, ttl: Duration) -> Self {
        let left = ttl.min(principal.expires.saturating_duration_since(Instant::now()));
        Self {
            bearer: principal.caller.bearer(),
            exp: (since_1970() + left).as_secs_f64().round() as u64,
        }
    }

    pub(crate) fn time_left(&self) -> Duration {
        Duration::from_secs(self.exp).saturating_sub(since_1970())
    }

    /// Refuses if the token has been revoked, or its issuer removed.
    pub(crate) async fn admit(
        self,
        issuers: &[Arc<Issuer>],
        runtime: &Runtime,
    ) -> Result<Principal, Error> {
        let (name, expires) = (&*self.bearer.owner.issuer, Instant::now() + self.time_left());
        let standing = match issuers.iter().find(|issuer| issuer.name() == name) {
            _ if self.time_left().is_zero() => return Err(refuse("it has expired")),
            Some(issuer) => issuer.standing().clone(),
            None if name == OWN_NAME => Default::default(),
            None => return Err(refuse("the token's issuer has changed")),
        };
        Ok(Principal { caller: runtime.admit(self.bearer).await?, expires, standing })
    }
}
