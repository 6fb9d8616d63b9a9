//! Streams between nodes, over TLS in which both ends prove that they have the cluster's secret.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use super::{Cluster, ClusterSettings, Identity};
use crate::{Context, NodeId, Reason, Result};

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(10);
/// How many may be in their handshake. More wait in the kernel's backlog.
const MAX_UNKNOWN: usize = 1024;

pub type NodeStream = tokio_rustls::TlsStream<TcpStream>;

/// What a stream carries. It is the first byte.
#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub(crate) enum Traffic {
    Http = b'h',
    Relay = b'r',
}

/// Also returns the address for the others.
pub(super) async fn listen(settings: &ClusterSettings) -> Result<(TcpListener, String)> {
    let bound = TcpListener::bind(settings.listen)
        .await
        .and_then(|listener| Ok((listener.local_addr()?, listener)));
    let (address, listener) =
        bound.or_fail(Reason::Internal, &format!("cannot listen on {}", settings.listen))?;
    let address = match &settings.advertise {
        Some(host) if host.contains(':') => format!("[{host}]:{}", address.port()),
        Some(host) => format!("{host}:{}", address.port()),
        None => address.to_string(),
    };
    Ok((listener, address))
}

/// Lets the kernel find out that the other machine has gone.
pub(crate) fn watch_over(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, SILENCE)?;
    Ok(sockopt::set_tcp_keepintvl(stream, SILENCE)?)
}

impl Cluster {
    /// Unset if `node` is no member.
    pub(crate) async fn dial(&self, node: NodeId, traffic: Traffic) -> Result<Option<NodeStream>> {
        let Some(address) = self.address_of(node).await? else { return Ok(None) };
        let dialling = async {
            let stream = TcpStream::connect(&address).await?;
            watch_over(&stream)?;
            let mut stream = self.identity.connector.connect(Identity::node_name(), stream).await?;
            stream.write_u8(traffic as u8).await?;
            io::Result::Ok(Some(stream.into()))
        };
        let dialled =
            timeout(HANDSHAKE_TIMEOUT, dialling).await.unwrap_or_else(|late| Err(late.into()));
        dialled.map_err(|error| {
            crate::Error::at_capacity("the node that has it does not answer")
                .with_detail(format_args!("{address}: {error}"))
        })
    }

    pub(crate) async fn accept_forever<F: Future<Output = ()> + Send + 'static>(
        &self,
        serve: impl Fn(Traffic, NodeStream) -> F + Clone + Send + 'static,
    ) {
        let unknown = Arc::new(Semaphore::new(MAX_UNKNOWN));
        while let Ok(place) = unknown.clone().acquire_owned().await {
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let (acceptor, serve) = (self.identity.acceptor.clone(), serve.clone());
            tokio::spawn(async move {
                let greeting = async {
                    watch_over(&stream)?;
                    let mut stream = acceptor.accept(stream).await?;
                    let traffic = if stream.read_u8().await? == Traffic::Http as u8 {
                        Traffic::Http
                    } else {
                        Traffic::Relay
                    };
                    io::Result::Ok((traffic, stream))
                };
                let greeted = timeout(HANDSHAKE_TIMEOUT, greeting).await;
                drop(place);
                if let Ok(Ok((traffic, stream))) = greeted {
                    serve(traffic, stream.into()).await;
                }
            });
        }
    }
}
