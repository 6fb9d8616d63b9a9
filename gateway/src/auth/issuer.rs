//! An OIDC issuer, and how its claims name a tenant and scopes.

use std::sync::{Arc, OnceLock};

use acpgate_runtime::{Error, Reason};
use jsonwebtoken::{Algorithm, Header};
use serde::Deserialize;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use url::Url;

use super::keys::{self, Keys};
use super::{OWN_NAME, Verified, explain, refuse, role_of, rules};

#[derive(Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct IssuerSettings {
    pub(crate) issuer: String,
    audience: String,
    jwks_url: Option<Url>,
    #[serde(default = "usual_algorithms")]
    algorithms: Vec<Algorithm>,
    tenant_claim: Option<String>,
    subject_claim: Option<String>,
    scope_claim: Option<String>,
    #[serde(default)]
    scope_prefix: String,
    /// The tenants that it may speak for.
    tenants: Option<Vec<String>>,
    /// Many issuers grant whatever scope a client asks for.
    #[serde(default)]
    allow_operator: bool,
}

fn usual_algorithms() -> Vec<Algorithm> {
    vec![Algorithm::RS256, Algorithm::ES256, Algorithm::EdDSA]
}

pub(crate) struct Issuer {
    settings: IssuerSettings,
    keys: Arc<Keys>,
    /// Lasts through reloads for as long as its settings do.
    standing: OnceLock<CancellationToken>,
}

impl Issuer {
    /// The error has the key that is wrong.
    pub(crate) fn new(
        settings: IssuerSettings,
        http: reqwest::Client,
    ) -> Result<Self, (&'static str, &'static str)> {
        let is_shared = |algorithm| {
            matches!(algorithm, &Algorithm::HS256 | Algorithm::HS384 | Algorithm::HS512)
        };
        if settings.issuer == OWN_NAME {
            return Err(("issuer", "that is the name of the installation's own tokens"));
        } else if settings.algorithms.iter().any(is_shared) {
            return Err(("algorithms", "an issuer's keys are public, so HMAC cannot be one"));
        } else if settings.allow_operator && settings.tenants.is_some() {
            return Err((
                "allow_operator",
                "an operator reaches every tenant, so this issuer would not be held to its own",
            ));
        }
        let source = match &settings.jwks_url {
            Some(url) => keys::Source::direct(url).ok_or("jwks_url"),
            None => keys::Source::discovered(&settings.issuer).ok_or("issuer"),
        };
        let source =
            source.map_err(|key| (key, "it must be an https URL, or an http one on loopback"))?;
        Ok(Self { keys: Keys::new(source, http), settings, standing: OnceLock::new() })
    }

    pub(crate) fn name(&self) -> &str {
        &self.settings.issuer
    }

    /// Puts the `new` in the place of the `old`. They keep the keys that were known until they have
    /// fetched their own, and the streams of an issuer that has gone or changed are closed.
    pub(crate) fn replace(old: &[Arc<Self>], new: &[Arc<Self>]) {
        for old in old {
            new.iter().for_each(|new| new.keys.inherit(&old.keys));
            match new.iter().find(|new| new.settings == old.settings) {
                Some(same) => drop(same.standing.set(old.standing().clone())),
                None => old.standing().cancel(),
            }
        }
        new.iter().for_each(|new| new.keys.keep_fresh());
    }

    pub(super) fn standing(&self) -> &CancellationToken {
        self.standing.get_or_init(CancellationToken::new)
    }

    pub(super) async fn verify(&self, token: &str, header: &Header) -> Result<Verified, Error> {
        let settings = &self.settings;
        if !settings.algorithms.contains(&header.alg) {
            return Err(refuse(
                "the token is signed with an algorithm that its issuer may not use",
            ));
        }
        let rules = rules(header.alg, &settings.issuer, &settings.audience);
        let claims = self.keys.decode(token, header, &rules).await?.map_err(explain)?;
        let (tenant, role) = settings.read(&claims)?;
        let subject = claim(&claims, settings.subject_claim.as_deref().unwrap_or("sub"));
        let subject = subject.as_str().unwrap_or_default().into();
        Ok(Verified { claims, tenant, subject, role, standing: self.standing().clone() })
    }
}

