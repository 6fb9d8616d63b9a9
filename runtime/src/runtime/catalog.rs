//! Making, listing and showing sessions, for callers who do not speak ACP.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Runtime;
use super::page::{Page, page_size};
use crate::connection::Cursor;
use crate::journal::State;
use crate::ledger::rfc3339;
use crate::session::{Access, Checkpoint, Handle, NewSession, Request, Setup, Wishes};
use crate::settings::Policy;
use crate::store::{Listed, Query};
use crate::{Caller, Result, WORKSPACE};

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct SessionSummary {
    pub id: String,
    agent: String,
    state: State,
    title: Option<String>,
    /// Its owner, with the next.
    subject: String,
    issuer: String,
    metadata: BTreeMap<String, String>,
    created_at: String,
    /// When its last turn began or ended.
    updated_at: String,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "Session")]
pub struct SessionView {
    #[serde(flatten)]
    pub summary: SessionSummary,
    /// The number of its last event.
    seq: u64,
    /// The turn that is under way, if that has an id.
    turn_id: Option<String>,
    open_questions: usize,
    policy: Policy,
    /// The commit that it was cloned at.
    base_commit: Option<String>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SessionFilter {
    agent: Option<String>,
    cursor: Option<String>,
    limit: Option<usize>,
}

impl SessionSummary {
    fn new(Listed { owner, agent, summary }: Listed, state: State) -> Self {
        Self {
            id: summary.id.to_string(),
            agent,
            state,
            title: summary.title,
            subject: owner.subject.to_string(),
            issuer: owner.issuer.to_string(),
            metadata: summary.metadata,
            created_at: rfc3339(summary.created_at),
            updated_at: rfc3339(summary.updated_at),
        }
    }
}

impl Runtime {
    /// Returns once its agent is ready.
    pub async fn create_session(
        &self,
        caller: &Caller,
        agent: &str,
        wishes: Wishes,
    ) -> Result<SessionView> {
        let spec = self.spec_for(caller, agent)?;
        let new = NewSession { setup: Setup::default(), cwd: WORKSPACE.into(), wishes };
        let session = self.sessions.create(caller.owner(), &spec.name, new).await?;
        self.call(caller, &session, Request::Create).await?;
        view(&session).await
    }

    pub async fn session(&self, caller: &Caller, session: &str) -> Result<SessionView> {
        view(&self.find(caller, session, Access::View).await?).await
    }

    /// Those that the caller may see and that have these labels, the last used first.
    pub async fn list_sessions(
        &self,
        caller: &Caller,
        filter: SessionFilter,
        metadata: BTreeMap<String, String>,
    ) -> Result<Page<SessionSummary>> {
        let (size, after) = (page_size(filter.limit), Cursor::read(filter.cursor.clone())?);
        let (owner, is_for_tenant) = (caller.owner.clone(), caller.role.is_tenant_admin);
        let query = Query {
            owner,
            is_for_tenant,
            agent: filter.agent,
            cwd: None,
            metadata,
            after,
            limit: size + 1,
        };
        let _alone = caller.tenant.reading.lock().await;
        let found = self.sessions.store.list(query).await?;
        let stored = match &self.sessions.cluster {
            Some(cluster) => {
                cluster.checkpoints(found.iter().map(|listed| listed.summary.id).collect()).await?
            }
            None => Default::default(),
        };
        let found = found.into_iter().map(|listed| {
            let state = self.sessions.live.get(&listed.summary.id).map(|live| *live.state.lock());
            let state = state.or_else(|| {
                Some(
                    serde_json::from_slice::<Checkpoint>(stored.get(&listed.summary.id)?)
                        .ok()?
                        .state(),
                )
            });
            (
                Cursor::after(&listed.summary),
                SessionSummary::new(listed, state.unwrap_or(State::Asleep)),
            )
        });
        Ok(Page::of(found.collect(), size, filter.cursor))
    }

    /// Cancels its turn, and puts it to sleep.
    pub async fn close_session(&self, caller: &Caller, session: &str) -> Result<()> {
        self.call(caller, &self.find(caller, session, Access::Drive).await?, Request::Close).await
    }
}

async fn view(session: &Handle) -> Result<SessionView> {
    let seen = session.look().await?;
    let listed = Listed {
        owner: session.acl.owner.clone(),
        agent: session.agent.to_string(),
        summary: seen.summary,
    };
    Ok(SessionView {
        summary: SessionSummary::new(listed, seen.state),
        seq: seen.head.seq,
        turn_id: seen.turn_id.as_deref().map(String::from),
        open_questions: seen.questions.len(),
        policy: seen.policy,
        base_commit: seen.base_commit,
    })
}
