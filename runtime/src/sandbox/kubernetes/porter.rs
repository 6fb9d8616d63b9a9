//! The porter: a second container of each pod, and its only way in. It alone has the pod's key.
//!
//! The gateway keeps one call waiting, which the porter joins to the next stream that the shim opens. A
//! call with a higher epoch cuts all streams of lower ones, so the shim turns to the session's new owner.

use std::io::{self, BufWriter};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{
    AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader,
    copy_bidirectional,
};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{OnceCell, Semaphore, watch};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_util::io::SyncIoBridge;

use crate::cluster::{PodCredential, watch_over};
use crate::link::wire::{EGRESS_PORT, LINK_DIR, SOCKET_NAME};
use crate::sandbox::blocking;

pub(crate) const PORT: u16 = EGRESS_PORT + 1;
/// It is opened once the pod has its files.
pub(crate) const READY_PORT: u16 = EGRESS_PORT + 2;
pub(super) const CREDENTIAL: &str = "ACPGATE_POD_CREDENTIAL";
/// The pod's volume. The agent's container sees only the parts that are its mounts.
pub(super) const GOODS: &str = "/goods";

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A policy drops packets, so silence for this long is what being cut off looks like. It allows for one lost packet.
const PROBE_TIMEOUT: Duration = Duration::from_millis(1500);
const MAX_UNKNOWN: usize = 64;

#[derive(Deserialize, Serialize)]
pub(super) enum Call {
    /// An address follows, on a line. The answer is a byte: whether it could be reached.
    Probe,
    /// An archive follows. The answer is a byte.
    Deliver,
    /// The answer is an archive.
    Collect(String),
    /// The answer is a byte, and then the stream.
    Accept { epoch: u64 },
}

impl Call {
    pub(super) async fn write(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        stream.write_all(format!("{}\n", serde_json::json!(self)).as_bytes()).await?;
        stream.flush().await
    }
}

/// The name in the volume of what is mounted at `target`.
pub(super) fn place_of(target: &Path) -> String {
    target.display().to_string().replace('_', "__").replace('/', "_")
}

/// Writes these files and folders as an archive, under those names.
pub(super) async fn pack<S: AsyncWrite + Unpin + Send + 'static>(
    stream: S,
    goods: Vec<(String, PathBuf)>,
) -> io::Result<S> {
    let mut archive =
        tar::Builder::new(BufWriter::with_capacity(1 << 16, SyncIoBridge::new(stream)));
    archive.follow_symlinks(false);
    blocking(move || {
        for (name, source) in goods {
            let source = source.canonicalize()?;
            if source.is_dir() {
                archive.append_dir_all(name, source)
            } else {
                archive.append_path_with_name(source, name)
            }?;
        }
        let mut bridge = archive.into_inner()?.into_inner()?;
        io::Write::flush(&mut bridge).map(|()| bridge.into_inner())
    })
    .await
}

/// Nothing is written outside `folder`, whatever the archive has.
pub(super) async fn unpack<S: AsyncRead + Unpin + Send + 'static>(
    stream: S,
    folder: PathBuf,
) -> io::Result<S> {
    let mut archive =
        tar::Archive::new(io::BufReader::with_capacity(1 << 16, SyncIoBridge::new(stream)));
    blocking(move || {
        archive.unpack(folder).map(|()| archive.into_inner().into_inner().into_inner())
    })
    .await
}

struct Porter {
    acceptor: TlsAcceptor,
    epoch: watch::Sender<u64>,
    /// The shim's socket, and the one that says that all is ready.
    opened: OnceCell<(UnixListener, TcpListener)>,
    has_opened: watch::Sender<bool>,
}

/// Runs until SIGTERM.
pub async fn run() -> io::Result<()> {
    let credential: PodCredential =
        serde_json::from_str(&std::env::var(CREDENTIAL).map_err(io::Error::other)?)?;
    let acceptor = credential
        .acceptor()
        .ok_or_else(|| io::Error::other("the pod's credential is not valid"))?;
    let porter = Arc::new(Porter {
        acceptor,
        epoch: watch::Sender::new(0),
        opened: OnceCell::new(),
        has_opened: watch::Sender::new(false),
    });
    // It has been restarted, in a pod that has its files.
    if std::fs::remove_file(socket()).is_ok() {
        porter.open().await?;
    }
    let (listener, unknown, mut stop) = (
        listen(PORT).await?,
        Arc::new(Semaphore::new(MAX_UNKNOWN)),
        signal(SignalKind::terminate())?,
    );
    let serving = async {
        loop {
            let place = unknown.clone().acquire_owned().await;
            let (porter, (stream, _)) = (porter.clone(), listener.accept().await?);
            tokio::spawn(async move {
                watch_over(&stream)?;
                let stream = timeout(HANDSHAKE_TIMEOUT, porter.acceptor.accept(stream)).await??;
                drop(place);
                porter.serve(BufReader::new(stream)).await
            });
        }
    };
    tokio::select! {
        failed = serving => failed,
        _ = stop.recv() => Ok(()),
    }
}

async fn listen(port: u16) -> io::Result<TcpListener> {
    TcpListener::bind(&[SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)), (Ipv4Addr::UNSPECIFIED, port).into()][..]).await
}

fn socket() -> PathBuf {
    Path::new(GOODS).join(place_of(Path::new(LINK_DIR))).join(SOCKET_NAME)
}

impl Porter {
    async fn open(&self) -> io::Result<()> {
        let open =
            async || io::Result::Ok((UnixListener::bind(socket())?, listen(READY_PORT).await?));
        self.opened.get_or_try_init(open).await?;
        self.has_opened.send_replace(true);
        Ok(())
    }

    async fn serve(
        &self,
        mut stream: BufReader<tokio_rustls::server::TlsStream<TcpStream>>,
    ) -> io::Result<()> {
        let mut line = String::new();
        stream.read_line(&mut line).await?;
        match serde_json::from_str(&line)? {
            Call::Probe => {
                line.clear();
                stream.read_line(&mut line).await?;
                let address: SocketAddr = line.trim().parse().map_err(io::Error::other)?;
                let is_reached =
                    matches!(timeout(PROBE_TIMEOUT, TcpStream::connect(address)).await, Ok(Ok(_)));
                stream.write_u8(is_reached.into()).await?;
            }
            Call::Deliver => {
                stream = unpack(stream, GOODS.into()).await?;
                self.open().await?;
                stream.write_u8(1).await?;
            }
            Call::Collect(name) => {
                stream = pack(stream, vec![(".".into(), Path::new(GOODS).join(name))]).await?
            }
            Call::Accept { epoch } => {
                self.epoch.send_modify(|highest| *highest = epoch.max(*highest));
                let mut highest = self.epoch.subscribe();
                tokio::select! {
                    biased;
                    _ = highest.wait_for(|highest| *highest > epoch) => return Ok(()),
                    joined = self.join(&mut stream) => joined?,
                }
            }
        }
        stream.shutdown().await?;
        // Closing over unread input would reset the connection, and lose what was just written.
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
    }

    async fn join(&self, gateway: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
        let accepting = async {
            self.has_opened
                .subscribe()
                .wait_for(|has| *has)
                .await
                .map(drop)
                .map_err(io::Error::other)?;
            self.opened.get().expect("it has been opened").0.accept().await
        };
        let (mut shim, _) = tokio::select! {
            biased;
            gone = gateway.read_u8() => return gone.map(drop),
            accepted = accepting => accepted?,
        };
        gateway.write_u8(1).await?;
        gateway.flush().await?;
        copy_bidirectional(&mut shim, gateway).await.map(drop)
    }
}
