//! The pool: warm agents, the `max_agents` limit, and who gets room when it is reached.

mod idle;
mod line;
mod stock;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;

use idle::IdleAgents;
use line::Line;
use stock::Stock;

use crate::acp::schema::InitializeResponse;
use crate::agent::Agent;
use crate::cluster::Cluster;
use crate::id::SandboxId;
use crate::install::Installer;
use crate::sandbox::{Files, Occupancy, Sandboxes, Signal};
use crate::settings::AgentSpec;
use crate::tenant::{Place, Tenant};
use crate::{Error, Reason, Result};

/// How often spare agents are checked and idle ones expired.
const TICK: Duration = Duration::from_millis(250);
/// How many warm agents start at once, so that refilling does not starve running turns.
const REFILLS_AT_ONCE: usize = 2;
/// How long a client's `initialize` waits for the first agent of its kind.
const DESCRIBE_WAIT: Duration = Duration::from_secs(20);

pub(crate) struct Pool {
    sandboxes: Arc<Sandboxes>,
    installer: Arc<Installer>,
    capacity_wait: Duration,
    idle: IdleAgents,
    state: Mutex<State>,
    /// Asks the pool's task to look at the state again.
    changed: Notify,
    /// Tells that an agent's start has ended, either way.
    started: Notify,
    stop: CancellationToken,
}

#[derive(Default)]
struct State {
    max_agents: usize,
    stocks: BTreeMap<String, Stock>,
    /// Every sandbox, from before its start until it is gone.
    slots: HashSet<SandboxId>,
    /// Those that are on their way out, and so will make room.
    leaving: HashSet<SandboxId>,
    line: Line<Waiter>,
}

struct Waiter {
    /// The kind of warm agent that would do, if one would.
    warm: Option<String>,
    grant: oneshot::Sender<Grant>,
}

enum Grant {
    Warm(Box<Agent>),
    Room(Slot),
}

/// Room for one sandbox, given back on drop. Never drop one while the state is locked.
pub(crate) struct Slot {
    pub(crate) id: SandboxId,
    pool: Weak<Pool>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            let mut state = pool.state.lock();
            state.slots.remove(&self.id);
            state.leaving.remove(&self.id);
            pool.changed.notify_one();
        }
    }
}

impl Pool {
    pub(crate) fn new(
        sandboxes: Arc<Sandboxes>,
        installer: Arc<Installer>,
        capacity_wait: Duration,
        stop: CancellationToken,
    ) -> Arc<Self> {
        let (changed, started) = (Notify::new(), Notify::new());
        Arc::new(Self {
            sandboxes,
            installer,
            capacity_wait,
            idle: IdleAgents::new(),
            state: Mutex::default(),
            changed,
            started,
            stop,
        })
    }

    /// Replaces the warm agents of each kind that has changed. Those of sessions are left alone.
    pub(crate) fn configure(&self, specs: &BTreeMap<String, Arc<AgentSpec>>, max_agents: usize) {
        let State { stocks, leaving, max_agents: limit, .. } = &mut *self.state.lock();
        *limit = max_agents;
        for (name, spec) in specs {
            stocks
                .entry(name.clone())
                .or_insert_with(|| Stock::new(spec.clone(), &self.sandboxes.system()));
        }
        for (name, stock) in stocks {
            leaving.extend(stock.replace(specs.get(name), &self.sandboxes.system()));
        }
        self.changed.notify_one();
    }

    /// A place among the tenant's active sessions. Its own idle ones give way, once unreserved.
    pub(crate) async fn admit_tenant(
        &self,
        tenant: &Tenant,
        cluster: Option<&Cluster>,
    ) -> Result<Place> {
        let deadline = Instant::now() + self.capacity_wait;
        loop {
            let freed = tenant.active.freed.notified();
            let counted = OptionFuture::from(
                cluster.map(|cluster| Box::pin(tenant.check_active(cluster, 1))),
            )
            .await;
            let refusal = match counted.transpose().and_then(|_| tenant.admit_agent()) {
                Err(refusal) if refusal.reason != Reason::StoreFailed => refusal,
                outcome => return outcome,
            };
            let is_own = |occupancy: &Occupancy| {
                occupancy.account().is_ok_and(|account| account.owner.tenant == tenant.name)
            };
            if self.evict_one(&mut self.state.lock().leaving, is_own).is_none() {
                return Err(refusal);
            }
            tokio::time::timeout_at(deadline, freed).await.map_err(|_| refusal)?;
        }
    }

