//! The permission broker: who answers an agent's request to use a tool, and with which option.

mod asking;
mod command;
mod offer;
mod remembered;
mod rule;
#[cfg(test)]
mod tests;
mod tool_call;

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use asking::Asking;
pub(crate) use asking::Guard;
pub(crate) use offer::{Choice, Offer};
pub(crate) use remembered::{Key, Remembered};
use rule::Action;
pub use rule::Rule;
pub(crate) use tool_call::{Patch, ToolCall, ToolCalls};

use crate::acp::schema::ToolKind;
use crate::journal::Decider;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Permissions {
    pub policy: Policy,
    /// How long a question waits for a person.
    #[serde(with = "humantime_serde")]
    pub timeout: Duration,
    pub rules: Vec<Rule>,
}

impl Default for Permissions {
    fn default() -> Self {
        Self { policy: Policy::Ask, timeout: Duration::from_secs(10 * 60), rules: Vec::new() }
    }
}

/// What happens to a request that no rule and no earlier answer covers.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum Policy {
    /// Approves what only looks, and rejects the rest.
    ReadOnly,
    /// Approves what only looks, and asks about the rest.
    Ask,
    Allow,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Decided(Choice, Decider),
    /// A person decides. If they say "always", that is remembered under this key.
    Ask(Option<Key>),
}

impl Permissions {
    pub(crate) fn judge(&self, call: &ToolCall, offer: &Offer, remembered: &Remembered) -> Verdict {
        let reject = |by| Verdict::Decided(offer.rejection(), by);
        let approve =
            |always, by| offer.approval(always).map(|choice| Verdict::Decided(choice, by));
        let rule = |action| {
            let at = self.rules.iter().position(|rule| rule.applies(action, call))?;
            Some(Decider::Rule { rule: at + 1 })
        };
        if let Some(by) = rule(Action::Deny) {
            return reject(by);
        } else if rule(Action::Ask).is_some() {
            // An "always" would reach beyond what the rule asks about.
            return Verdict::Ask(None);
        }

        // An approval that the offer cannot express leaves the request to the next in line.
        let key = Key::of(call);
        let by_memory = || match remembered.find(key.as_ref()?)? {
            (true, by) => approve(true, by),
            (false, by) => Some(reject(by)),
        };
        let only_looks = {
            use ToolKind::*;
            matches!(call.kind(), Read | Search | Fetch | Think)
        };
        let is_allow = self.policy == Policy::Allow;
        let by_policy = || approve(is_allow, Decider::Policy).filter(|_| is_allow || only_looks);

        let by_rule = rule(Action::Allow).and_then(|by| approve(false, by));
        by_rule.or_else(by_memory).or_else(by_policy).unwrap_or_else(|| match self.policy {
            Policy::Ask => Verdict::Ask(key),
            Policy::ReadOnly | Policy::Allow => reject(Decider::Policy),
        })
    }

    /// Whether anything could be refused, so that it matters whether the agent asks.
    pub(crate) fn need_asking(&self) -> bool {
        self.policy != Policy::Allow || self.rules.iter().any(Rule::restricts)
    }
}
