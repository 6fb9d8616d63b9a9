//! The installation's own tokens.

use std::time::Duration;

use acpgate_runtime::Error;
use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{Scope, Verified, explain, role_of, rules, since_1970};

/// Their `iss` and `aud`.
pub(crate) const OWN_NAME: &str = "acpgate";
/// The tenant and the subject of whoever runs a gateway and its client commands on one machine.
pub(crate) const LOCAL_USER: &str = "me";

pub(crate) struct Tokens {
    signing: EncodingKey,
    verifying: DecodingKey,
    rules: Validation,
}

impl Tokens {
    pub(crate) fn new(key: &SecretString) -> anyhow::Result<Self> {
        let key = key.expose_secret().as_bytes();
        Ok(Self {
            signing: EncodingKey::from_secret(key)?,
            verifying: DecodingKey::from_secret(key)?,
            rules: rules(Algorithm::HS256, OWN_NAME, OWN_NAME),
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
        let claims = json!({
            "iss": OWN_NAME,
            "aud": OWN_NAME,
            "sub": subject,
            "tenant": tenant,
            "scope": scope,
            "jti": hex::encode(rand::random::<[u8; 12]>()),
            "iat": now.as_secs(),
            "exp": now.saturating_add(ttl).as_secs_f64().round() as u64,
        });
        Ok(self.sign(&claims)?)
    }

    pub(super) fn sign(&self, claims: &impl Serialize) -> jsonwebtoken::errors::Result<String> {
        jsonwebtoken::encode(&Header::new(Algorithm::HS256), claims, &self.signing)
    }

    pub(super) fn read<T: DeserializeOwned>(
        &self,
        token: &str,
        rules: &Validation,
    ) -> Result<T, Error> {
        Ok(jsonwebtoken::decode(token, &self.verifying, rules).map_err(explain)?.claims)
    }

    pub(super) fn verify(&self, token: &str) -> Result<Verified, Error> {
        let claims: Value = self.read(token, &self.rules)?;
        let [tenant, subject] =
            ["tenant", "sub"].map(|name| claims[name].as_str().unwrap_or_default().into());
        let role = role_of(&claims["scope"], "");
        Ok(Verified { tenant, subject, role, claims, standing: CancellationToken::new() })
    }
}
