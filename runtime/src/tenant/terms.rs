//! What a tenant may do, and the secrets and revocations that are kept for it.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use bytesize::ByteSize;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::quota::{Period, Rate};
use crate::hosts::Hosts;
use crate::settings::{AgentSpec, Briefing, Policy, RemoteServer, Rule};
use crate::{Owner, Reason, Result};

/// Some keys of [`TenantSettings`], as they were written.
pub type Layer = Map<String, Value>;

/// A limit that is unset does not apply.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TenantSettings {
    /// None of its tokens is good.
    pub suspended: bool,
    pub agents: Option<Vec<String>>,
    /// Replaces the gateway's.
    pub policy: Option<Policy>,
    /// The loosest that a session may ask for. Unset, it is the tenant's own.
    pub max_policy: Option<Policy>,
    pub instructions: Option<String>,
    pub model: Option<String>,
    pub mcp_servers: Vec<RemoteServer>,
    /// Come after the gateway's.
    pub rules: Vec<Rule>,
    /// Beside those of the agent.
    pub allow_hosts: Hosts,
    pub max_active_sessions: Option<usize>,
    pub max_sessions: Option<usize>,
    pub max_connections: Option<usize>,
    pub requests_per_minute: Option<NonZeroU32>,
    pub prompts_per_minute: Option<NonZeroU32>,
    pub max_disk: Option<ByteSize>,
    pub max_tokens_per_day: Option<u64>,
    pub max_tokens_per_month: Option<u64>,
}

impl TenantSettings {
    pub fn read(layer: &Layer) -> Result<Self> {
        serde_path_to_error::deserialize(layer)
            .map_err(|error| Reason::InvalidParams.because(error.to_string()))
    }

    pub(super) fn token_budgets(&self) -> impl Iterator<Item = (Period, u64)> {
        let budgets =
            [(Period::Month, self.max_tokens_per_month), (Period::Day, self.max_tokens_per_day)];
        budgets.into_iter().filter_map(|(period, budget)| Some((period, budget?)))
    }
}

/// What a secret of a tenant's is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// By the name of their agent.
    ModelKeys,
    /// By the name of their route.
    Credentials,
}

/// What the store has of a tenant. It is encrypted there.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Kept {
    pub(crate) overrides: Layer,
    pub(crate) secrets: BTreeMap<Purpose, BTreeMap<String, String>>,
    /// By [`Revoked::id`].
    pub(crate) revocations: BTreeMap<String, Revocation>,
    pub(crate) webhook: Option<Webhook>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Webhook {
    pub url: url::Url,
    /// As Standard Webhooks writes it.
    pub secret: String,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Revocation {
    #[serde(flatten)]
    pub(crate) revoked: Revoked,
    /// When the token ends by itself, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) expires_at: Option<u64>,
    /// Only such a one binds an operator, and only an operator can lift it.
    pub(crate) by_operator: bool,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Revoked {
    Subject { issuer: Arc<str>, subject: Arc<str> },
    TokenId { issuer: Arc<str>, jti: String },
    Token { token_hash: String },
}

impl Revoked {
    /// A signature can be rewritten and stay valid, so a token is known by what was signed.
    pub fn token(jwt: &str) -> Self {
        Self::Token { token_hash: hash(jwt.rsplit_once('.').map_or(jwt, |(signed, _)| signed)) }
    }

    pub(crate) fn subject(owner: &Owner) -> Self {
        Self::Subject { issuer: owner.issuer.clone(), subject: owner.subject.clone() }
    }

    pub fn id(&self) -> String {
        hash(&json!(self).to_string())
    }
}

fn hash(text: &str) -> String {
    hex::encode(&digest(&SHA256, text.as_bytes()).as_ref()[..16])
}

pub(crate) struct Terms {
    pub(crate) settings: TenantSettings,
    /// The same, as written.
    pub(crate) merged: Layer,
    pub(crate) kept: Kept,
    /// It holds unless the tenant has set another.
    pub(crate) configured_webhook: Option<Webhook>,
    pub(super) requests: Option<Arc<Rate>>,
    /// Admins have a rate of their own, so that nobody's flood keeps them from ending it.
    pub(super) admin_requests: Option<Arc<Rate>>,
    pub(super) prompts: Option<Arc<Rate>>,
}

impl Terms {
    /// A rate that has not changed goes on from `before`, so that an edit grants no new burst.
    pub(super) fn new<'a>(
        configured: impl Iterator<Item = &'a Layer>,
        kept: Kept,
        before: Option<&Self>,
    ) -> Result<Self> {
        let mut merged = Layer::new();
        for (key, value) in configured.flat_map(Layer::clone).chain(kept.overrides.clone()) {
            match (merged.get_mut("rules").filter(|_| key == "rules"), value) {
                // A rule of one tenant's must not drop what is denied to all.
                (Some(Value::Array(below)), Value::Array(rules)) => below.extend(rules),
                (_, value) => drop(merged.insert(key, value)),
            }
        }
        let settings = TenantSettings::read(&merged)?;
        let rate = |per_minute: Option<NonZeroU32>, old: fn(&Self) -> &Option<Arc<Rate>>| {
            let old = before.and_then(|terms| old(terms).clone());
            old.filter(|old| Some(old.per_minute) == per_minute)
                .or_else(|| Some(Rate::new(per_minute?).into()))
        };
        Ok(Self {
            requests: rate(settings.requests_per_minute, |old| &old.requests),
            admin_requests: rate(settings.requests_per_minute, |old| &old.admin_requests),
            prompts: rate(settings.prompts_per_minute, |old| &old.prompts),
            settings,
            merged,
            kept,
            configured_webhook: None,
        })
    }

    /// Refuses the bearer of these `names`, if one is revoked or the tenant is suspended.
    pub(super) fn check(&self, names: &[Revoked], is_operator: bool) -> Result<()> {
        let revocations = &self.kept.revocations;
        let binds = |name: &Revoked| {
            revocations.get(&name.id()).is_some_and(|found| found.by_operator || !is_operator)
        };
        if !revocations.is_empty() && names.iter().any(binds) {
            Err(Reason::Unauthorized.because("the token has been revoked"))
        } else if self.settings.suspended && !is_operator {
            Err(Reason::Forbidden.because("this tenant is suspended"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn webhook(&self) -> Option<&Webhook> {
        self.kept.webhook.as_ref().or(self.configured_webhook.as_ref())
    }

    pub(crate) fn allows(&self, agent: &str) -> bool {
        self.settings.agents.as_ref().is_none_or(|agents| agents.iter().any(|name| name == agent))
    }

    /// An agent as it serves this tenant.
    pub(crate) fn apply_to(&self, mut spec: Arc<AgentSpec>) -> Arc<AgentSpec> {
        let TenantSettings { policy, rules, instructions, model, mcp_servers, .. } = &self.settings;
        let own = Briefing {
            instructions: instructions.clone(),
            model: model.clone(),
            mcp_servers: mcp_servers.clone(),
        };
        if !own.is_empty() {
            Arc::make_mut(&mut spec).briefing.add(own);
        }
        if policy.is_some() || !rules.is_empty() {
            let permissions = &mut Arc::make_mut(&mut spec).permissions;
            permissions.policy = policy.unwrap_or(permissions.policy);
            permissions.rules.extend_from_slice(rules);
        }
        spec
    }
}
