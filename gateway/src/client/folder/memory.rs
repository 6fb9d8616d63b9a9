//! What is remembered of a local folder between commands. It lies in the user's state folder, where
//! no agent's change can reach it.

use std::fs::{self, DirBuilder, File};
use std::io::{BufReader, BufWriter, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::{SHA256, digest};
use tempfile::NamedTempFile;

use crate::directory::state_folder;
use crate::workspace::manifest::{self, Manifest};

pub(super) struct Memory {
    /// What the folder and one session's workspace last both had.
    pub(super) agreed: Manifest,
    /// Files that were ignored until an agent changed the rules. No session gets them.
    pub(super) withheld: Manifest,
    agreed_file: PathBuf,
    pub(super) withheld_file: PathBuf,
    _lock: File,
}

impl Memory {
    /// Waits for any other command that is at work on `root`.
    pub(super) fn open(root: &Path, session: &str) -> Result<Self> {
        let place = all()?.join(name(root.as_os_str().as_bytes()));
        DirBuilder::new().recursive(true).mode(0o700).create(&place)?;
        let lock = File::create(place.join("lock"))?;
        lock.lock()?;
        let (agreed_file, withheld_file) =
            (place.join(name(session.as_bytes())), place.join("withheld"));
        Ok(Self {
            agreed: load(&agreed_file)?,
            withheld: load(&withheld_file)?,
            agreed_file,
            withheld_file,
            _lock: lock,
        })
    }

    pub(super) fn save(&self) -> Result<()> {
        for (path, manifest) in
            [(&self.withheld_file, &self.withheld), (&self.agreed_file, &self.agreed)]
        {
            let draft = NamedTempFile::new_in(path.parent().context("it lies in a folder")?)?;
            manifest::write(BufWriter::new(&draft), manifest)?;
            draft.persist(path)?;
        }
        Ok(())
    }
}

/// For a session that has been deleted.
pub(in crate::client) fn forget(session: &str) {
    for place in all().into_iter().flat_map(fs::read_dir).flatten().flatten() {
        fs::remove_file(place.path().join(name(session.as_bytes()))).ok();
    }
}

fn all() -> Result<PathBuf> {
    Ok(state_folder().context("this user has no home folder")?.join("folders"))
}

fn name(of: &[u8]) -> String {
    hex::encode(&digest(&SHA256, of).as_ref()[..16])
}

fn load(path: &Path) -> Result<Manifest> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Manifest::new()),
        file => manifest::read(BufReader::new(file?)),
    }
}
