//! Whom a sandbox serves, and how the rest of the gateway tells that session about it.

use std::sync::{Arc, OnceLock};

use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::Sandboxes;
use crate::cluster::Cluster;
use crate::id::SandboxId;
use crate::link::errand::Standby;
use crate::{Account, Error, Reason, Result, Tokens};

/// News for the session of a sandbox.
#[derive(Debug)]
pub(crate) enum Signal {
    /// The agent should go, if it is still in this spell of idleness.
    Evict { spell: u64 },
    /// The sandbox used the network.
    Activity,
    /// Someone is at work in it.
    Visit,
    /// A model call ended, with this failure if any.
    ModelCall(Option<String>),
    /// A line for the session's log.
    Log(String),
    /// The size of the session's files.
    Measured(u64),
    /// The sandbox must stop.
    Fault(Box<Error>),
}

pub struct Occupancy {
    pub sandbox: SandboxId,
    /// The name of its kind of agent.
    pub agent: String,
    pub(crate) standby: Standby,
    claim: OnceLock<Claim>,
    cluster: Option<Arc<Cluster>>,
    model_calls: Arc<Semaphore>,
}

pub(crate) struct Claim {
    pub(crate) account: Arc<Account>,
    pub(crate) signals: mpsc::Sender<Signal>,
}

impl Occupancy {
    pub(super) fn new(sandbox: SandboxId, agent: String, all: &Sandboxes) -> Self {
        Self {
            sandbox,
            agent,
            standby: Standby::default(),
            claim: OnceLock::new(),
            cluster: all.cluster.clone(),
            model_calls: Arc::new(Semaphore::new(all.limits.model_calls)),
        }
    }

    pub(crate) fn claim(&self, claim: Claim) {
        assert!(self.claim.set(claim).is_ok(), "a sandbox serves one session");
    }

    /// Whether it installs an agent, and so may reach the registry and nothing else.
    pub fn is_installer(&self) -> bool {
        self.agent == crate::install::JOB
    }

    /// Waits while another node may have taken its session. Nothing is done for it meanwhile.
    pub async fn until_leased(&self) {
        if let Some(cluster) = &self.cluster {
            Box::pin(cluster.until_leased()).await;
        }
    }

    /// A warm sandbox has none, so nothing leaves it and no secret is its.
    pub fn account(&self) -> Result<&Arc<Account>> {
        let claim = self
            .claim
            .get()
            .ok_or_else(|| Reason::Forbidden.because("this sandbox serves no session yet"))?;
        Ok(&claim.account)
    }

    /// A full queue drops the signal. Activity leaves most of it to the others, and what is lost
    /// then is a line of a flood of refusals, or is found again.
    pub(crate) fn signal(&self, signal: Signal) {
        let Some(Claim { signals, .. }) = self.claim.get() else { return };
        if !matches!(signal, Signal::Activity | Signal::Visit)
            || signals.capacity() > signals.max_capacity() - 2
        {
            signals.try_send(signal).ok();
        }
    }

    /// Says that the sandbox is using the network, which keeps it from being evicted.
    pub fn note_activity(&self) {
        self.signal(Signal::Activity);
    }

    pub fn log(&self, line: String) {
        self.signal(Signal::Log(line));
    }

    /// Admits one model call.
    pub fn begin_model_call(self: &Arc<Self>) -> Result<ModelCall> {
        // An agent would retry for minutes, so its turn is ended with the reason.
        let admitted =
            self.account()?.check_budget().and(self.account()?.tenant.check_model(&self.agent));
        admitted.inspect_err(|error| self.signal(Signal::Fault(error.clone().into())))?;
        let place = self.model_calls.clone().try_acquire_owned();
        let _place = place
            .map_err(|_| Error::at_capacity("this session has too many model calls under way"))?;
        self.note_activity();
        Ok(ModelCall { occupancy: self.clone(), turn: self.account()?.turn(), _place })
    }
}

/// A model call under way.
pub struct ModelCall {
    occupancy: Arc<Occupancy>,
    turn: Option<u64>,
    _place: OwnedSemaphorePermit,
}

impl ModelCall {
    /// Says how the call went. `failure` may be shown to the client.
    pub fn report(&self, failure: Option<String>) {
        self.occupancy.signal(Signal::ModelCall(failure));
    }

    pub fn charge(&self, tokens: Tokens) {
        if let Ok(account) = self.occupancy.account() {
            account.charge(&self.occupancy.agent, self.turn, tokens);
        }
    }
}

/// A connection that an agent made to the outside, for the gateway to serve.
pub struct Egress {
    pub stream: UnixStream,
    pub occupancy: Arc<Occupancy>,
    /// Hold this as long as the stream.
    pub place: OwnedSemaphorePermit,
}
