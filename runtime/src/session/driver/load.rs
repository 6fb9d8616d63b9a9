//! Where a session's task begins: with nothing, or with what the store and a sandbox still have.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde_json::json;
use tokio::time::{Instant, timeout};

use super::{Books, Driver, Keeper};
use crate::agent::Agent;
use crate::cluster::Lease;
use crate::journal::{Head, State};
use crate::link::Link;
use crate::pool::Slot;
use crate::sandbox::Sandbox;
use crate::session::machine::{Checkpoint, Machine};
use crate::session::memory::Memory;
use crate::session::{Acl, Event, NewSession, Sessions, Setup};
use crate::settings::AgentSpec;
use crate::store::{Recovery, Summary};
use crate::tenant::Terms;
use crate::{Account, Error, Reason, Result, SessionId, ledger};

/// How much of the journal is read at once.
const BATCH: usize = 1024 * 1024;

pub(in crate::session) enum Beginning {
    New(Box<NewSession>),
    /// With the room of the sandbox that an earlier gateway left it, if any.
    Stored(Option<Slot>),
}

impl Driver {
    pub(super) async fn begin(
        all: Arc<Sessions>,
        id: SessionId,
        acl: Arc<Acl>,
        agent: &str,
        (beginning, lease): (Beginning, Option<Arc<Lease>>),
    ) -> Result<Box<Self>> {
        let spec = all
            .spec(agent)
            .ok_or_else(|| Reason::AgentNotFound.because("this agent is no longer offered"))?;
        let tenant = all.tenants.get(&acl.owner.tenant).await?;
        let terms = tenant.terms.load_full();
        let mut memory = Memory::new(Setup::default());
        let (cwd, place, orphan) = match beginning {
            Beginning::New(mut new) => {
                new.wishes.check(&terms.apply_to(spec.clone()), &terms)?;
                memory.credentials =
                    memory.credentials.changed(new.wishes.take_credentials()?, &spec.routes)?;
                (memory.setup, *memory.wishes) = (new.setup, new.wishes);
                if let Some(cluster) =
                    all.cluster.as_ref().filter(|_| terms.settings.max_sessions.is_some())
                {
                    tenant.stored.set(cluster.count_stored(&tenant.name).await?.saturating_sub(1));
                }
                (new.cwd, Some(tenant.admit_session(agent)?), None)
            }
            Beginning::Stored(orphan) => (String::new(), None, orphan),
        };
        let account = Account::new(&all, id, acl.owner.clone(), tenant);
        let (served, metadata) = (serving(&spec, &terms, &memory), memory.wishes.metadata.clone());
        account.follow(&memory, &served);
        let mut driver = Box::new(Self {
            machine: Machine::new(
                id,
                served,
                all.limits.clone(),
                memory,
                Head::default(),
                Instant::now(),
            ),
            all,
            acl,
            account: account.into(),
            spec,
            terms,
            books: Books { place, ..Books::default() },
            summary: Summary {
                id,
                cwd,
                title: None,
                updated_at: 0,
                created_at: ledger::now(),
                metadata,
            },
            folder: None,
            checkpoint: Some(Checkpoint::default()),
            is_behind: false,
            acquiring: None,
            preparing: None,
            shown: State::Asleep,
            agent: None,
            keeper: lease.map(Keeper::new),
            clients: Vec::new(),
            replies: HashMap::new(),
            storing: Vec::new(),
            erasing: Vec::new(),
            log: Vec::new(),
        });
        if driver.books.place.is_some() {
            driver.audit(&driver.acl.owner.clone(), "session.create", json!({ "agent": agent }));
        } else {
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
        let memory: Memory = all.sealer.open_json(&id.0, record.sealed)?;
        let served = serving(&self.spec, &self.terms, &memory);
        self.account.follow(&memory, &served);
        if memory.wishes.max_tokens.is_some() {
            self.account.spent.store(all.store.tokens(id, None).await?.total(), Ordering::Relaxed);
        }
        self.machine = Machine::new(id, served, all.limits.clone(), memory, head, Instant::now());
        (self.books.stored_size, self.books.size) = (record.disk, record.disk);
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
        let Some(slot) = orphan else {
            return match self.machine.is_ready() || self.checkpoint.is_none() {
                true => lost(Reason::AgentExited, "the agent's sandbox has stopped"),
                false => Event::Tick,
            };
        };
        let (sandboxes, id, (claim, signals)) = (self.all.sandboxes.clone(), slot.id, self.claim());
        let lease = self.keeper.as_ref().map(|keeper| &*keeper.lease);
        let folder = self
            .folder
            .clone()
            .filter(|_| lease.is_none())
            .unwrap_or_else(|| sandboxes.own_folder(id));
        let sandbox = sandboxes.take_over(&self.spec, folder, slot, id, (Some(claim), lease)).await;
        let event = match (recovery, &sandbox) {
            (_, Err(error)) => Event::NotAdopted(error.clone()),
            (Some(recovery), Ok(sandbox)) if self.machine.is_ready() => {
                match self.resume(sandbox, recovery).await {
                    Ok(link) => {
                        let agent = Agent::new((sandbox.clone(), link), &self.spec, Instant::now());
                        self.hold(agent, signals, self.account.tenant.active.take(None), "adopted");
                        return Event::Adopted;
                    }
                    Err(error) => Event::NotAdopted(error),
                }
            }
            // It was starting, or had been stopped and not yet saved.
            _ if self.checkpoint.is_some() && self.keeper.is_some() => Event::Tick,
            _ => lost(
                Reason::AgentIncompatible,
                "this version of acpgate cannot go on where the last one stopped",
            ),
        };
        // It is removed as it is dropped, and keeps its folder from a new sandbox until then.
        self.part_with(sandbox, None).await;
        event
    }

    /// The network can cut the link to a pod that is well. This goes on as the next owner would.
    pub(super) async fn relink(&mut self) -> Option<()> {
        let is_possible = self.all.sandboxes.are_remote() && self.machine.is_ready();
        let agent = &self.agent.as_ref().filter(|_| is_possible)?.agent;
        let (sandbox, link_offset) = (agent.sandbox.clone(), agent.link.offset());
        let stored = self.all.store.recovery(self.summary.id).await.ok()??;
        let patience = self.spec.lifecycle.heartbeat_timeout / 2;
        let resuming = self.resume(&sandbox, Recovery { link_offset, ..stored });
        let mut link = timeout(patience, resuming).await.ok()?.ok()?;
        link.budget = self.account.budget.clone();
        self.agent.as_mut()?.agent.link = link;
        Some(())
    }

    async fn resume(&mut self, sandbox: &Sandbox, mut recovery: Recovery) -> Result<Link> {
        for (_, line) in &mut recovery.inputs {
            *line = self.all.sealer.open(&self.summary.id.0, std::mem::take(line))?;
        }
        self.all.sandboxes.resume(sandbox, &self.spec, &recovery).await
    }
}

/// The agent as it serves one session of a tenant.
pub(super) fn serving(spec: &Arc<AgentSpec>, terms: &Terms, memory: &Memory) -> Arc<AgentSpec> {
    memory.wishes.apply_to(terms.apply_to(spec.clone()), terms)
}
