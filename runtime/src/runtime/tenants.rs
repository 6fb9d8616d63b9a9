//! Managing tenants, and reading their ledger.

use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::{Value, json};

use super::Runtime;
use super::page::{Page, page_size};
use super::retention::DELETIONS_AT_ONCE;
use super::sessions::MAX_NAME;
use crate::ledger::{self, Book, Line};
use crate::session::account::{MAX_SECRETS, clean_secret};
use crate::session::{DELETE, Errand};
use crate::store::{LineQuery, Selection};
use crate::tenant::{DEFAULT, Kept, Layer, Purpose, Revocation, Revoked, Tenant, TenantSettings};
use crate::{Caller, Reason, Result};

const MAX_REVOCATIONS: usize = 10_000;

/// Which page of a list is wanted.
#[derive(Default, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    tenant: Option<String>,
    subject: Option<String>,
    session: Option<String>,
    cursor: Option<String>,
    limit: Option<usize>,
}

impl Filter {
    fn limit(&self) -> usize {
        page_size(self.limit)
    }

    fn page(&self, found: Vec<(String, Value)>) -> Page<Value> {
        Page::of(found, self.limit(), self.cursor.clone())
    }
}

impl Runtime {
    /// A page of a book. Anyone may read their own usage.
    pub async fn ledger(&self, caller: &Caller, book: Book, filter: Filter) -> Result<Page<Value>> {
        let wrong = |what: &str| Reason::InvalidParams.because(format!("that is not a {what}"));
        let me = caller.owner();
        let mut query = LineQuery {
            book,
            tenant: filter
                .tenant
                .clone()
                .or_else(|| (!caller.role.is_operator).then(|| me.tenant.to_string())),
            issuer: None,
            subject: filter.subject.clone(),
            session: filter
                .session
                .as_ref()
                .map(|id| id.parse().map_err(|_| wrong("session's id")))
                .transpose()?,
            after: filter
                .cursor
                .as_ref()
                .map_or(Ok(0), |id| id.parse::<i64>().map_err(|_| wrong("cursor")))?
                .max(0) as u64,
            limit: filter.limit() + 1,
        };
        if let Err(refusal) = caller.must_manage(query.tenant.as_deref().unwrap_or_default()) {
            let is_own = query.tenant.as_deref() == Some(&me.tenant)
                && query.subject.as_deref().is_none_or(|subject| subject == &*me.subject);
            if book != Book::Usage || !is_own {
                return Err(refusal);
            }
            (query.issuer, query.subject) =
                (Some(me.issuer.to_string()), Some(me.subject.to_string()));
        }
        let _alone = caller.tenant.reading.lock().await;
        let lines = self.sessions.store.lines(query).await?;
        Ok(filter
            .page(lines.iter().map(|(id, line)| (id.to_string(), line.to_json(*id))).collect()))
    }

    pub async fn tenants(&self, caller: &Caller, filter: Filter) -> Result<Page<Value>> {
        caller.must_operate()?;
        let names = self
            .sessions
            .tenants
            .names(filter.cursor.as_deref().unwrap_or_default(), filter.limit() + 1)
            .await?;
        Ok(filter
            .page(names.into_iter().map(|name| (name.clone(), json!({ "name": name }))).collect()))
    }

    /// Its terms and what it uses. Of its secrets, only the names.
    pub async fn tenant(&self, caller: &Caller, name: &str) -> Result<Value> {
        let tenant = self.managed(caller, name).await?;
        let mut active = None;
        if let Some(cluster) = &self.sessions.cluster {
            self.sessions.tenants.refresh(&tenant).await?;
            active = Some(cluster.count_active(&tenant.name).await?);
        }
        let terms = tenant.terms.load();
        let names = |purpose| {
            Vec::from_iter(
                terms.kept.secrets.get(&purpose).into_iter().flat_map(|secrets| secrets.keys()),
            )
        };
        Ok(json!({
            "name": name,
            "settings": without_secrets(&terms.merged),
            "overrides": without_secrets(&terms.kept.overrides),
            "modelKeys": names(Purpose::ModelKeys),
            "credentials": names(Purpose::Credentials),
            "revocations": terms.kept.revocations,
        "webhook": terms.webhook().map(|webhook| json!({ "url": webhook.url, "lastFailure": *tenant.webhook_failure.lock() })),
            "inUse": tenant.in_use(active),
        }))
    }

    /// Replaces what lies over the configuration's settings for it.
    pub async fn set_tenant(&self, caller: &Caller, name: &str, overrides: Layer) -> Result<()> {
        caller.must_operate()?;
        let mut agents = TenantSettings::read(&overrides)?.agents.into_iter().flatten();
        if name == DEFAULT {
            return Err(Reason::InvalidParams.because("the defaults are set in the configuration"));
        } else if let Some(unknown) = agents.find(|agent| self.sessions.spec(agent).is_none()) {
            return Err(
                Reason::InvalidParams.because(format!("agents: no agent is named {unknown:?}"))
            );
        }
        self.edit(
            caller,
            name,
            "tenant.update",
            json!({ "overrides": without_secrets(&overrides) }),
            |kept| {
                kept.overrides = overrides.clone();
                Ok(())
            },
        )
        .await
    }

