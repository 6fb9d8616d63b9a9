//! Where a session's task begins: with nothing, or with what the store and a sandbox still have.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::Driver;
use crate::agent::Agent;
use crate::journal::Head;
use crate::pool::Slot;
use crate::sandbox::{Folder, Sandbox};
use crate::session::machine::{Checkpoint, Machine};
use crate::session::memory::Memory;
use crate::session::{Event, Sessions, Setup};
use crate::settings::AgentSpec;
use crate::store::{Recovery, Summary};
use crate::{Context, Error, Owner, Reason, Result, SessionId};

/// How much of the journal is read at once.
const BATCH: usize = 1024 * 1024;

pub(in crate::session) enum Beginning {
    /// With `may_exist`, the request has a key, and may have been served before.
    New { setup: Box<Setup>, cwd: String, may_exist: bool },
    /// With the room of the sandbox that an earlier gateway left it, if any.
    Stored(Option<Slot>),
}

impl Driver {
    pub(super) async fn begin(
        all: Arc<Sessions>,
        id: SessionId,
        owner: Owner,
        spec: Arc<AgentSpec>,
        beginning: Beginning,
    ) -> Result<Box<Self>> {
        let (setup, cwd, is_stored, orphan) = match beginning {
            Beginning::New { setup, cwd, may_exist } => {
                (*setup, cwd, may_exist && all.store.session(id).await?.is_some(), None)
            }
            Beginning::Stored(orphan) => (Setup::default(), String::new(), true, orphan),
        };
        let mut driver = Box::new(Self {
            machine: Machine::new(
                id,
                spec.clone(),
                all.limits.clone(),
                Memory::new(setup),
                Head::default(),
                Instant::now(),
            ),
            all,
            owner,
            spec,
            summary: Summary { id, cwd, title: None, updated_at: 0 },
            folder: None,
            checkpoint: Some(Checkpoint::default()),
            is_behind: false,
            acquiring: None,
            agent: None,
            clients: Vec::new(),
            replies: HashMap::new(),
            log: Vec::new(),
        });
        if is_stored {
            let recovery = driver.load().await?;
            let event = driver.go_on(recovery, orphan).await;
            driver.machine.handle(event, Instant::now());
        }
        Ok(driver)
    }

    /// Replaces the machine with the one that the store describes.
    pub(super) async fn load(&mut self) -> Result<Option<Recovery>> {
        let (all, id) = (self.all.clone(), self.summary.id);
        let (record, head) = all.store.session(id).await?.ok_or_else(Error::session_not_found)?;
        let memory = serde_json::from_slice(&all.sealer.open(id, record.sealed)?)
            // The parser's own error could quote a secret.
            .map_err(|error| format!("column {}", error.column()))
            .or_fail(Reason::StoreFailed, "the session's setup is damaged")?;
        self.machine =
            Machine::new(id, self.spec.clone(), all.limits.clone(), memory, head, Instant::now());
        (self.summary, self.folder) = (record.summary, Some(all.sandboxes.folder(record.folder)));

        let recovery = all.store.recovery(id).await?;
        // One from another version may be unreadable. That costs the turn, and nothing that was stored.
        self.checkpoint = match &recovery {
            Some(recovery) => serde_json::from_slice(&recovery.state).ok(),
            None => Some(Checkpoint::default()),
        };
        let stand_in = Checkpoint::of_open_turn(head);
        let saved = self.checkpoint.as_ref().unwrap_or(&stand_in);
        self.machine.restore(saved);
        let mut seq = 1;
        while let Some(needed) = saved.next_needed(seq).filter(|needed| *needed <= head.seq) {
            seq = u64::MAX;
            for row in all.store.read(id, needed, BATCH).await? {
                self.machine.recall(saved, &row.unpack()?);
                seq = row.head.seq + 1;
            }
        }
        Ok(recovery)
    }

    /// Adopts the checkpoint's sandbox, if it names one. Returns what the machine must be told.
    async fn go_on(&mut self, recovery: Option<Recovery>, orphan: Option<Slot>) -> Event<'static> {
        let lost = |reason: Reason, why| Event::NotAdopted(reason.because(why));
        match (recovery, orphan, self.folder.clone()) {
            (Some(recovery), Some(slot), Some(folder)) if self.machine.is_ready() => self
                .adopt(recovery, slot, folder)
                .await
                .map_or_else(Event::NotAdopted, |()| Event::Adopted),
            (_, Some(slot), Some(folder)) => {
                // It is removed as it is dropped, and keeps the folder from a new sandbox until then.
                Sandbox::new(&self.all.sandboxes, slot.id, &self.spec, folder, slot).await;
                lost(
                    Reason::AgentIncompatible,
                    "this version of acpgate cannot go on where the last one stopped",
                )
            }
            _ if self.machine.is_ready() || self.checkpoint.is_none() => {
                lost(Reason::AgentExited, "the agent's sandbox has stopped")
            }
            _ => Event::Tick,
        }
    }

    async fn adopt(&mut self, mut recovery: Recovery, slot: Slot, folder: Folder) -> Result<()> {
        for (_, line) in &mut recovery.inputs {
            *line = self.all.sealer.open(self.summary.id, std::mem::take(line))?;
        }
        let ((claim, signals), id) = (self.claim(), slot.id);
        let linked =
            self.all.sandboxes.adopt(&self.spec, folder, slot, id, (claim, &recovery)).await?;
        self.hold(Agent::new(linked, &self.spec, Instant::now()), signals, "adopted");
        Ok(())
    }
}
