//! Who gets in: shares, tickets and revocations.

use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Access, Grant, Reason, Result, Revoked};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Call;
use super::input::{Body, Query};
use super::output::{Json, List};
use crate::auth::{self, Pass};

const TICKET_LIFE: Duration = Duration::from_secs(30);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct NewShare {
    subject: String,
    /// The caller's own, if unset.
    issuer: Option<String>,
    access: Access,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct OfIssuer {
    issuer: Option<String>,
}

// Untagged, so that the error for a wrong one quotes no token.
#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "send a token, or a subject or a jti with its issuer"
)]
pub(super) enum NewRevocation {
    Token { token: String },
    Subject { subject: String, issuer: Option<String> },
    TokenId { jti: String, issuer: Option<String> },
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Revocation {
    id: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Ticket {
    ticket: String,
    expires_in_ms: u64,
}

fn issuer_or_own(call: Call, issuer: Option<String>) -> Result<Arc<str>> {
    match (issuer, &call.caller.owner().issuer) {
        (Some(issuer), _) => Ok(issuer.into()),
        // A back end with a token of the installation's most often means a user of its provider.
        (None, own) if &**own == auth::OWN_NAME && !call.edge.live.load().issuers.is_empty() => {
            Err(Reason::InvalidParams.because("this gateway has several issuers, so name one"))
        }
        (None, own) => Ok(own.clone()),
    }
}

pub(super) async fn list_shares(call: Call<'_>, (): ()) -> Result<Json<List<Grant>>> {
    Ok(Json(List { items: call.runtime.grants(call.caller, call.names[0]).await?.to_vec() }))
}

pub(super) async fn share(call: Call<'_>, Body(new): Body<NewShare>) -> Result<()> {
    let person = (&*issuer_or_own(call, new.issuer)?, &*new.subject);
    call.runtime.share(call.caller, call.names[0], person, Some(new.access)).await
}

pub(super) async fn unshare(call: Call<'_>, Query(of): Query<OfIssuer>) -> Result<()> {
    let person = (&*issuer_or_own(call, of.issuer)?, call.names[1]);
    call.runtime.share(call.caller, call.names[0], person, None).await
}

pub(super) async fn issue_ticket(call: Call<'_>, (): ()) -> Result<Json<Ticket, 201>> {
    // Its socket lasts as long as the token does.
    let pass = Pass::of(call.principal, Duration::MAX);
    let life = TICKET_LIFE.min(pass.time_left());
    let ticket = call.runtime.issue_ticket(&pass, life);
    Ok(Json(Ticket { ticket, expires_in_ms: life.as_millis() as u64 }))
}

pub(super) async fn revoke(
    call: Call<'_>,
    Body(new): Body<NewRevocation>,
) -> Result<Json<Revocation, 201>> {
    let (revoked, expires_at) = match new {
        NewRevocation::Token { token } => auth::revocation_of(&token)?,
        NewRevocation::Subject { subject, issuer } => (
            Revoked::Subject { issuer: issuer_or_own(call, issuer)?, subject: subject.into() },
            None,
        ),
        NewRevocation::TokenId { jti, issuer } => {
            (Revoked::TokenId { issuer: issuer_or_own(call, issuer)?, jti }, None)
        }
    };
    let id = revoked.id();
    call.runtime.revoke(call.caller, call.names[0], revoked, expires_at).await?;
    Ok(Json(Revocation { id }))
}

pub(super) async fn lift_revocation(call: Call<'_>, (): ()) -> Result<()> {
    call.runtime.lift_revocation(call.caller, call.names[0], call.names[1]).await
}
