//! Who may do what with a session.

use std::sync::Arc;

use arc_swap::ArcSwap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

use crate::{Caller, Error, Owner, Reason, Result};

/// Each includes those before it.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize, JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Access {
    /// Load it, and read its log.
    View,
    /// Prompt, cancel, answer, change its settings, and close it.
    Drive,
    /// Set it up, share it, give it credentials, and delete it.
    #[serde(skip_deserializing)]
    Own,
}

/// A session is shared with this person, of its own tenant.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
pub struct Grant {
    pub issuer: Arc<str>,
    pub subject: Arc<str>,
    pub access: Access,
}

impl Grant {
    pub(crate) fn stored(issuer: Arc<str>, subject: Arc<str>, may_drive: bool) -> Self {
        Self { issuer, subject, access: if may_drive { Access::Drive } else { Access::View } }
    }
}

pub(crate) struct Acl {
    pub(crate) owner: Owner,
    pub(crate) grants: ArcSwap<Vec<Grant>>,
    pub(crate) editing: tokio::sync::Mutex<()>,
    /// Tells that `grants` have changed.
    pub(crate) changed: Notify,
}

impl Acl {
    pub(super) fn new(owner: Owner, grants: Vec<Grant>) -> Arc<Self> {
        Arc::new(Self {
            owner,
            grants: ArcSwap::from_pointee(grants),
            editing: Default::default(),
            changed: Notify::new(),
        })
    }

    pub(crate) fn replace(&self, grants: Vec<Grant>) {
        self.grants.store(grants.into());
        self.changed.notify_waiters();
    }

    pub(crate) fn access(&self, caller: &Caller) -> Option<Access> {
        let who = &caller.owner;
        if who.tenant != self.owner.tenant {
            None
        } else if *who == self.owner || caller.role.is_tenant_admin {
            Some(Access::Own)
        } else {
            let grants = self.grants.load();
            grants
                .iter()
                .find(|grant| (&grant.issuer, &grant.subject) == (&who.issuer, &who.subject))
                .map(|grant| grant.access)
        }
    }

    /// To someone who may not see it, the session does not exist.
    pub(crate) fn require(&self, caller: &Caller, needed: Access) -> Result<()> {
        match self.access(caller).ok_or_else(Error::session_not_found)? {
            access if access >= needed => Ok(()),
            Access::View => {
                Err(Reason::Forbidden.because("this session is shared with you only to view"))
            }
            _ => Err(Reason::Forbidden.because("only the session's owner may do that")),
        }
    }
}