    /// Asks the longest idle of the agents that `may_go` to give way.
    fn evict_one(
        &self,
        leaving: &mut HashSet<SandboxId>,
        may_go: impl Fn(&Occupancy) -> bool,
    ) -> Option<()> {
        let (occupancy, spell) = self.idle.longest_unreserved(|occupancy| {
            !leaving.contains(&occupancy.sandbox) && may_go(occupancy)
        })?;
        occupancy.signal(Signal::Evict { spell });
        leaving.insert(occupancy.sandbox);
        Some(())
    }

    /// An agent for a session of `tenant`: on `files` if it has some, and else a warm one if possible.
    pub(crate) async fn acquire(
        self: Arc<Self>,
        spec: Arc<AgentSpec>,
        tenant: Arc<str>,
        files: Option<Files>,
    ) -> Result<Agent> {
        let full = || Error::at_capacity("all of the gateway's agents are in use");
        let (grant, granted) = oneshot::channel();
        self.follow_edition(&spec);
        {
            let mut state = self.state.lock();
            let stock = state.stock(&spec);
            let takes_warm = files.is_none() && !spec.has_own_env;
            if !takes_warm || !stock.has_spare() {
                stock.check_backoff()?;
            }
            let waiter = Waiter { warm: takes_warm.then(|| spec.name.clone()), grant };
            let limit = state.max_agents;
            state.line.join(tenant, waiter, limit).map_err(|_| full())?;
        }
        self.admit();
        match timeout(self.capacity_wait, granted).await {
            Ok(Ok(Grant::Warm(agent))) => Ok(*agent),
            Ok(Ok(Grant::Room(slot))) => self.start(&spec, files, slot).await,
            _ => Err(full()),
        }
    }

    /// Drops the spare agents of a version that an install has replaced, here or in another process.
    fn follow_edition(&self, spec: &AgentSpec) {
        if spec.npm.is_some() {
            let (edition, mut state) = (self.installer.edition(spec), self.state.lock());
            let dropped = state.stock(spec).follow(edition);
            state.leaving.extend(dropped);
        }
    }

    /// What came of the last start of this kind of agent, if there has been one.
    pub(crate) fn last_start(&self, spec: &AgentSpec) -> Option<Result<Arc<InitializeResponse>>> {
        self.state.lock().stock(spec).last_start()
    }

    /// Whether an agent could start without displacing another.
    pub(crate) fn has_room(&self) -> bool {
        let state = self.state.lock();
        state.slots.len() < state.max_agents
            && state.line.is_empty()
            && self.sandboxes.check_reserve().is_ok()
    }

    /// What this kind of agent answers to `initialize`, unless none can be started now.
    pub(crate) async fn describe(&self, spec: &AgentSpec) -> Option<Arc<InitializeResponse>> {
        let deadline = Instant::now() + DESCRIBE_WAIT;
        loop {
            let started = self.started.notified();
            {
                let mut state = self.state.lock();
                let is_full = state.slots.len() >= state.max_agents;
                let stock = state.stock(spec);
                if stock.answer.is_some()
                    || stock.check_backoff().is_err()
                    || (is_full && stock.starting == 0)
                {
                    return stock.answer.clone();
                }
                stock.asked_for = true;
            }
            self.changed.notify_one();
            tokio::time::timeout_at(deadline, started).await.ok()?;
        }
    }

    /// Begins a spell of idleness, in which the agent can expire or give way.
    pub(crate) fn idle(&self, agent: &Agent, spell: u64, reserved_until: Instant, ttl: Duration) {
        let occupancy = &agent.sandbox.occupancy;
        let mut state = self.state.lock();
        state.leaving.remove(&occupancy.sandbox);
        self.idle.insert(occupancy.clone(), spell, reserved_until, ttl);
    }

    /// Ends a spell of idleness.
    pub(crate) fn busy(&self, agent: &Agent) {
        let id = agent.sandbox.occupancy.sandbox;
        let mut state = self.state.lock();
        state.leaving.remove(&id);
        self.idle.remove(id);
    }

    /// Ends an agent's processes. Its room is free once its sandbox is removed.
    pub(crate) async fn release(&self, agent: Agent) {
        self.dismiss(&agent);
        agent.kill().await;
    }

    /// Says that its room will be free soon.
    pub(crate) fn dismiss(&self, agent: &Agent) {
        let id = agent.sandbox.occupancy.sandbox;
        self.idle.remove(id);
        self.state.lock().leaving.insert(id);
    }

