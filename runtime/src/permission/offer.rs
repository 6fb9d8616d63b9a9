//! The options of a permission request, and which of them carries a decision. Their ids differ from
//! agent to agent, so only their kinds count.

use serde::{Deserialize, Serialize};

use crate::acp::schema::{
    PermissionOptionKind as Kind, RequestPermissionOutcome as Outcome, SelectedPermissionOutcome,
};
use crate::{Reason, Result};

/// An offer is held and stored for as long as its question is open.
const MAX_OFFER: usize = 16 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub(crate) struct Offer(Vec<Offered>);

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Offered {
    option_id: String,
    kind: Kind,
    /// It would stop the agent asking, so it is never sent.
    #[serde(default)]
    is_struck: bool,
}

/// What the agent is told.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Choice {
    pub(crate) approved: bool,
    pub(crate) outcome: Outcome,
}

impl Choice {
    pub(crate) const CANCELLED: Self = Self { approved: false, outcome: Outcome::Cancelled };
}

impl Offer {
    /// Strikes out each approval for whose id, and whether it is for always, `stops_asking` holds.
    pub(crate) fn vetted(mut self, stops_asking: impl Fn(&str, bool) -> bool) -> Result<Self> {
        if self.0.iter().map(|option| size_of::<Offered>() + option.option_id.len()).sum::<usize>()
            > MAX_OFFER
        {
            return Err(Reason::InvalidParams.because("the request has too many options"));
        }
        for option in &mut self.0 {
            option.is_struck = option.approves()
                && stops_asking(&option.option_id, option.kind == Kind::AllowAlways);
        }
        Ok(self)
    }

    /// An approval for once, so that the agent keeps asking. Failing that, one for always if the
    /// decider said `always`.
    pub(crate) fn approval(&self, always: bool) -> Option<Choice> {
        self.first(Kind::AllowOnce).or_else(|| self.first(Kind::AllowAlways).filter(|_| always))
    }

    pub(crate) fn rejection(&self) -> Choice {
        let offered = self.first(Kind::RejectOnce).or_else(|| self.first(Kind::RejectAlways));
        offered.unwrap_or(Choice::CANCELLED)
    }

    /// What follows from a person's pick, and whether they meant it for always.
    pub(crate) fn picked(&self, id: &str) -> (Choice, bool) {
        let Some(option) = self.0.iter().find(|option| option.option_id == id) else {
            return (self.rejection(), false);
        };
        match option.kind {
            Kind::AllowOnce | Kind::RejectOnce if !option.is_struck => (option.choice(), false),
            Kind::AllowOnce | Kind::AllowAlways => {
                let always = !option.is_struck;
                (self.approval(always).unwrap_or_else(|| self.rejection()), always)
            }
            _ => (self.rejection(), true),
        }
    }

    fn first(&self, kind: Kind) -> Option<Choice> {
        self.0.iter().find(|option| option.kind == kind && !option.is_struck).map(Offered::choice)
    }
}

impl Offered {
    fn approves(&self) -> bool {
        matches!(self.kind, Kind::AllowOnce | Kind::AllowAlways)
    }

    fn choice(&self) -> Choice {
        let selected = SelectedPermissionOutcome::new(self.option_id.clone());
        Choice { approved: self.approves(), outcome: Outcome::Selected(selected) }
    }
}
