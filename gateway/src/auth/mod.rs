//! Tokens, and the only way to turn one into a [`Principal`].

mod grant;
mod issuer;
mod keys;
mod own;
mod pass;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use acpgate_runtime::{Bearer, Caller, Error, MAX_NAME, Owner, Reason, Revoked, Role, Runtime};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

pub(crate) use grant::{PreviewGrant, is_credential};
pub(crate) use issuer::{Issuer, IssuerSettings};
pub(crate) use own::{LOCAL_USER, OWN_NAME, Tokens};
pub(crate) use pass::Pass;

/// A token may claim to last for longer than a timer can count.
const FAR_ENOUGH: Duration = Duration::from_secs(365 * 24 * 60 * 60);
/// An issuer's clock may be this many seconds ahead. The expiry gets no such grace.
const CLOCK_SKEW: u64 = 60;

/// Each of these includes the subject's own sessions.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Scope {
    Sessions,
    #[value(name = "tenant:admin")]
    TenantAdmin,
    Operator,
}

/// A caller whose token has been verified.
#[derive(Clone)]
pub(crate) struct Principal {
    pub(crate) caller: Caller,
    expires: Instant,
    /// Cancelled when a reload removes or changes the token's issuer.
    standing: CancellationToken,
}

/// The claims of a token whose signature, issuer and audience are right, with what they grant.
struct Verified {
    claims: Value,
    tenant: String,
    subject: String,
    role: Role,
    standing: CancellationToken,
}

impl Principal {
    /// Checks the value of an `Authorization` header.
    pub(crate) async fn of(
        authorization: &[u8],
        own: &Tokens,
        issuers: &[Arc<Issuer>],
        runtime: &Runtime,
    ) -> Result<Self, Error> {
        let (_, token) = str::from_utf8(authorization)
            .ok()
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refuse("send a token as `Authorization: Bearer TOKEN`"))?;
        let token = token.trim();

        // The algorithm and the claimed issuer only choose who checks the token.
        let header = jsonwebtoken::decode_header(token).map_err(explain)?;
        let Verified { claims, tenant, subject, role, standing } = match header.alg {
            Algorithm::HS256 => own.verify(token)?,
            _ => {
                let claimed = unverified_claims(token)?;
                let issuer = issuers.iter().find(|issuer| claimed["iss"] == issuer.name());
                Box::pin(
                    issuer
                        .ok_or_else(|| refuse("the token is from an unknown issuer"))?
                        .verify(token, &header),
                )
                .await?
            }
        };

        let name = |text: Option<&str>| {
            let text = text.filter(|text| (1..=MAX_NAME).contains(&text.len()));
            text.map(Arc::from).ok_or_else(|| {
                refuse("the token must name a tenant and a subject, in up to 256 bytes each")
            })
        };
        let owner = Owner {
            issuer: name(claims["iss"].as_str())?,
            tenant: name(Some(&tenant))?,
            subject: name(Some(&subject))?,
        };
        let expiry = Duration::from_secs(claims["exp"].as_f64().unwrap_or(0.0) as u64);
        let left = expiry
            .checked_sub(since_1970())
            .ok_or_else(|| explain(ErrorKind::ExpiredSignature.into()))?;
        // Entra has its own name for it.
        let jti = claims["jti"]
            .as_str()
            .or(claims["uti"].as_str())
            .map(|jti| Revoked::TokenId { issuer: owner.issuer.clone(), jti: jti.into() });
        let caller = runtime
            .admit(Bearer {
                owner,
                role,
                names: jti.into_iter().chain([Revoked::token(token)]).collect(),
            })
            .await?;
        Ok(Self { caller, expires: Instant::now() + left.min(FAR_ENOUGH), standing })
    }

    /// Waits until the streams that this token opened must close, and says why.
    pub(crate) async fn ended(&self) -> &'static str {
        tokio::select! {
            () = sleep_until(self.expires) => "the token has expired",
            () = self.standing.cancelled() => "the token's issuer has changed",
            barred = self.caller.until_barred() => match barred.reason {
                Reason::Forbidden => "this tenant is suspended",
                _ => "the token has been revoked",
            },
        }
    }
}

/// How to revoke a token, which need not be good for that, and when it ends by itself.
pub(crate) fn revocation_of(token: &str) -> Result<(Revoked, Option<u64>), Error> {
    let claims = unverified_claims(token.trim())
        .map_err(|_| Reason::InvalidParams.because("the token is not a JWT"))?;
    Ok((Revoked::token(token.trim()), claims["exp"].as_u64()))
}

fn unverified_claims(token: &str) -> Result<Value, Error> {
    jsonwebtoken::dangerous::insecure_decode(token).map(|token| token.claims).map_err(explain)
}

fn rules(algorithm: Algorithm, issuer: &str, audience: &str) -> Validation {
    let mut rules = Validation::new(algorithm);
    rules.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
    rules.set_issuer(&[issuer]);
    rules.set_audience(&[audience]);
    (rules.validate_nbf, rules.leeway) = (true, CLOCK_SKEW);
    rules
}

/// What a claim grants, whether it is a list or one text with spaces.
fn role_of(claim: &Value, prefix: &str) -> Role {
    let texts = claim
        .as_array()
        .map_or(std::slice::from_ref(claim), Vec::as_slice)
        .iter()
        .filter_map(Value::as_str);
    // An item of a list is one name, spaces and all.
    let scopes = Vec::from_iter(
        texts.flat_map(|text| text.splitn(if claim.is_array() { 1 } else { usize::MAX }, ' ')),
    );
    let has = |scope| scopes.iter().any(|name| name.strip_prefix(prefix) == Some(scope));
    Role { is_tenant_admin: has("tenant:admin"), is_operator: has("operator") }
}

fn refuse(why: &str) -> Error {
    Reason::Unauthorized.because(why)
}

fn explain(error: jsonwebtoken::errors::Error) -> Error {
    match error.kind() {
        ErrorKind::ExpiredSignature => refuse("the token has expired"),
        ErrorKind::InvalidAudience => refuse("the token is for another audience"),
        ErrorKind::InvalidSignature => refuse("the token is signed with another key"),
        ErrorKind::MissingRequiredClaim(claim) => refuse(&format!("the token has no {claim}")),
        _ => refuse("the token is not valid"),
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
