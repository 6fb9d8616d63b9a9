//! What is installed: a folder for each version, and `versions.json`, which names those in force.
//!
//! A folder never changes once it is named there. Any number of processes may read the shelf, and
//! the one that holds its [`Turn`] may change it.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Package;
use crate::sandbox::{blocking, editions_in_use};
use crate::{Context, Reason, Result};

const INDEX: &str = "versions.json";

#[derive(Clone)]
pub(super) struct Shelf {
    data_dir: PathBuf,
}

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Versions {
    /// The folder of the last Node that was downloaded.
    pub(super) node: Option<String>,
    pub(super) agents: BTreeMap<String, Record>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Record {
    /// As the configuration had it.
    pub(super) package: Package,
    pub(super) version: String,
    pub(super) folder: String,
    /// The image, or the backend that has none. Native code fits only that.
    pub(super) sandbox: String,
    pub(super) node: Node,
}

#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub(super) struct Node {
    pub(super) version: String,
    pub(super) npm: String,
    /// Unset for the sandbox's own.
    pub(super) folder: Option<String>,
}

/// The right to change the shelf. It ends with its process.
pub(super) struct Turn {
    _lock: File,
}

/// While it is held, no folder is removed.
pub(crate) struct Loan {
    _lock: File,
}

impl Record {
    pub(super) fn edition(&self) -> Vec<String> {
        [&self.folder].into_iter().chain(&self.node.folder).cloned().collect()
    }
}

impl Shelf {
    pub(super) fn open(data_dir: &Path) -> io::Result<Self> {
        let shelf = Self { data_dir: data_dir.canonicalize()? };
        ["versions", "attempts", "work"]
            .iter()
            .try_for_each(|name| fs::create_dir_all(shelf.path(name)))?;
        Ok(shelf)
    }

    pub(super) fn path(&self, name: &str) -> PathBuf {
        self.data_dir.join("tools").join(name)
    }

    pub(super) fn folder(&self, name: &str) -> PathBuf {
        self.path("versions").join(name)
    }

    /// For a version that is not whole yet. The next sweep removes it.
    pub(super) fn scratch(&self, _: &Turn) -> String {
        format!("new-{:016x}", rand::random::<u64>())
    }

    pub(super) fn read(&self) -> Result<Versions> {
        let read = || match fs::read_to_string(self.path(INDEX)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Versions::default()),
            text => io::Result::Ok(serde_json::from_str(text?.trim_start_matches('\u{feff}'))?),
        };
        read().or_fail(
            Reason::AgentStartFailed,
            "tools/versions.json cannot be read; remove it to install anew",
        )
    }

    /// The folders reach the disk before the file that names them.
    pub(super) async fn change(&self, _: &Turn, change: impl FnOnce(&mut Versions)) -> Result<()> {
        let (mut versions, shelf) = (self.read()?, self.clone());
        change(&mut versions);
        let write = move || {
            let mut file = tempfile::NamedTempFile::new_in(shelf.path(""))?;
            writeln!(file, "{}", serde_json::to_string_pretty(&versions)?)?;
            rustix::fs::syncfs(&file)?;
            file.persist(shelf.path(INDEX))?;
            File::open(shelf.path(""))?.sync_all()
        };
        blocking(write).await.or_fail(Reason::StoreFailed, "tools/versions.json cannot be written")
    }

    /// Nothing, if someone else has it.
    pub(super) fn try_turn(&self) -> Result<Option<Turn>> {
        let lock = self.lock_file("changing.lock")?;
        Ok(lock.try_lock().ok().map(|()| Turn { _lock: lock }))
    }

    /// Covers a start, from reading a record until its sandbox has noted the folders.
    pub(super) async fn lend(&self) -> Result<Loan> {
        let lock = self.lock_file("starting.lock")?;
        let locked = blocking(move || lock.lock_shared().map(|()| Loan { _lock: lock })).await;
        locked.or_fail(Reason::StoreFailed, "the installed agents cannot be locked")
    }

    fn lock_file(&self, name: &str) -> Result<File> {
        File::create(self.path(name))
            .or_fail(Reason::StoreFailed, "the data folder cannot be written")
    }

    /// Removes the folders that neither a record nor a sandbox needs, unless one is starting.
    pub(super) async fn sweep(&self, _: &Turn) -> Result<()> {
        let (Versions { node, agents }, shelf) = (self.read()?, self.clone());
        let mut needed = Vec::from_iter(agents.values().flat_map(Record::edition).chain(node));
        let starting = self.lock_file("starting.lock")?;
        let sweep = move || {
            // Whoever starts after this reads the records that are in force.
            if starting.try_lock().is_err() {
                return Ok(());
            }
            drop(starting);
            needed.extend(editions_in_use(&shelf.data_dir)?);
            for entry in fs::read_dir(shelf.folder(""))? {
                let entry = entry?;
                if !needed.iter().any(|name| entry.file_name() == **name) {
                    fs::remove_dir_all(entry.path())?;
                }
            }
            Ok(())
        };
        blocking(sweep).await.or_fail(Reason::StoreFailed, "an old version cannot be removed")
    }
}
