//! What can be done to a session from outside ACP.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Runtime;
use crate::connection::Reply;
use crate::ledger::Line;
use crate::session::{Access, DELETE, Errand, Grant, Handle, Request, Response};
use crate::store::Change;
use crate::{Caller, CredentialChanges, Error, Reason, Result};

const MAX_GRANTS: usize = 256;
/// Of an issuer, a tenant or a subject.
pub const MAX_NAME: usize = 256;

impl Runtime {
    /// The end of what a session's agents printed that was not ACP.
    pub async fn log(&self, caller: &Caller, session: &str) -> Result<Vec<u8>> {
        self.sessions.store.log(self.find(caller, session, Access::View).await?.id).await
    }

    pub async fn delete_session(&self, caller: &Caller, session: &str) -> Result<()> {
        let session = self.find(caller, session, Access::Own).await?;
        session.run(Errand::Delete, Some(audit(caller, &session, DELETE, Value::Null))).await
    }

    /// They hold from the sandbox's next request.
    pub async fn set_credentials(
        &self,
        caller: &Caller,
        session: &str,
        changes: CredentialChanges,
    ) -> Result<()> {
        let session = self.find(caller, session, Access::Own).await?;
        let line = audit(
            caller,
            &session,
            "session.credentials",
            json!({ "routes": Vec::from_iter(changes.0.keys()) }),
        );
        session.run(Errand::SetCredentials(changes), Some(line)).await
    }

    pub async fn grants(&self, caller: &Caller, session: &str) -> Result<Arc<Vec<Grant>>> {
        Ok(self.find(caller, session, Access::Own).await?.acl.grants.load_full())
    }

    /// Gives someone in the session's tenant this access, or with none takes theirs away.
    pub async fn share(
        &self,
        caller: &Caller,
        session: &str,
        (issuer, subject): (&str, &str),
        access: Option<Access>,
    ) -> Result<()> {
        let session = self.find(caller, session, Access::Own).await?;
        let (acl, is_named) = (&session.acl, |name: &str| (1..=MAX_NAME).contains(&name.len()));
        if !is_named(issuer)
            || !is_named(subject)
            || (issuer, subject) == (&*acl.owner.issuer, &*acl.owner.subject)
        {
            return Err(Reason::InvalidParams
                .because("name someone other than the session's owner, in up to 256 bytes"));
        }
        if session.elsewhere.is_some() {
            return Err(Error::session_has_moved());
        }
        let _alone = acl.editing.lock().await;
        let mut grants = Vec::clone(&acl.grants.load());
        grants.retain(|grant| (&*grant.issuer, &*grant.subject) != (issuer, subject));
        grants.extend(access.map(|access| Grant {
            issuer: issuer.into(),
            subject: subject.into(),
            access,
        }));
        if grants.len() > MAX_GRANTS {
            return Err(Reason::QuotaExceeded
                .because(format!("a session can be shared with {MAX_GRANTS} people")));
        }
        let line = audit(
            caller,
            &session,
            "session.share",
            json!({ "with": { "issuer": issuer, "subject": subject }, "access": access }),
        );
        self.sessions
            .committer
            .commit(Change { grants: Some(grants.clone()), ..Change::of_line(line) }, true)
            .await?;
        acl.replace(grants);
        session.run(Errand::Recheck, None).await
    }

    /// Waits until the caller lacks that access.
    pub async fn until_denied(&self, caller: &Caller, session: &str, needed: Access) -> Error {
        let session = match self.find(caller, session, needed).await {
            Ok(session) => session,
            Err(error) => return error,
        };
        loop {
            let changed = session.acl.changed.notified();
            if let Err(error) = session.acl.require(caller, needed) {
                return error;
            }
            changed.await;
        }
    }

    /// Makes a request that a client could have made, and waits for its end.
    pub(super) async fn call(
        &self,
        caller: &Caller,
        session: &Handle,
        request: Request,
    ) -> Result<()> {
        let (reply, response) = Reply::direct(&self.sessions, caller);
        session.request(reply, request).await;
        response.await.map_or_else(|_| Err(Error::session_not_found()), Response::into_outcome)
    }

    pub(super) async fn find(
        &self,
        caller: &Caller,
        session: &str,
        needed: Access,
    ) -> Result<Handle> {
        self.sessions
            .find(caller, session.parse().map_err(|_| Error::session_not_found())?, needed)
            .await
    }
}

pub(super) fn audit(caller: &Caller, session: &Handle, action: &str, detail: Value) -> Line {
    Line::audit(caller.owner(), &session.acl.owner.tenant, Some(session.id), action, detail)
}
