//! Whom a sandbox serves, and how the rest of the gateway tells that session about it.

use std::sync::{Arc, OnceLock};

use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::id::SandboxId;
use crate::{Budget, Error, Reason, Result, SessionId};

/// News for the session of a sandbox.
#[derive(Debug)]
pub(crate) enum Signal {
    /// The agent should go, if it is still in this spell of idleness.
    Evict { spell: u64 },
    /// The sandbox used the network.
    Activity,
    /// A model call ended, with this failure if any.
    ModelCall(Option<String>),
    /// The sandbox must stop.
    Fault(Box<Error>),
}

#[derive(Debug)]
pub struct Occupancy {
    pub sandbox: SandboxId,
    /// The name of its kind of agent.
    pub agent: String,
    claim: OnceLock<Claim>,
    model_calls: Arc<Semaphore>,
}

#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) session: SessionId,
    pub(crate) budget: Budget,
    pub(crate) signals: mpsc::Sender<Signal>,
}

impl Occupancy {
    pub(super) fn new(sandbox: SandboxId, agent: String, model_calls: usize) -> Self {
        Self {
            sandbox,
            agent,
            claim: OnceLock::new(),
            model_calls: Arc::new(Semaphore::new(model_calls)),
        }
    }

    pub(crate) fn claim(&self, claim: Claim) {
        self.claim.set(claim).expect("a sandbox serves one session");
    }

    pub fn session(&self) -> Option<SessionId> {
        self.claim.get().map(|claim| claim.session)
    }

    /// A full queue drops the signal. That loses nothing: what fills the queue is activity, which
    /// makes an eviction stale, and a fault is found again.
    pub(crate) fn signal(&self, signal: Signal) {
        if let Some(claim) = self.claim.get() {
            claim.signals.try_send(signal).ok();
        }
    }

    /// Admits one model call.
    pub fn begin_model_call(self: &Arc<Self>) -> Result<ModelCall> {
        let claim = self
            .claim
            .get()
            .ok_or_else(|| Reason::Forbidden.because("this sandbox serves no session yet"))?;
        let place = self.model_calls.clone().try_acquire_owned();
        let _place = place
            .map_err(|_| Error::at_capacity("this session has too many model calls under way"))?;
        self.signal(Signal::Activity);
        Ok(ModelCall { budget: claim.budget.clone(), occupancy: self.clone(), _place })
    }
}

/// A model call under way.
#[derive(Debug)]
pub struct ModelCall {
    /// That of the session's tenant.
    pub budget: Budget,
    occupancy: Arc<Occupancy>,
    _place: OwnedSemaphorePermit,
}

impl ModelCall {
    /// Says that the call is still streaming.
    pub fn progress(&self) {
        self.occupancy.signal(Signal::Activity);
    }

    /// Says how the call went. `failure` may be shown to the client.
    pub fn end(self, failure: Option<String>) {
        self.occupancy.signal(Signal::ModelCall(failure));
    }
}

/// A connection that an agent made to the outside, for the gateway to serve.
#[derive(Debug)]
pub struct Egress {
    pub stream: UnixStream,
    pub occupancy: Arc<Occupancy>,
    /// Hold this as long as the stream.
    pub place: OwnedSemaphorePermit,
}
