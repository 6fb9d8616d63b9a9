//! Syncing to disk, on a thread of its own so that no commit has to.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use parking_lot::Mutex;
use rusqlite::Connection;
use tokio::sync::oneshot;

use super::Shared;

/// About how much a power cut can lose.
const INTERVAL: Duration = Duration::from_millis(500);
/// The size of the write-ahead log, in pages, at which it is moved into the database.
const CHECKPOINT_PAGES: i64 = 8192;

/// Stops the thread on drop, after a last sync.
pub(super) struct Syncer {
    /// Those who wait for the log to be emptied. Each has just erased a session.
    scrubs: Arc<Mutex<Vec<oneshot::Sender<()>>>>,
    running: Option<(mpsc::SyncSender<()>, thread::JoinHandle<()>)>,
}

impl Syncer {
    pub(super) fn start(path: &Path, own: Connection, writer: Shared) -> io::Result<Self> {
        let mut wal = path.as_os_str().to_owned();
        wal.push("-wal");
        // SQLite locks other files than this one, so closing it releases nothing.
        let wal = File::open(wal)?;
        let (scrubs, (wake, woken)) = (Arc::<Mutex<Vec<_>>>::default(), mpsc::sync_channel(1));
        let waiting = scrubs.clone();
        let thread = thread::Builder::new().name("store-sync".into()).spawn(move || {
            let mut synced = 0;
            loop {
                let is_last = woken.recv_timeout(INTERVAL) == Err(RecvTimeoutError::Disconnected);
                let waiting = std::mem::take(&mut *waiting.lock());
                let scrubbed = !waiting.is_empty();
                if let Err(error) = sync(&wal, &own, &writer, &mut synced, scrubbed) {
                    tracing::error!(%error, "the store could not be synced to disk");
                }
                drop(waiting);
                if is_last {
                    break;
                } else if scrubbed {
                    // Commits wait for a scrub, so a stream of deletions must not bring one each.
                    thread::sleep(INTERVAL);
                }
            }
        })?;
        Ok(Self { scrubs, running: Some((wake, thread)) })
    }

    /// Waits until what has been deleted is gone from the write-ahead log too.
    pub(super) async fn scrub(&self) {
        let (waiter, done) = oneshot::channel();
        self.scrubs.lock().push(waiter);
        self.running.as_ref().map(|(wake, _)| wake.try_send(()));
        done.await.ok();
    }
}

impl Drop for Syncer {
    fn drop(&mut self) {
        if let Some((wake, thread)) = self.running.take() {
            drop(wake);
            thread.join().ok();
        }
    }
}

fn sync(
    wal: &File,
    own: &Connection,
    writer: &Shared,
    synced: &mut i64,
    scrub: bool,
) -> Result<(), Box<dyn std::error::Error>> {
    let checkpoint = |mode: &str| {
        own.query_one(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get::<_, i64>(1))
    };

    let pages = checkpoint("NOOP")?;
    if scrub || pages >= CHECKPOINT_PAGES {
        // Two passes move nearly all of it while commits go on. They wait only for the rest.
        checkpoint("PASSIVE")?;
        checkpoint("PASSIVE")?;
        let _paused = writer.blocking_lock();
        checkpoint(if scrub { "TRUNCATE" } else { "RESTART" })?;
        // The first write to a restarted log syncs its header. Let that be this one.
        let version: u32 = own.pragma_query_value(None, "user_version", |row| row.get(0))?;
        own.pragma_update(None, "user_version", version)?;
    } else if pages != *synced {
        wal.sync_data()?;
    }
    *synced = pages;
    Ok(())
}
