//! What there is to know of the agents: their state, and what can be chosen in them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::future::Cache;
use serde_json::Value;
use tokio::time::timeout;

use super::Runtime;
use crate::acp::Method;
use crate::agent::{failed_to_start, start_timed_out};
use crate::install::Report;
use crate::pool::Pool;
use crate::session::{Settings, Setup};
use crate::settings::AgentSpec;
use crate::{Caller, Result};

const MAX_AGE: Duration = Duration::from_secs(60 * 60);
/// A failure is kept too, or each request would start an agent.
const MAX_FAILURE_AGE: Duration = Duration::from_secs(5);

/// The settings of a new session, by the agent's name and all that it is started with.
pub(super) struct Discoveries(Cache<String, Result<Arc<Settings>>>);

struct Ageing;

impl moka::Expiry<String, Result<Arc<Settings>>> for Ageing {
    fn expire_after_create(
        &self,
        _: &String,
        found: &Result<Arc<Settings>>,
        _: Instant,
    ) -> Option<Duration> {
        Some(if found.is_ok() { MAX_AGE } else { MAX_FAILURE_AGE })
    }
}

impl Default for Discoveries {
    fn default() -> Self {
        Self(Cache::builder().expire_after(Ageing).build())
    }
}

impl Runtime {
    /// The agents that the caller may use. What they need, and why they fail, is for operators.
    pub async fn agents(&self, caller: &Caller) -> Report {
        let all = self.sessions.agents.load_full();
        let specs: Vec<&AgentSpec> = all
            .values()
            .map(Arc::as_ref)
            .filter(|spec| caller.role.is_operator || caller.may_use(spec))
            .collect();
        let mut report = self.installer.report(specs.clone()).await;
        for (spec, found) in specs.into_iter().zip(&mut report.agents) {
            if let Some(started) = self.sessions.pool.last_start(spec) {
                found.note_start(started.as_deref());
            }
            if !caller.role.is_operator {
                (found.agent.detail, found.agent.remedy, found.needs) = (None, None, Vec::new());
            }
        }
        if !caller.role.is_operator {
            (report.backend.version, report.backend.detail, report.backend.remedy) =
                (None, None, None);
        }
        report
    }

    /// The models, modes and options that the caller could choose in a new session.
    pub async fn options(&self, caller: &Caller, agent: &str) -> Result<Value> {
        let spec = self.spec_for(caller, agent)?;
        let mut served = caller.tenant.terms.load().apply_to(spec.clone());
        Arc::make_mut(&mut served).briefing.mcp_servers.clear();
        // What keeps an agent asking can change what it offers.
        let params = Value::from(Setup::default().params_for(&served));
        let key = format!("{agent} {} {:?} {params}", spec.launch(), self.installer.edition(&spec));
        let found = self
            .discoveries
            .0
            .get_with(key, Box::pin(discover(self.sessions.pool.clone(), spec, params)))
            .await?;
        Ok(found.menu(&served))
    }
}

/// Nobody claims the sandbox, so nothing leaves it, and whatever the agent asks is refused.
async fn discover(pool: Arc<Pool>, spec: Arc<AgentSpec>, params: Value) -> Result<Arc<Settings>> {
    let limit = spec.lifecycle.start_timeout;
    let mut agent = pool.clone().acquire(spec, Arc::default(), None).await?;
    let found = timeout(limit, agent.call(Method::New, &params))
        .await
        .unwrap_or_else(|_| Err(start_timed_out(limit)));
    let found = found.map_err(|error| agent.prelude.explain(failed_to_start(error)));
    tokio::spawn(async move { pool.release(agent).await });
    found
}
