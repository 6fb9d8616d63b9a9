//! A session, as what leaves its sandbox needs to know it: whose it is, its secrets, and where its
//! usage goes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tokio_util::task::TaskTracker;

use super::Sessions;
use super::mcp::McpServer;
use super::memory::Memory;
use crate::hosts::Hosts;
use crate::journal::Committer;
use crate::ledger::{self, Line, Tokens, Usage};
use crate::settings::{AgentSpec, RouteSpec};
use crate::store::Change;
use crate::tenant::{Purpose, Revoked, Tenant};
use crate::{Budget, Error, Owner, Reason, Result, SessionId};

const MAX_SECRET: usize = 16 * 1024;
pub(crate) const MAX_SECRETS: usize = 64;

pub struct Account {
    pub session: SessionId,
    pub owner: Owner,
    /// That of its tenant.
    pub budget: Budget,
    pub(crate) tenant: Arc<Tenant>,
    /// As they are stored.
    own: ArcSwap<(Credentials, Vec<McpServer>)>,
    /// The number of the turn that is open, or zero.
    pub(super) turn: AtomicU64,
    /// Its model tokens, which are counted if it has a budget, and that budget.
    pub(super) spent: AtomicU64,
    max_tokens: AtomicU64,
    committer: Arc<Committer>,
    /// A stop waits for these.
    charges: TaskTracker,
}

impl Account {
    pub(super) fn new(
        all: &Sessions,
        session: SessionId,
        owner: Owner,
        tenant: Arc<Tenant>,
    ) -> Self {
        let (committer, charges) = (all.committer.clone(), all.charges.clone());
        Self {
            session,
            owner,
            budget: all.budget.of(&tenant.name),
            tenant,
            own: ArcSwap::default(),
            turn: 0.into(),
            spent: 0.into(),
            max_tokens: u64::MAX.into(),
            committer,
            charges,
        }
    }

    pub(super) fn follow(&self, memory: &Memory, spec: &AgentSpec) {
        self.own.store((memory.credentials.clone(), memory.setup.kept_servers(spec)).into());
        self.max_tokens.store(memory.wishes.max_tokens.unwrap_or(u64::MAX), Relaxed);
    }

    pub(crate) fn turn(&self) -> Option<u64> {
        Some(self.turn.load(Relaxed)).filter(|turn| *turn > 0)
    }

    pub(crate) fn check_budget(&self) -> Result<()> {
        match self.max_tokens.load(Relaxed) {
            budget if self.spent.load(Relaxed) < budget => Ok(()),
            budget => Err(Reason::QuotaExceeded
                .because(format!("this session has used its {budget} model tokens"))),
        }
    }

    /// Nothing leaves the sandbox of a subject who is revoked, or of a tenant that is suspended.
    pub fn check(&self) -> Result<()> {
        let checked = self.tenant.check(&[Revoked::subject(&self.owner)], false);
        checked.map_err(|_| Reason::Forbidden.because("this session's owner has been barred"))
    }

    /// Waits until [`Self::check`] fails.
    pub async fn until_barred(&self) -> Error {
        self.tenant.until_refused(|| self.check()).await
    }

    /// The session's own secret of that name, or else the one that is stored for its tenant.
    pub fn secret(&self, purpose: Purpose, name: &str) -> Option<secrecy::SecretString> {
        let (own, terms) = (self.own.load(), self.tenant.terms.load());
        let own = own.0.0.get(name).filter(|_| purpose == Purpose::Credentials);
        own.or_else(|| terms.kept.secrets.get(&purpose)?.get(name))
            .map(|secret| secret.as_str().into())
    }

    pub fn mcp_server(&self, id: &str) -> Option<McpServer> {
        self.own.load().1.iter().find(|server| server.id == id).cloned()
    }

    /// Those that its tenant may reach, beside the agent's.
    pub fn hosts(&self) -> Result<Hosts> {
        self.check().map(|()| self.tenant.terms.load().settings.allow_hosts.clone())
    }

    pub(crate) fn charge(&self, agent: &str, turn: Option<u64>, tokens: Tokens) {
        let line = Line::usage(
            &self.owner,
            self.session,
            &Usage { agent, turn, tokens, ..Usage::default() },
        );
        self.spent.fetch_add(line.tokens, Relaxed);
        self.tenant.spend(ledger::day_of(line.at), line.tokens);
        let (committer, session, tenant) =
            (self.committer.clone(), self.session, self.tenant.name.clone());
        self.charges.spawn(async move {
            let usage = line.body.clone();
            if let Err(error) = committer.commit(Change::of_line(line), true).await {
                tracing::error!(%session, tenant = &*tenant, usage, %error, "usage could not be stored");
            }
        });
    }
}

/// A session's own secrets, by the name of their route.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Credentials(BTreeMap<String, String>);

/// Secrets to set, or with null to remove.
#[derive(Default, Deserialize, Serialize)]
pub struct CredentialChanges(pub(crate) BTreeMap<String, Option<String>>);

impl CredentialChanges {
    pub fn read(json: &[u8]) -> Result<Self> {
        let wrong = |_| {
            Reason::InvalidParams
                .because("credentials are an object with a secret, or null, for each route's name")
        };
        serde_json::from_slice(json).map(Self).map_err(wrong)
    }
}

impl Credentials {
    pub(crate) fn changed(&self, changes: CredentialChanges, routes: &[RouteSpec]) -> Result<Self> {
        let (mut changed, routes) =
            (self.clone(), Vec::from_iter(routes.iter().map(|route| &route.name)));
        for (name, secret) in changes.0 {
            match secret {
                Some(_) if !routes.contains(&&name) => {
                    return Err(Reason::InvalidParams.because(format!(
                        "a credential must be for one of this agent's routes: {routes:?}"
                    )));
                }
                Some(secret) => changed.0.insert(name, clean_secret(&secret)?),
                None => changed.0.remove(&name),
            };
        }
        Ok(changed)
    }
}

/// A secret as it can stand in a header, without what copying it may have added.
pub(crate) fn clean_secret(secret: &str) -> Result<String> {
    let secret = secret.trim_start_matches('\u{feff}').trim();
    let is_plain = secret.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' ');
    match is_plain && (1..=MAX_SECRET).contains(&secret.len()) {
        true => Ok(secret.into()),
        false => {
            Err(Reason::InvalidParams.because("a secret is one line of ASCII, of up to 16 KiB"))
        }
    }
}

impl std::fmt::Debug for Credentials {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.debug_set().entries(self.0.keys()).finish()
    }
}
