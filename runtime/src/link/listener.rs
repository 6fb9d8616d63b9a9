//! Where the streams of one sandbox's shim arrive.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};

use super::wire::{self, Purpose, Up};

/// How many streams one sandbox may hold open. More wait in the kernel's backlog.
const MAX_STREAMS: usize = 128;
const MAX_SHORT: usize = 256;
const HELLO_TIMEOUT: Duration = Duration::from_secs(5);

/// Gets the next stream of a sandbox that is on another machine.
pub(crate) type Dial = Box<dyn Fn() -> BoxFuture<'static, io::Result<UnixStream>> + Send + Sync>;

enum Source {
    Socket(UnixListener),
    Remote(Dial),
}

/// The last stream of one kind, until it is taken.
#[derive(Default)]
pub(crate) struct Latest {
    stream: Mutex<Option<Arrival>>,
    arrived: Notify,
}

impl Latest {
    pub(crate) fn put(&self, arrival: Arrival) {
        *self.stream.lock() = Some(arrival);
        self.arrived.notify_one();
    }

    pub(crate) async fn take(&self) -> Arrival {
        loop {
            if let Some(arrival) = self.stream.lock().take() {
                return arrival;
            }
            self.arrived.notified().await;
        }
    }
}

pub(crate) struct Listener {
    source: Source,
    streams: Arc<Semaphore>,
}

/// A stream whose `Hello` has been read.
pub(crate) struct Arrival {
    pub(crate) stream: UnixStream,
    pub(crate) purpose: Purpose,
    /// Its place among the sandbox's streams.
    pub(crate) place: OwnedSemaphorePermit,
}

impl Listener {
    /// Listens in `folder`, which the sandbox sees read-only and no one else can reach.
    pub(crate) fn bind(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        // A socket's path ends at 108 bytes, and the data folder may be anywhere.
        let handle = File::open(folder)?;
        let path = format!("/proc/self/fd/{}/{}", handle.as_raw_fd(), wire::SOCKET_NAME);
        // An earlier gateway may have left its own.
        fs::remove_file(&path).ok();
        let socket = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o666))?;
        Ok(Self::new(Source::Socket(socket)))
    }

    pub(crate) fn remote(dial: Dial) -> Self {
        Self::new(Source::Remote(dial))
    }

    fn new(source: Source) -> Self {
        Self { source, streams: Arc::new(Semaphore::new(MAX_STREAMS)) }
    }

    /// The next stream that says hello. One that does not holds up only its own sandbox.
    pub(crate) async fn accept(&self) -> Arrival {
        loop {
            match self.try_accept().await {
                Ok(arrival) => return arrival,
                Err(error) => tracing::debug!(%error, "a stream of the link was dropped"),
            }
            sleep(Duration::from_millis(50)).await;
        }
    }

    async fn try_accept(&self) -> io::Result<Arrival> {
        let place = self.streams.clone().acquire_owned().await.map_err(io::Error::other)?;
        let mut stream = match &self.source {
            Source::Socket(socket) => socket.accept().await?.0,
            Source::Remote(dial) => dial().await?,
        };
        let purpose = timeout(HELLO_TIMEOUT, read_hello(&mut stream)).await??;
        Ok(Arrival { stream, purpose, place })
    }
}

async fn read_hello(stream: &mut UnixStream) -> io::Result<Purpose> {
    match Up::decode(&read_short_frame(stream).await?) {
        Some(Up::Hello { purpose, .. }) => Ok(purpose),
        _ => Err(io::Error::other("it did not begin with a hello")),
    }
}

/// Reads nothing past it, since what follows is someone else's.
pub(super) async fn read_short_frame(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; wire::HEADER];
    stream.read_exact(&mut frame).await?;
    let size = wire::frame_size(&frame).filter(|size| *size <= MAX_SHORT);
    frame.resize(size.ok_or_else(|| io::Error::other("its first frame is too long"))?, 0);
    stream.read_exact(&mut frame[wire::HEADER..]).await?;
    Ok(frame)
}
