//! The gateway's calls on a pod's porter.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::client::TlsStream;

use super::Pods;
use super::porter::{self, Call, PORT, place_of};
use crate::cluster::{Identity, watch_over};
use crate::sandbox::backend::Plan;
use crate::settings::Mount;
use crate::{Context, Reason, Result, SandboxId};

const DIAL_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(50);
/// Some clusters enforce a policy only a while after a pod has started.
const ISOLATION_PATIENCE: Duration = Duration::from_secs(15);
const NOT_ISOLATED: &str = "the agent's pod can reach the network, so this cluster does not enforce its NetworkPolicy; \
    to run agents all the same, set sandbox.kubernetes.require_isolation = false";

impl Pods {
    async fn call(&self, id: SandboxId, call: &Call) -> io::Result<TlsStream<TcpStream>> {
        let address = self.address(id).await?;
        let dialling = async {
            let stream = TcpStream::connect((address, PORT)).await?;
            watch_over(&stream)?;
            let mut stream =
                self.identity.connector.connect(Identity::pod_name(id), stream).await?;
            call.write(&mut stream).await.map(|()| stream)
        };
        timeout(DIAL_TIMEOUT, dialling).await?
    }

    /// Sees that the pod is cut off, and only then gives it what its agent starts with.
    pub(super) async fn deliver(&self, plan: &Plan) -> Result<()> {
        let (began, unreachable) = (Instant::now(), "the agent's pod cannot be reached");
        loop {
            match self.reaches_out(plan.id).await {
                Ok(false) => break,
                Ok(true) if !self.settings.require_isolation => break,
                _ if began.elapsed() < ISOLATION_PATIENCE => sleep(PAUSE).await,
                Ok(true) => return Err(Reason::AgentStartFailed.because(NOT_ISOLATED)),
                Err(error) => return Err(error).or_fail(Reason::AgentStartFailed, unreachable),
            }
        }
        let sending = async {
            let goods = Vec::from_iter(
                plan.mounts.iter().map(|mount| (place_of(&mount.target), mount.source.clone())),
            );
            let mut stream = porter::pack(self.call(plan.id, &Call::Deliver).await?, goods).await?;
            stream.read_u8().await
        };
        sending
            .await
            .map(drop)
            .or_fail(Reason::AgentStartFailed, "the agent's pod did not take its files")
    }

    /// Whether the pod can connect to a listener of this gateway's.
    async fn reaches_out(&self, id: SandboxId) -> io::Result<bool> {
        let mut stream = self.call(id, &Call::Probe).await?;
        let listener = TcpListener::bind((stream.get_ref().0.local_addr()?.ip(), 0)).await?;
        stream.write_all(format!("{}\n", listener.local_addr()?).as_bytes()).await?;
        stream.flush().await?;
        Ok(timeout(DIAL_TIMEOUT, stream.read_u8()).await?? != 0)
    }

    pub(super) async fn collect(&self, id: SandboxId, mount: &Mount) -> io::Result<()> {
        let stream = self.call(id, &Call::Collect(place_of(&mount.target))).await?;
        porter::unpack(stream, mount.source.clone()).await.map(drop)
    }

    /// Waits for the shim's next stream, which then looks like one on this machine.
    pub(super) async fn next_stream(
        self: Arc<Self>,
        id: SandboxId,
        epoch: u64,
    ) -> io::Result<UnixStream> {
        let mut remote = self.call(id, &Call::Accept { epoch }).await?;
        remote.read_u8().await?;
        let (near, mut far) = UnixStream::pair()?;
        tokio::spawn(async move { copy_bidirectional(&mut far, &mut remote).await });
        Ok(near)
    }
}