    /// Tends the pool until the gateway stops, and then drops the spare agents.
    pub(crate) async fn run(self: Arc<Self>) {
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                () = self.stop.cancelled() => break,
                () = self.changed.notified() => {}
                _ = tick.tick() => {
                    self.idle.expire();
                    let specs = Vec::from_iter(self.state.lock().stocks.values().map(|stock| stock.spec.clone()));
                    specs.iter().for_each(|spec| self.follow_edition(spec));
                    let State { stocks, leaving, .. } = &mut *self.state.lock();
                    leaving.extend(stocks.values_mut().flat_map(Stock::drop_unfit));
                }
            }
            self.admit();
            self.refill();
        }
        self.state.lock().stocks.values_mut().for_each(|stock| while stock.take().is_some() {});
    }

    /// Serves the line as far as it can be served, and makes room for the rest.
    fn admit(self: &Arc<Self>) {
        let mut grants = Vec::new();
        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.line.retain(|waiter| !waiter.grant.is_closed());
        while let Some(waiter) = state.line.peek() {
            let warm = waiter.warm.as_ref().and_then(|name| state.stocks.get_mut(name)?.take());
            let grant = warm
                .map(|agent| Grant::Warm(agent.into()))
                .or_else(|| self.slot(&mut state.slots, state.max_agents).map(Grant::Room));
            let Some(grant) = grant else { break };
            grants.extend(state.line.pop().map(|waiter| (waiter, grant)));
        }

        while state.leaving.len() < state.line.len() {
            let fullest = state.stocks.values_mut().max_by_key(|stock| stock.spares());
            if let Some(spare) = fullest.and_then(Stock::take) {
                state.leaving.insert(spare.sandbox.occupancy.sandbox);
            } else if self.evict_one(&mut state.leaving, |_| true).is_none() {
                break;
            }
        }
        drop(guard);

        for (waiter, grant) in grants {
            waiter.grant.send(grant).ok();
        }
    }

    fn slot(self: &Arc<Self>, slots: &mut HashSet<SandboxId>, limit: usize) -> Option<Slot> {
        (slots.len() < limit).then(|| self.slot_for(SandboxId::random(), slots))
    }

    fn slot_for(self: &Arc<Self>, id: SandboxId, slots: &mut HashSet<SandboxId>) -> Slot {
        slots.insert(id);
        Slot { id, pool: Arc::downgrade(self) }
    }

    /// Room for a sandbox that runs already, even if that passes `max_agents`.
    pub(crate) fn count_in(self: &Arc<Self>, id: SandboxId) -> Slot {
        self.slot_for(id, &mut self.state.lock().slots)
    }

    /// Starts warm agents where they lack, unless a session waits for the room.
    fn refill(self: &Arc<Self>) {
        let State { stocks, slots, line, max_agents, .. } = &mut *self.state.lock();
        for stock in stocks.values_mut().filter(|_| line.is_empty()) {
            while stock.lacks(REFILLS_AT_ONCE)
                && let Some(slot) = self.slot(slots, *max_agents)
            {
                stock.starting += 1;
                let (pool, spec) = (self.clone(), stock.spec.clone());
                tokio::spawn(self.stop.clone().run_until_cancelled_owned(async move {
                    let started = pool.start(&spec, None, slot).await;
                    let mut state = pool.state.lock();
                    state.stock(&spec).starting -= 1;
                    state.stock(&spec).extend(&spec, started.ok());
                    pool.changed.notify_one();
                }));
            }
        }
    }

    async fn start(
        &self,
        spec: &Arc<AgentSpec>,
        files: Option<Files>,
        slot: Slot,
    ) -> Result<Agent> {
        let (id, is_new) = (slot.id, files.is_none() && !spec.has_own_env);
        let own_files = files.clone();
        let may_wake = async {
            let Some(Files::Here(folder)) = &own_files else { return Ok(()) };
            self.sandboxes.check_wake(folder).await
        };
        let starting = async {
            let (ready, _loan) = self.installer.provide(spec).await?;
            Agent::start(&self.sandboxes, &ready, files, slot, id).await
        };
        let started = tokio::try_join!(starting, may_wake).map(|(agent, ())| agent);
        match &started {
            Ok(agent) => {
                tracing::debug!(agent = spec.name, sandbox = %id, took = ?agent.born.elapsed(), "started an agent")
            }
            Err(error) if is_new => {
                tracing::warn!(
                    agent = spec.name,
                    error = error.to_string(),
                    "an agent did not start"
                )
            }
            // The message may quote a session's files. The session logs the rest.
            Err(_) => {}
        }
        // On a session's own files an agent may fail, or speak, for reasons that are that session's.
        if is_new {
            self.state.lock().stock(spec).note(spec, &started);
            self.started.notify_waiters();
        }
        started
    }
}

impl State {
    fn stock(&mut self, spec: &AgentSpec) -> &mut Stock {
        self.stocks.get_mut(&spec.name).expect("every kind of agent has a stock")
    }
}
