//! Tokens: minting them, and the only way to turn one into a [`Principal`].

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use acpgate_runtime::{Error, Owner, Reason};
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::time::Instant;

/// The `iss` and `aud` of the installation's own tokens.
const OWN_NAME: &str = "acpgate";
/// The tenant and the subject of whoever runs a gateway and its client commands on one machine.
pub(crate) const LOCAL_USER: &str = "me";
/// A token may claim to last for longer than a timer can count.
const FAR_ENOUGH: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// Each of these includes the subject's own sessions.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Scope {
    Sessions,
    #[value(name = "tenant:admin")]
    TenantAdmin,
    Operator,
}

#[derive(Deserialize)]
struct Claims {
    iss: Arc<str>,
    sub: Arc<str>,
    tenant: Arc<str>,
    exp: u64,
}

/// A caller whose token has been verified.
#[derive(Debug)]
pub(crate) struct Principal {
    owner: Owner,
    expires: Instant,
}

impl Principal {
    pub(crate) fn owner(&self) -> &Owner {
        &self.owner
    }

    /// When the streams that this token opened must close.
    pub(crate) fn expires(&self) -> Instant {
        self.expires
    }
}

pub(crate) struct Tokens {
    signing: EncodingKey,
    verifying: DecodingKey,
    rules: Validation,
}

impl Tokens {
    pub(crate) fn new(key: &SecretString) -> anyhow::Result<Self> {
        let mut rules = Validation::new(Algorithm::HS256);
        rules.set_required_spec_claims(&["iss", "aud", "sub", "exp"]);
        rules.set_issuer(&[OWN_NAME]);
        rules.set_audience(&[OWN_NAME]);
        rules.validate_nbf = true;
        rules.leeway = 0;
        let key = key.expose_secret().as_bytes();
        Ok(Self {
            signing: EncodingKey::from_secret(key)?,
            verifying: DecodingKey::from_secret(key)?,
            rules,
        })
    }

    pub(crate) fn mint(
        &self,
        tenant: &str,
        subject: &str,
        scopes: &[Scope],
        ttl: Duration,
    ) -> anyhow::Result<String> {
        let names = scopes.iter().filter_map(clap::ValueEnum::to_possible_value);
        let scope = names.map(|value| value.get_name().to_owned()).collect::<Vec<_>>().join(" ");
        let now = since_1970();
        let claims = serde_json::json!({
            "iss": OWN_NAME,
            "aud": OWN_NAME,
            "sub": subject,
            "tenant": tenant,
            "scope": scope,
            "iat": now.as_secs(),
            "exp": now.saturating_add(ttl).as_secs_f64().round() as u64,
        });
        Ok(jsonwebtoken::encode(&Header::new(Algorithm::HS256), &claims, &self.signing)?)
    }

    /// Checks the value of an `Authorization` header.
    pub(crate) fn verify(&self, authorization: &[u8]) -> Result<Principal, Error> {
        let refuse = |why: &str| Reason::Unauthorized.because(why);
        let (_, token) = str::from_utf8(authorization)
            .ok()
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or_else(|| refuse("send a token as `Authorization: Bearer TOKEN`"))?;
        let expired = || refuse("the token has expired");

        let Claims { iss, sub, tenant, exp } =
            match jsonwebtoken::decode(token.trim(), &self.verifying, &self.rules) {
                Ok(token) => token.claims,
                Err(error) => {
                    return Err(match error.kind() {
                        ErrorKind::ExpiredSignature => expired(),
                        ErrorKind::InvalidAudience => refuse("the token is for another audience"),
                        ErrorKind::InvalidSignature => {
                            refuse("the token is signed with another key")
                        }
                        _ => refuse("the token is not valid"),
                    });
                }
            };
        if sub.is_empty() || tenant.is_empty() {
            return Err(refuse("the token must name a tenant and a subject"));
        }
        let left = Duration::from_secs(exp).checked_sub(since_1970()).ok_or_else(expired)?;
        Ok(Principal {
            owner: Owner { issuer: iss, tenant, subject: sub },
            expires: Instant::now() + left.min(FAR_ENOUGH),
        })
    }
}

fn since_1970() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