impl IssuerSettings {
    fn read(&self, claims: &Value) -> Result<(String, acpgate_runtime::Role), Error> {
        let name = self.tenant_claim.as_deref().unwrap_or("tenant");
        let tenant = match (claim(claims, name), self.tenants.as_deref()) {
            (Value::Null, Some([only])) if self.tenant_claim.is_none() => Some(only.clone()),
            (Value::Array(items), _) if items.len() == 1 => items[0].as_str().map(String::from),
            (Value::Object(fields), _) if fields.len() == 1 => fields.keys().next().cloned(),
            (Value::Number(number), _) => Some(number.to_string()),
            (value, _) => value.as_str().map(String::from),
        };
        let tenant = tenant
            .ok_or_else(|| refuse(&format!("the token's claim {name} must name one tenant")))?;
        if self.tenants.as_ref().is_some_and(|tenants| !tenants.contains(&tenant)) {
            return Err(
                Reason::Unauthorized.because("the token's issuer may not speak for that tenant")
            );
        }
        let mut role = role_of(
            claim(claims, self.scope_claim.as_deref().unwrap_or("scope")),
            &self.scope_prefix,
        );
        role.is_operator &= self.allow_operator;
        Ok((tenant, role))
    }
}

/// The claim of that name, or else the one that its dots lead to.
fn claim<'a>(claims: &'a Value, name: &str) -> &'a Value {
    claims.get(name).unwrap_or_else(|| name.split('.').fold(claims, |value, step| &value[step]))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn tenants_and_scopes_are_read_in_the_shapes_that_providers_give_them() {
        for (settings, claims, expected) in [
            // Auth0
            (
                "tenant_claim = 'org_id'\nscope_claim = 'permissions'",
                json!({ "org_id": "a", "permissions": ["tenant:admin"] }),
                Some(("a", true, false)),
            ),
            (
                "tenant_claim = 'https://x.example/t'",
                json!({ "https://x.example/t": 7, "scope": "openid operator" }),
                Some(("7", false, false)),
            ),
            // Keycloak
            (
                "tenant_claim = 'organization'\nscope_claim = 'realm_access.roles'\nallow_operator = true",
                json!({ "organization": { "a": {} }, "realm_access": { "roles": ["operator", "no tenant:admin"] } }),
                Some(("a", false, true)),
            ),
            (
                "tenant_claim = 'organization'",
                json!({ "organization": ["a"] }),
                Some(("a", false, false)),
            ),
            ("tenant_claim = 'organization'", json!({ "organization": ["a", "b"] }), None),
            // Entra
            (
                "tenant_claim = 'tid'\nscope_claim = 'scp'\nscope_prefix = 'gate.'",
                json!({ "tid": "a", "scp": "x gate.tenant:admin" }),
                Some(("a", true, false)),
            ),
            (
                "scope_prefix = 'gate.'",
                json!({ "tenant": "a", "scope": "tenant:admin" }),
                Some(("a", false, false)),
            ),
            // Okta, for one customer
            (
                "tenants = ['a']\nscope_claim = 'scp'",
                json!({ "scp": ["tenant:admin"] }),
                Some(("a", true, false)),
            ),
            ("tenants = ['a']", json!({ "tenant": "b" }), None),
            ("", json!({}), None),
        ] {
            let settings: IssuerSettings =
                toml::from_str(&format!("issuer = 'i'\naudience = 'a'\n{settings}")).unwrap();
            let read = settings.read(&claims).ok();
            let read = read
                .as_ref()
                .map(|(tenant, role)| (&**tenant, role.is_tenant_admin, role.is_operator));
            assert_eq!(read, expected, "{claims}");
        }
    }
}
