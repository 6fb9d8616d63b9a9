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
use crate::settings::{AgentSpec, Policy, Rule};
use crate::{Reason, Result};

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
}

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Revocation {
    #[serde(flatten)]
    pub revoked: Revoked,
    /// When the token ends by itself, in seconds since 1970.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<u64>,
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
    pub(super) requests: Option<Arc<Rate>>,
    pub(super) prompts: Option<Arc<Rate>>,
}

impl Terms {
    /// A rate that has not changed goes on from `before`, so that an edit grants no new burst.
    pub(super) fn new<'a>(
        configured: impl Iterator<Item = &'a Layer>,
        kept: Kept,
        before: Option<&Self>,
    ) -> Result<Self> {
        let mut merged: Layer = configured.flat_map(Layer::clone).collect();
        merged.extend(kept.overrides.clone());
        let settings = TenantSettings::read(&merged)?;
        let rate = |per_minute: Option<NonZeroU32>, old: Option<&Arc<Rate>>| {
            let same = old.filter(|old| Some(old.per_minute) == per_minute).cloned();
            same.or_else(|| Some(Rate::new(per_minute?).into()))
        };
        Ok(Self {
            requests: rate(
                settings.requests_per_minute,
                before.and_then(|terms| terms.requests.as_ref()),
            ),
            prompts: rate(
                settings.prompts_per_minute,
                before.and_then(|terms| terms.prompts.as_ref()),
            ),
            settings,
            merged,
            kept,
        })
    }

    pub(crate) fn allows(&self, agent: &str) -> bool {
        self.settings.agents.as_ref().is_none_or(|agents| agents.iter().any(|name| name == agent))
    }

    /// An agent as it serves this tenant.
    pub(crate) fn apply_to(&self, mut spec: Arc<AgentSpec>) -> Arc<AgentSpec> {
        let TenantSettings { policy, rules, .. } = &self.settings;
        if policy.is_some() || !rules.is_empty() {
            let permissions = &mut Arc::make_mut(&mut spec).permissions;
            permissions.policy = policy.unwrap_or(permissions.policy);
            permissions.rules.extend_from_slice(rules);
        }
        spec
    }
}
