//! The REST endpoints. The runtime decides who may do what; this reads requests and writes answers.

use acpgate_runtime::{Access, Book, CredentialChanges, Error, Purpose, Reason, Revoked};
use http::StatusCode;
use pingora::protocols::http::ServerSession;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::respond::Response;
use super::{Edge, body};
use crate::auth::{self, Principal};

#[derive(Clone, Copy)]
pub(crate) enum Api {
    Agents,
    Options,
    IssueTicket,
    DeleteSession,
    Log,
    SetCredentials,
    Shares,
    Share,
    Unshare,
    Ledger(Book),
    Tenants,
    Tenant,
    SetTenant,
    DeleteTenant,
    SetSecret(Purpose),
    RemoveSecret(Purpose),
    Revoke,
    LiftRevocation,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct NewShare {
    subject: String,
    /// The caller's own, if unset. So too below.
    issuer: Option<String>,
    access: Access,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OfIssuer {
    issuer: Option<String>,
}

/// These two are untagged, so that the error for a wrong one quotes no secret.
#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = r#"send {"secret": "..."}"#)]
enum NewSecret {
    Given { secret: String },
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "send a token, or a subject or a jti with its issuer"
)]
enum NewRevocation {
    Token { token: String },
    Subject { subject: String, issuer: Option<String> },
    TokenId { jti: String, issuer: Option<String> },
}

/// `names` are those in the path.
pub(super) async fn serve(
    edge: &Edge,
    api: Api,
    http: &mut ServerSession,
    principal: Principal,
    names: [&str; 2],
) -> Result<Response, Error> {
    let ([first, second], runtime, caller) = (names, &edge.runtime, &principal.caller);
    let of = |issuer: Option<String>| match (issuer, &caller.owner().issuer) {
        (Some(issuer), _) => Ok(issuer.into()),
        // A back end with a token of the installation's most often means a user of its provider.
        (None, own) if &**own == auth::OWN_NAME && !edge.live.load().issuers.is_empty() => {
            Err(Reason::InvalidParams.because("this gateway has several issuers, so name one"))
        }
        (None, own) => Ok(own.clone()),
    };
    let (body, _share) = body::read_small(edge, http, caller).await?;
    let uri = http.req_header().uri.clone();
    let done = |()| Response::empty(StatusCode::NO_CONTENT);
    Ok(match api {
        Api::Agents => Response::json(StatusCode::OK, &json!(runtime.agents(caller).await)),
        Api::Options => {
            let mut menu = runtime.options(caller, first).await?;
            menu["allowedModels"] = json!(edge.live.load().egress.models_of(first));
            Response::json(StatusCode::OK, &menu)
        }
        Api::IssueTicket => {
            let (ticket, life) = edge.tickets.issue(principal.clone())?;
            Response::json(
                StatusCode::CREATED,
                &json!({ "ticket": ticket, "expiresInMs": life.as_millis() as u64 }),
            )
        }
        Api::DeleteSession => done(runtime.delete_session(caller, first).await?),
        Api::Log => Response::text(runtime.log(caller, first).await?),
        Api::SetCredentials => {
            done(runtime.set_credentials(caller, first, CredentialChanges::read(&body)?).await?)
        }
        Api::Shares => Response::json(
            StatusCode::OK,
            &json!({ "items": runtime.grants(caller, first).await? }),
        ),
        Api::Share => {
            let NewShare { subject, issuer, access } = read(&body)?;
            done(runtime.share(caller, first, (&of(issuer)?, &subject), Some(access)).await?)
        }
        Api::Unshare => {
            let OfIssuer { issuer } = query(&uri)?;
            done(runtime.share(caller, first, (&of(issuer)?, second), None).await?)
        }
        Api::Ledger(book) => {
            Response::json(StatusCode::OK, &runtime.ledger(caller, book, query(&uri)?).await?)
        }
        Api::Tenants => {
            Response::json(StatusCode::OK, &runtime.tenants(caller, query(&uri)?).await?)
        }
        Api::Tenant => Response::json(StatusCode::OK, &runtime.tenant(caller, first).await?),
        Api::SetTenant => {
            runtime.set_tenant(caller, first, read(&body)?).await?;
            Response::json(StatusCode::OK, &runtime.tenant(caller, first).await?)
        }
        Api::DeleteTenant => done(runtime.delete_tenant(caller, first).await?),
        Api::SetSecret(purpose) => {
            let NewSecret::Given { secret } = read(&body)?;
            caller.must_manage(first)?;
            edge.live.load().egress.check_use(purpose, second)?;
            done(runtime.set_secret(caller, first, (purpose, second), Some(&secret)).await?)
        }
        Api::RemoveSecret(purpose) => {
            done(runtime.set_secret(caller, first, (purpose, second), None).await?)
        }
        Api::Revoke => {
            let (revoked, expires_at) = match read(&body)? {
                NewRevocation::Token { token } => auth::revocation_of(&token)?,
                NewRevocation::Subject { subject, issuer } => {
                    (Revoked::Subject { issuer: of(issuer)?, subject: subject.into() }, None)
                }
                NewRevocation::TokenId { jti, issuer } => {
                    (Revoked::TokenId { issuer: of(issuer)?, jti }, None)
                }
            };
            let id = revoked.id();
            runtime.revoke(caller, first, revoked, expires_at).await?;
            Response::json(StatusCode::CREATED, &json!({ "id": id }))
        }
        Api::LiftRevocation => done(runtime.lift_revocation(caller, first, second).await?),
    })
}

fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, Error> {
    serde_json::from_slice(body)
        .map_err(|error| Reason::InvalidParams.because(format!("the body is wrong: {error}")))
}

fn query<T: DeserializeOwned>(uri: &http::Uri) -> Result<T, Error> {
    let read = serde_urlencoded::from_str(uri.query().unwrap_or_default());
    read.map_err(|error| Reason::InvalidParams.because(format!("the query is wrong: {error}")))
}