    /// With no `secret`, removes it.
    pub async fn set_secret(
        &self,
        caller: &Caller,
        name: &str,
        (purpose, key): (Purpose, &str),
        secret: Option<&str>,
    ) -> Result<()> {
        let detail = json!({ "purpose": purpose, "name": key, "removed": secret.is_none() });
        self.edit(caller, name, "tenant.secret", detail, |kept| {
            let secrets = kept.secrets.entry(purpose).or_default();
            match secret {
                Some(secret) => secrets.insert(key.into(), clean_secret(secret)?),
                None => secrets.remove(key),
            };
            check_count(secrets.len(), MAX_SECRETS, "secrets")
        })
        .await
    }

    /// Closes the streams that it covers, too.
    pub async fn revoke(
        &self,
        caller: &Caller,
        name: &str,
        revoked: Revoked,
        expires_at: Option<u64>,
    ) -> Result<()> {
        let (id, detail) = (revoked.id(), json!({ "revoked": revoked }));
        if detail.to_string().len() > 4 * MAX_NAME {
            return Err(Reason::InvalidParams.because("no token has so long a name"));
        }
        let add = |Kept { revocations, .. }: &mut Kept| {
            revocations.retain(|_, old| old.expires_at.is_none_or(|at| at >= ledger::now() / 1000));
            let by_operator =
                caller.role.is_operator || revocations.get(&id).is_some_and(|old| old.by_operator);
            revocations.insert(
                id.clone(),
                Revocation { revoked: revoked.clone(), expires_at, by_operator },
            );
            check_count(revocations.len(), MAX_REVOCATIONS, "revocations")
        };
        self.edit(caller, name, "revocation.add", detail, add).await
    }

    pub async fn lift_revocation(&self, caller: &Caller, name: &str, id: &str) -> Result<()> {
        let lift = |kept: &mut Kept| match kept.revocations.remove(id) {
            Some(Revocation { by_operator: true, .. }) => caller.must_operate(),
            Some(_) => Ok(()),
            None => Err(Reason::NotFound.because("no such revocation")),
        };
        self.edit(caller, name, "revocation.remove", json!({ "revocation": id }), lift).await
    }

    /// Erases its sessions and secrets. It stays suspended, or its tokens would bring it back.
    pub async fn delete_tenant(&self, caller: &Caller, name: &str) -> Result<()> {
        caller.must_operate()?;
        self.edit(caller, name, "tenant.delete", Value::Null, |kept| {
            (kept.overrides, kept.secrets) =
                (Layer::from_iter([("suspended".into(), true.into())]), Default::default());
            kept.webhook = None;
            Ok(())
        })
        .await?;
        let name: Arc<str> = name.into();
        let delete = async |id| {
            let Some(session) = self.sessions.reach(id, |_| true).await? else { return Ok(()) };
            let audit = Line::audit(caller.owner(), &name, Some(id), DELETE, Value::Null);
            session.run(Errand::Delete, Some(audit)).await.or_else(|error| match error.reason {
                Reason::SessionNotFound => Ok(()),
                _ => Err(error),
            })
        };
        loop {
            // Those that are still being created are not in the store.
            let live = self.sessions.live.iter().filter(|session| session.acl.owner.tenant == name);
            let mut ids = Vec::from_iter(live.map(|session| session.id));
            ids.extend(self.sessions.store.select(Selection::OfTenant(name.clone())).await?);
            if ids.is_empty() {
                return Ok(());
            }
            stream::iter(ids).map(Ok).try_for_each_concurrent(DELETIONS_AT_ONCE, &delete).await?;
        }
    }

    async fn managed(&self, caller: &Caller, name: &str) -> Result<Arc<Tenant>> {
        caller.must_manage(name)?;
        if !(1..=MAX_NAME).contains(&name.len()) {
            return Err(Reason::InvalidParams.because("a tenant's name takes 1 to 256 bytes"));
        }
        self.sessions.tenants.get(name).await
    }

    pub(super) async fn edit(
        &self,
        caller: &Caller,
        name: &str,
        action: &str,
        detail: Value,
        edit: impl Fn(&mut Kept) -> Result<()>,
    ) -> Result<()> {
        let tenant = self.managed(caller, name).await?;
        let line = Line::audit(caller.owner(), &tenant.name, None, action, detail);
        // The edit that this one has waited for may have barred the caller.
        let edit = |kept: &mut Kept| caller.check().and_then(|()| edit(kept));
        self.sessions.tenants.edit(&tenant, line, edit).await
    }
}

/// The headers of MCP servers are write-only.
fn without_secrets(layer: &Layer) -> Layer {
    let mut layer = layer.clone();
    for server in layer.get_mut("mcp_servers").and_then(Value::as_array_mut).into_iter().flatten() {
        // A server may also be written as a list of its fields.
        *server = json!({ "name": server["name"], "url": server["url"] });
    }
    layer
}

fn check_count(count: usize, limit: usize, what: &str) -> Result<()> {
    (count <= limit)
        .then_some(())
        .ok_or_else(|| Reason::QuotaExceeded.because(format!("a tenant can have {limit} {what}")))
}
