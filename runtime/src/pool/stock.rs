//! The spare agents of one kind, and how its starts have been going.

use std::collections::VecDeque;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use serde_json::json;
use tokio::time::Instant;

use crate::acp::schema::InitializeResponse;
use crate::agent::Agent;
use crate::id::SandboxId;
use crate::settings::AgentSpec;
use crate::{Error, Result};

const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(60);

pub(super) struct Stock {
    pub(super) spec: Arc<AgentSpec>,
    /// What the latest agent answered to `initialize`.
    pub(super) answer: Option<Arc<InitializeResponse>>,
    /// Keeps `answer` for the next gateway, whose clients may come before any agent can start.
    answer_file: PathBuf,
    /// A client waits for `answer`, so one agent is needed even if none is kept warm.
    pub(super) asked_for: bool,
    pub(super) starting: usize,
    is_offered: bool,
    /// The installed folders that were in force when it last looked.
    edition: Vec<String>,
    has_failed: bool,
    spare: VecDeque<Agent>,
    failure: Option<Failure>,
}

struct Failure {
    /// Unset if an agent started and then died, which is no reason to refuse a session.
    error: Option<Error>,
    at: Instant,
    backoff: Duration,
}

impl Stock {
    pub(super) fn new(spec: Arc<AgentSpec>, folder: &Path) -> Self {
        let program = digest(&SHA256, spec.launch().as_bytes());
        let answer_file =
            folder.join(format!("{}-{}.json", spec.name, hex::encode(&program.as_ref()[..8])));
        Self {
            spec,
            answer: fs::read(&answer_file).ok().and_then(|json| serde_json::from_slice(&json).ok()),
            answer_file,
            asked_for: false,
            starting: 0,
            is_offered: true,
            edition: Vec::new(),
            has_failed: false,
            spare: VecDeque::new(),
            failure: None,
        }
    }

    pub(super) fn spares(&self) -> usize {
        self.spare.len()
    }

    pub(super) fn has_spare(&self) -> bool {
        !self.spare.is_empty()
    }

    /// Takes an agent that was started by `spec`, unless that has been replaced meanwhile.
    pub(super) fn extend(&mut self, spec: &AgentSpec, agent: Option<Agent>) {
        self.spare.extend(agent.filter(|_| self.is_current(spec)));
    }

    fn is_current(&self, spec: &AgentSpec) -> bool {
        self.is_offered && spec.launch() == self.spec.launch()
    }

    /// With no `spec`, the kind is no longer offered. Returns the sandboxes that are dropped.
    pub(super) fn replace(
        &mut self,
        spec: Option<&Arc<AgentSpec>>,
        folder: &Path,
    ) -> Vec<SandboxId> {
        if let Some(spec) = spec.filter(|spec| self.is_current(spec)) {
            self.spec = spec.clone();
            return Vec::new();
        }
        let new = Self::new(spec.unwrap_or(&self.spec).clone(), folder);
        let old = std::mem::replace(
            self,
            Self { starting: self.starting, is_offered: spec.is_some(), ..new },
        );
        old.spare.iter().map(|agent| agent.sandbox.occupancy.sandbox).collect()
    }

    /// Keeps only the spare agents of `edition`, and returns the sandboxes of the others.
    pub(super) fn follow(&mut self, edition: Vec<String>) -> Vec<SandboxId> {
        let (current, old): (_, VecDeque<_>) = std::mem::take(&mut self.spare)
            .into_iter()
            .partition(|agent| agent.spec.edition == edition);
        // What failed before may work now.
        self.failure.take_if(|_| self.edition != edition);
        (self.spare, self.edition) = (current, edition);
        old.iter().map(|agent| agent.sandbox.occupancy.sandbox).collect()
    }

    pub(super) fn last_start(&self) -> Option<Result<Arc<InitializeResponse>>> {
        let error = self
            .failure
            .as_ref()
            .filter(|_| self.has_failed)
            .and_then(|failure| failure.error.clone());
        error.map(Err).or_else(|| self.answer.clone().map(Ok))
    }

    /// The oldest spare agent that is still alive.
    pub(super) fn take(&mut self) -> Option<Agent> {
        std::iter::from_fn(|| self.spare.pop_front())
            .find_map(|mut agent| agent.check().is_ok().then_some(agent))
    }

    /// Whether another should start now. After a failure, they start one at a time.
    pub(super) fn lacks(&self, at_once: usize) -> bool {
        let wanted = self.spec.warm.max(self.asked_for.into());
        let at_once = if self.failure.is_some() || self.answer.is_none() { 1 } else { at_once };
        self.is_offered
            && self.spare.len() + self.starting < wanted
            && self.starting < at_once
            && self.failure.as_ref().is_none_or(|last| last.at.elapsed() >= last.backoff)
    }

    /// Repeats the last failure while it is too soon to try again.
    pub(super) fn check_backoff(&self) -> Result<()> {
        match &self.failure {
            Some(Failure { error: Some(error), at, backoff }) if at.elapsed() < *backoff => {
                Err(error.clone().retry_after(backoff.saturating_sub(at.elapsed())))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn note(&mut self, spec: &AgentSpec, started: &Result<Agent>) {
        if !self.is_current(spec) {
            return;
        }
        (self.asked_for, self.has_failed) = (false, started.is_err());
        match started {
            Ok(agent) if self.answer.as_ref() == Some(&agent.answer) => {}
            Ok(agent) => {
                fs::write(&self.answer_file, json!(agent.answer).to_string()).ok();
                self.answer = Some(agent.answer.clone());
            }
            Err(error) => self.back_off(Some(error.clone())),
        }
    }

    /// A success does not reset the backoff, since an agent may start well and die at once, each
    /// time. A while without failure does.
    fn back_off(&mut self, error: Option<Error>) {
        let backoff = match &mut self.failure {
            Some(last) if last.at.elapsed() < last.backoff => {
                return last.error = error.or(last.error.take());
            }
            Some(last) => (2 * last.backoff).min(MAX_BACKOFF),
            None => FIRST_BACKOFF,
        };
        self.failure = Some(Failure { error, at: Instant::now(), backoff });
    }

    /// Drops the spare agents that have died or grown old, and returns their sandboxes.
    pub(super) fn drop_unfit(&mut self) -> Vec<SandboxId> {
        let forget_after = MAX_BACKOFF + self.spec.lifecycle.start_timeout;
        self.failure.take_if(|failure| failure.at.elapsed() > failure.backoff + forget_after);

        let lifecycle = &self.spec.lifecycle;
        let max_age = if self.spare.len() > self.spec.warm {
            lifecycle.idle_ttl
        } else {
            lifecycle.max_lifetime
        };
        let (mut dropped, mut death) = (Vec::new(), None);
        self.spare.retain_mut(|agent| {
            let is_fit = agent.check().map_err(|error| death = Some(error)).is_ok()
                && agent.born.elapsed() < max_age;
            dropped.extend((!is_fit).then_some(agent.sandbox.occupancy.sandbox));
            is_fit
        });
        if let Some(error) = death {
            tracing::warn!(agent = self.spec.name, error = error.to_string(), "a warm agent died");
            self.back_off(None);
        }
        dropped
    }
}
