//! Someone whose token is good, and whom their tenant admits.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Revoked, Tenant};
use crate::settings::AgentSpec;
use crate::{Error, Owner, Reason, Result};

/// How long a caller who is past the request rate is left alone, so that refusing them stays cheap.
const PENALTY: Duration = Duration::from_millis(50);

/// What a token allows beyond its subject's own sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
pub struct Role {
    /// All of the tenant's sessions, usage, audit, keys and revocations.
    pub is_tenant_admin: bool,
    /// Every tenant's terms, usage and audit, and the content of no session.
    pub is_operator: bool,
}

/// What a verified token says of whoever has it.
#[derive(Deserialize, Serialize)]
pub struct Bearer {
    pub owner: Owner,
    pub role: Role,
    /// Those by which the token can be revoked.
    pub names: Vec<Revoked>,
}

#[derive(Clone)]
pub struct Caller {
    pub(crate) owner: Owner,
    pub(crate) role: Role,
    pub(crate) tenant: Arc<Tenant>,
    /// Each names this caller's token, or its subject.
    names: Arc<[Revoked]>,
}

impl Caller {
    pub(crate) fn admit(
        Bearer { owner, role, mut names }: Bearer,
        tenant: Arc<Tenant>,
    ) -> Result<Self> {
        names.push(Revoked::subject(&owner));
        let caller = Self { owner, role, tenant, names: names.into() };
        caller.check().map(|()| caller)
    }

    pub fn owner(&self) -> &Owner {
        &self.owner
    }

    pub fn bearer(&self) -> Bearer {
        Bearer {
            owner: self.owner.clone(),
            role: self.role,
            names: self.names[..self.names.len() - 1].into(),
        }
    }

    /// Whether they are the same person, with the same rights.
    pub fn is(&self, other: &Self) -> bool {
        (&self.owner, self.role) == (&other.owner, other.role)
    }

    pub fn check(&self) -> Result<()> {
        self.tenant.check(&self.names, self.role.is_operator)
    }

    /// Waits until [`Self::check`] fails.
    pub async fn until_barred(&self) -> Error {
        self.tenant.until_refused(|| self.check()).await
    }

    /// Counts one request or message against the tenant's rate. Past that, it takes a moment.
    pub async fn pace(&self) -> Result<()> {
        let admitted = self.tenant.admit_request(self.role);
        if admitted.is_err() {
            Box::pin(tokio::time::sleep(PENALTY)).await;
        }
        admitted
    }

    /// Refuses unless they may manage the tenant of that name.
    pub fn must_manage(&self, tenant: &str) -> Result<()> {
        match self.role.is_operator || (self.role.is_tenant_admin && *self.owner.tenant == *tenant)
        {
            true => Ok(()),
            false => Err(Reason::Forbidden
                .because("this needs the scope operator, or tenant:admin in that tenant")),
        }
    }

    pub(crate) fn may_use(&self, spec: &AgentSpec) -> bool {
        spec.serves(&self.owner.tenant) && self.tenant.terms.load().allows(&spec.name)
    }

    pub(crate) fn must_operate(&self) -> Result<()> {
        self.role
            .is_operator
            .then_some(())
            .ok_or_else(|| Reason::Forbidden.because("this needs the scope operator"))
    }
}
