//! The installs that a gateway makes by itself, as its agents are used.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, ready};
use tokio::time::{Instant, timeout_at};

use super::shelf::Loan;
use super::{Installer, TURN_POLL, Wish, failed};
use crate::settings::AgentSpec;
use crate::{Error, Result};

/// After this much of an update, agents start with the old version until it is done.
const UPDATE_WAIT: Duration = Duration::from_secs(30);
/// The pause after a failure doubles from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const LAST_PAUSE: Duration = Duration::from_secs(60 * 60);

/// The last install of one agent, under the configuration in force.
#[derive(Clone)]
pub(super) struct OnUse {
    began: Instant,
    pause: Duration,
    /// A failure comes with its time.
    outcome: Shared<BoxFuture<'static, Result<(), (Error, Instant)>>>,
}

impl OnUse {
    pub(super) fn is_running(&self) -> bool {
        self.outcome.clone().now_or_never().is_none()
    }
}

impl Installer {
    /// `spec`, ready to start, once what it needs has been installed. Hold the loan until it has.
    pub(crate) async fn provide(
        self: &Arc<Self>,
        spec: &Arc<AgentSpec>,
    ) -> Result<(Arc<AgentSpec>, Option<Loan>)> {
        if spec.npm.is_none() {
            return Ok((spec.clone(), None));
        }
        match self.record(spec)? {
            Some(record) if self.is_current(&record, spec) => {
                let done = || OnUse {
                    began: Instant::now(),
                    pause: Duration::ZERO,
                    outcome: ready(Ok(())).boxed().shared(),
                };
                self.on_use.lock().entry(spec.name.clone()).or_insert_with(done);
            }
            Some(_) => {
                let OnUse { began, outcome, .. } = self.install_on_use(spec, false);
                timeout_at(began + UPDATE_WAIT, outcome).await.ok();
            }
            None => self.install_on_use(spec, true).outcome.await.map_err(|(error, _)| error)?,
        }
        let loan = self.shelf.lend().await?;
        let record = self.record(spec)?;
        let record = record
            .ok_or_else(|| failed("the agent has just been removed").retry_after(TURN_POLL))?;
        Ok((self.equip(spec, &record).into(), Some(loan)))
    }

    /// One install serves all who wait, and goes on if they give up.
    fn install_on_use(self: &Arc<Self>, spec: &Arc<AgentSpec>, is_missing: bool) -> OnUse {
        let mut on_use = self.on_use.lock();
        let pause =
            match on_use.get(&spec.name).map(|last| (last, last.outcome.clone().now_or_never())) {
                Some((last, Some(Err((_, at))))) if at.elapsed() >= last.pause => {
                    (2 * last.pause).min(LAST_PAUSE)
                }
                Some((_, Some(Ok(())))) if is_missing => FIRST_PAUSE,
                // After a success, another version is someone's update for the next configuration.
                Some((last, _)) => return last.clone(),
                None => FIRST_PAUSE,
            };
        let (installer, own) = (self.clone(), spec.clone());
        let task = self.tasks.spawn(async move {
            let outcome = installer.install(&own, Wish::Configured).await;
            match &outcome {
                Ok(version) => tracing::info!(agent = own.name, version, "an agent is installed"),
                Err(error) => tracing::error!(
                    agent = own.name,
                    error = error.to_string(),
                    "an agent could not be installed"
                ),
            }
            outcome.map(drop).map_err(|error| (error, Instant::now()))
        });
        let outcome = task
            .map(|ended| ended.unwrap_or_else(|_| Err((Error::shutting_down(), Instant::now()))));
        let begun = OnUse { began: Instant::now(), pause, outcome: outcome.boxed().shared() };
        on_use.insert(spec.name.clone(), begun.clone());
        begun
    }
}
