//! Storing a step.

use std::time::Duration;

use super::Driver;
use crate::acp::write;
use crate::session::machine::{Action, Checkpoint, Step};
use crate::store::{self, Change, Record, Row};
use crate::tenant::Place;
use crate::{Result, ledger};

/// A turn moves the session's `updated_at` only if that is older than this.
const TOUCH_EVERY: Duration = Duration::from_secs(1);

impl Driver {
    /// Commits `step`, and lets the shim drop the output that it accounts for.
    pub(super) async fn persist(&mut self, step: &mut Step) -> Result<()> {
        let is_new = self.folder.is_none();
        self.log.append(&mut step.log);
        if is_new && !self.keep_folder()? {
            self.log.drain(..self.log.len().saturating_sub(self.all.limits.log.as_u64() as usize));
        } else if let Some(change) = Some(self.change(step)).filter(|change| change.size() > 0) {
            let is_awaited = |action: &Action| {
                !matches!(action, Action::Record(_) | Action::Idle { .. } | Action::Busy)
            };
            let has_deliveries = !change.deliveries.is_empty();
            let committed =
                self.all.committer.commit(change, step.actions.iter().any(is_awaited)).await;
            if is_new && committed.is_err() {
                self.folder.take().map(|folder| folder.disown());
            }
            committed?;
            if has_deliveries {
                self.all.has_deliveries.notify_one();
            }
            self.books.place.take().into_iter().for_each(Place::keep);
            self.account.tenant.note_disk(self.books.stored_size, self.books.size);
            self.books.stored_size = self.books.size;
            if step.save {
                self.account.follow(self.machine.memory(), self.machine.spec());
            }
        }
        self.with_agent(|_, agent| agent.link.acknowledge());
        Ok(())
    }

    /// Takes over the agent's folder once the session has been created. Returns whether it has.
    fn keep_folder(&mut self) -> Result<bool> {
        if let Some(running) = self.agent.as_ref().filter(|_| self.machine.exists()) {
            if self.keeper.is_none() {
                running.agent.sandbox.folder.keep()?;
            }
            self.folder = Some(running.agent.sandbox.folder.clone());
        }
        Ok(self.folder.is_some())
    }

    fn change(&mut self, step: &mut Step) -> Change {
        let (id, is_ready) = (self.summary.id, self.machine.is_ready());
        let pages = step.actions.iter().filter_map(|action| match action {
            Action::Record(page) => Some(Row::pack(page)),
            _ => None,
        });
        let rows = pages.collect();
        self.meter(step);
        let mut change = Change {
            rows,
            deliveries: self.deliveries(step),
            lines: std::mem::take(&mut self.books.lines),
            record: self.record(step),
            log: std::mem::take(&mut self.log),
            results: std::mem::take(&mut step.results),
            ..Change::empty(id)
        };

        // Only an agent that is ready is ever adopted, so only its link is accounted for.
        let agent = self.agent.as_mut().filter(|_| is_ready).map(|running| &mut running.agent);
        let sandbox = agent.map(|agent| {
            let lines = step.actions.iter().filter_map(|action| match action {
                Action::Send(line) => Some(self.all.sealer.seal(&id.0, line.clone())),
                _ => None,
            });
            change.inputs = agent.link.next_inputs().zip(lines).collect();
            (change.link_offset, change.inputs_taken) =
                (agent.link.offset(), agent.link.inputs_taken());
            agent.sandbox.occupancy.sandbox
        });

        // A row carries the link's offset. Without one, the checkpoint must.
        let needs_offset = is_ready && change.rows.is_empty() && change.size() > 0;
        let checkpoint = self.machine.checkpoint();
        if needs_offset || self.checkpoint.as_ref() != Some(&checkpoint) {
            let state = (checkpoint != Checkpoint::default()).then(|| write::json(&checkpoint));
            change.checkpoint =
                Some(store::Checkpoint { state, sandbox, seq: self.machine.head().seq });
            self.checkpoint = Some(checkpoint);
        }
        change
    }

    /// The session's record, if `step` changes it.
    fn record(&mut self, step: &Step) -> Option<Box<Record>> {
        let must_save = step.save || self.books.size != self.books.stored_size;
        if !must_save && !step.touched {
            return None;
        }
        let now = ledger::now();
        if !must_save && now < self.summary.updated_at + TOUCH_EVERY.as_millis() as u64 {
            return None;
        }
        if step.touched || self.summary.updated_at == 0 {
            self.summary.updated_at = now;
        }
        let memory = self.machine.memory();
        self.summary.title.clone_from(&memory.title);
        Some(Box::new(Record {
            owner: self.acl.owner.clone(),
            disk: self.books.size,
            agent: self.spec.name.clone(),
            folder: self.folder.as_ref()?.id,
            summary: self.summary.clone(),
            sealed: self.all.sealer.seal_json(&self.summary.id.0, memory),
        }))
    }
}
