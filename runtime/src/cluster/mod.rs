//! Several gateways as one. PostgreSQL says which nodes there are and which owns each session, and an
//! object store has the sessions' files.
//!
//! A node's leases last as long as its membership, so one write renews them all.

mod identity;
mod lease;
mod membership;
mod network;
mod snapshots;
#[cfg(test)]
pub(crate) mod testing;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use secrecy::SecretString;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::Instant;
use url::Url;

pub(crate) use identity::{Identity, PodCredential};
pub(crate) use lease::{Claim, Lease};
pub(crate) use membership::Published;
pub use network::NodeStream;
pub(crate) use network::{Traffic, watch_over};
use snapshots::Snapshots;

use crate::store::postgres::Database;
use crate::{NodeId, Result};

/// Claims and releases of one session take turns. So, by chance, do those of a few others.
const TURNSTILES: usize = 256;

#[derive(Clone)]
pub struct ClusterSettings {
    pub database_url: SecretString,
    /// `s3://` or `file://`.
    pub snapshots: Url,
    pub listen: SocketAddr,
    /// Where the other nodes reach this one, if not at `listen`. It has no port.
    pub advertise: Option<String>,
    pub secret: SecretString,
    /// How long a node may be silent before its sessions are taken over.
    pub lease: Duration,
    /// For the database and the object store.
    pub roots: Vec<CertificateDer<'static>>,
}

pub(crate) struct Cluster {
    pub(crate) db: Database,
    lease: Duration,
    identity: Identity,
    listener: tokio::net::TcpListener,
    snapshots: Snapshots,
    /// With their addresses, as of the last beat.
    members: watch::Sender<HashMap<NodeId, String>>,
    /// When the last beat that succeeded was sent.
    renewed: watch::Sender<Instant>,
    nudged: Arc<Notify>,
    turnstiles: Box<[Mutex<()>]>,
}

impl Cluster {
    /// See [`membership::join`].
    pub(crate) async fn join(settings: &ClusterSettings, inherits: bool) -> Result<Arc<Self>> {
        let (listener, address) = network::listen(settings).await?;
        let snapshots = Snapshots::open(settings)?;
        let db = Database::open(&settings.database_url, &settings.roots).await?;
        let renewed = watch::Sender::new(Instant::now());
        membership::join(&db, &address, settings.lease, inherits).await?;
        tracing::info!(node = %db.node, address, "joined the cluster");
        Ok(Arc::new(Self {
            members: watch::Sender::new([(db.node, address)].into()),
            db,
            lease: settings.lease,
            identity: Identity::new(&settings.secret),
            listener,
            snapshots,
            renewed,
            nudged: Arc::default(),
            turnstiles: (0..TURNSTILES).map(|_| Mutex::new(())).collect(),
        }))
    }

    pub(crate) fn node(&self) -> NodeId {
        self.db.node
    }

    /// Until when a request waits for a session to have an owner that answers.
    pub(crate) fn takeover_deadline(&self) -> Instant {
        Instant::now() + 2 * self.lease + Duration::from_secs(5)
    }

    /// One node does what needs doing only once. For a moment two may, or none.
    pub(crate) fn is_leader(&self) -> bool {
        self.members.borrow().keys().min() == Some(&self.node())
    }
}
