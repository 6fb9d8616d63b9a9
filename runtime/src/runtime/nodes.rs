//! This gateway as a node of a cluster: its share of the work, the way to the others, and its leaving.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Runtime;
use crate::cluster::{Cluster, Published, Traffic};
use crate::journal::State;
use crate::session::{Access, Sessions};
use crate::{Caller, NodeId, NodeStream, Result};

const RETRY: Duration = Duration::from_millis(200);

/// Where a request is served.
pub enum Route {
    Here,
    /// The stream takes HTTP.
    There(NodeId, Box<NodeStream>),
}

/// What this node publishes with its beats, and what it hears.
pub(super) type Beats = (watch::Sender<Vec<u8>>, watch::Receiver<Published>);

pub(super) fn beat(cluster: Arc<Cluster>) -> (AbortOnDropHandle<()>, Beats) {
    let ((publish, own), (heard, hear)) = (watch::channel(Vec::new()), watch::channel(Vec::new()));
    (
        AbortOnDropHandle::new(tokio::spawn(async move { cluster.beat_forever(own, heard).await })),
        (publish, hear),
    )
}

pub(super) async fn serve_forever(
    sessions: Arc<Sessions>,
    (publish, heard): Beats,
    requests: mpsc::Sender<NodeStream>,
    is_draining: Arc<AtomicBool>,
) {
    let Some(cluster) = &sessions.cluster else { return };
    let all = sessions.clone();
    let serve = move |traffic, stream| {
        let (all, requests) = (all.clone(), requests.clone());
        async move {
            match traffic {
                Traffic::Http => drop(requests.send(stream).await),
                Traffic::Relay => all.serve_relay(stream).await,
            }
        }
    };
    let sharing = async {
        let (mut heard, mut before) = (heard.clone(), Default::default());
        while heard.changed().await.is_ok() {
            let published = heard.borrow_and_update().clone();
            sessions.tenants.follow(cluster, published, &mut before).await.ok();
            publish.send_replace(sessions.tenants.counts());
        }
    };
    let taking_up = async {
        let mut heard = heard.clone();
        while heard.changed().await.is_ok() {
            while !is_draining.load(Ordering::Relaxed)
                && let Some(orphans) =
                    cluster.orphans().await.ok().filter(|orphans| !orphans.is_empty())
            {
                sessions.take_up(orphans).await;
                sleep(RETRY / 10).await;
            }
        }
    };
    tokio::join!(cluster.accept_forever(serve), sharing, taking_up);
}

impl Runtime {
    /// Set in a cluster.
    pub fn node(&self) -> Option<NodeId> {
        self.sessions.cluster.as_ref().map(|cluster| cluster.node())
    }

    /// A session that has no owner becomes this node's. For one whose owner has died, this waits.
    pub async fn route_to_session(&self, caller: &Caller, session: &str) -> Result<Route> {
        let Some(cluster) = &self.sessions.cluster else { return Ok(Route::Here) };
        let deadline = cluster.takeover_deadline();
        loop {
            let Some(node) = self.find(caller, session, Access::View).await?.elsewhere else {
                return Ok(Route::Here);
            };
            match cluster.dial(node, Traffic::Http).await {
                Ok(Some(stream)) => return Ok(Route::There(node, stream.into())),
                Err(error) if Instant::now() > deadline => return Err(error),
                _ => sleep(RETRY).await,
            }
        }
    }

    /// What a node that has gone had in its memory is not found here either.
    pub async fn route_to_node(&self, node: NodeId) -> Result<Route> {
        let Some(cluster) = self.sessions.cluster.as_ref().filter(|cluster| cluster.node() != node)
        else {
            return Ok(Route::Here);
        };
        let deadline = cluster.takeover_deadline();
        loop {
            match cluster.dial(node, Traffic::Http).await {
                Ok(stream) => {
                    return Ok(
                        stream.map_or(Route::Here, |stream| Route::There(node, stream.into()))
                    );
                }
                Err(error) if Instant::now() > deadline => return Err(error),
                Err(_) => sleep(RETRY).await,
            }
        }
    }

    pub async fn until_gone(&self, node: NodeId) {
        match &self.sessions.cluster {
            Some(cluster) => cluster.until_gone(node).await,
            None => std::future::pending().await,
        }
    }

    /// Waits until this node finds that the others have removed it. It can then store and remove nothing.
    pub async fn until_deposed(&self) {
        match &self.sessions.cluster {
            Some(cluster) => cluster.db.deposed.cancelled().await,
            None => std::future::pending().await,
        }
    }

    /// In a cluster, only pods can be adopted by whichever node comes next.
    pub(super) fn can_hand_over(&self) -> bool {
        self.sessions.cluster.is_none() || self.sessions.sandboxes.are_remote()
    }

    /// Fails readiness, and goes on serving for `delay`. Turns that no other node could go on with get
    /// up to `patience` more to end.
    pub async fn drain(&self, delay: Duration, patience: Duration) {
        self.is_draining.store(true, Ordering::Relaxed);
        sleep(delay).await;
        let is_at_work = || {
            self.sessions
                .live
                .iter()
                .any(|session| !matches!(*session.state.lock(), State::Idle | State::Asleep))
        };
        let working = async {
            while !self.can_hand_over() && is_at_work() {
                sleep(RETRY).await;
            }
        };
        timeout(patience, working).await.ok();
    }

    /// The last thing that a node does.
    pub async fn leave(&self) {
        if let Some(cluster) = &self.sessions.cluster {
            cluster.leave().await;
        }
    }
}
