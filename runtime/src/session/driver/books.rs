//! What a session owes the ledger and its tenant's quotas.

use std::io::ErrorKind;
use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::Driver;
use crate::Owner;
use crate::ledger::{Line, Usage};
use crate::session::machine::{Action, Step};
use crate::session::{Command, Event};
use crate::tenant::Place;

/// About the most of a sandbox's time that a killed gateway leaves out of the ledger.
const METER_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Books {
    /// For the next commit.
    pub(super) lines: Vec<Line>,
    /// For when the session has been erased.
    pub(super) deletion: Option<Line>,
    /// Its place among the tenant's stored sessions, until it is stored.
    pub(super) place: Option<Place>,
    /// The size of its files and journal, as it is stored and as it was last measured.
    pub(super) stored_size: u64,
    pub(super) size: u64,
    /// The next commit is this gateway's last.
    pub(super) is_closing: bool,
}

impl Driver {
    pub(super) fn audit(&mut self, actor: &Owner, action: &str, detail: Value) {
        self.books.lines.push(Line::audit(
            actor,
            &self.acl.owner.tenant,
            Some(self.summary.id),
            action,
            detail,
        ));
    }

    /// Notes the turns that `step` ends, and the sandbox's time so far.
    pub(super) fn meter(&mut self, step: &Step) {
        let Some(running) = &mut self.agent else { return };
        let stops = step.actions.iter().any(|action| matches!(action, Action::Stop));
        if step.turns > 0
            || stops
            || self.books.is_closing
            || running.metered.elapsed() >= METER_EVERY
        {
            let millis = running.metered.elapsed().as_millis() as u64;
            running.metered += Duration::from_millis(millis);
            let usage = Usage {
                agent: &self.spec.name,
                turns: step.turns,
                sandbox_seconds: millis as f64 / 1e3,
                ..Usage::default()
            };
            self.books.lines.push(Line::usage(&self.acl.owner, self.summary.id, &usage));
        }
    }

    /// Stops an agent whose files grow while its tenant is past its quota.
    pub(super) fn note_size(&mut self, files: u64) {
        let size = files + self.machine.head().bytes;
        let has_grown = size > std::mem::replace(&mut self.books.size, size);
        let check = self.account.tenant.check_disk(size.saturating_sub(self.books.stored_size));
        if let (Err(error), true) = (check, has_grown && self.machine.is_ready()) {
            self.machine.handle(Event::Gone(error), Instant::now());
        }
    }

    /// A sandbox may have come and gone between two of the periodic measurements.
    pub(super) fn measure_soon(&self) {
        let handle = self.all.live.get(&self.summary.id).map(|handle| handle.clone());
        if let Some((handle, folder)) =
            handle.zip(self.folder.clone()).filter(|_| self.machine.exists())
        {
            let limit = self.all.limits.disk.as_u64();
            tokio::spawn(async move {
                match folder.size().await {
                    Ok(size) => handle.send(Command::Measured(size)).await,
                    // What hides from the measure counts as much as a session may have.
                    Err(error) if error.kind() == ErrorKind::QuotaExceeded => {
                        handle.send(Command::Measured(limit)).await
                    }
                    Err(_) => {}
                }
            });
        }
    }
}
