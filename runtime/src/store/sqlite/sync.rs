//! Syncing to disk, on a thread of its own so that no commit has to.

use std::fs::File;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{io, thread};

use rusqlite::Connection;

use super::Shared;

/// About how much a power cut can lose.
const INTERVAL: Duration = Duration::from_millis(500);
/// The size of the write-ahead log, in pages, at which it is moved into the database.
const CHECKPOINT_PAGES: i64 = 8192;

/// Stops the thread on drop, after a last sync.
pub(super) struct Syncer {
    stop: mpsc::SyncSender<()>,
    thread: Option<thread::JoinHandle<()>>,
}

impl Syncer {
    pub(super) fn start(path: &Path, own: Connection, writer: Shared) -> io::Result<Self> {
        let mut wal = path.as_os_str().to_owned();
        wal.push("-wal");
        // SQLite locks other files than this one, so closing it releases nothing.
        let wal = File::open(wal)?;
        let (stop, stopped) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name("store-sync".into()).spawn(move || {
            let mut synced = 0;
            loop {
                let last = stopped.recv_timeout(INTERVAL) != Err(RecvTimeoutError::Timeout);
                if let Err(error) = sync(&wal, &own, &writer, &mut synced) {
                    tracing::error!(%error, "the store could not be synced to disk");
                }
                if last {
                    break;
                }
            }
        })?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl Drop for Syncer {
    fn drop(&mut self) {
        self.stop.send(()).ok();
        self.thread.take().map(thread::JoinHandle::join);
    }
}

fn sync(
    wal: &File,
    own: &Connection,
    writer: &Shared,
    synced: &mut i64,
) -> Result<(), Box<dyn std::error::Error>> {
    let checkpoint = |mode: &str| {
        own.query_one(&format!("PRAGMA wal_checkpoint({mode})"), [], |row| row.get::<_, i64>(1))
    };

    let pages = checkpoint("NOOP")?;
    if pages >= CHECKPOINT_PAGES {
        // Two passes move nearly all of it while commits go on. They wait only for the rest.
        checkpoint("PASSIVE")?;
        checkpoint("PASSIVE")?;
        let _paused = writer.lock();
        checkpoint("RESTART")?;
        // The first write to a restarted log syncs its header. Let that be this one.
        let version: u32 = own.pragma_query_value(None, "user_version", |row| row.get(0))?;
        own.pragma_update(None, "user_version", version)?;
    } else if pages != *synced {
        wal.sync_data()?;
    }
    *synced = pages;
    Ok(())
}
