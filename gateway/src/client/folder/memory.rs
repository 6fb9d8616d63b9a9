//! What is remembered of a local folder between commands. It lies in the user's state folder, where
//! no agent's change can reach it.

use std::fs::{self, DirBuilder, File};
use std::io::{BufReader, BufWriter, ErrorKind, Write};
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
    /// They have never been synced.
    pub(super) is_new: bool,
    /// What was not ignored, while an agent's changes are being applied.
    pub(super) visible: Option<Manifest>,
    /// Of all this user's folders, by their paths from the root.
    withheld: Manifest,
    agreed_file: PathBuf,
    visible_file: PathBuf,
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
        let (agreed_file, visible_file, withheld_file) =
            (place.join(name(session.as_bytes())), place.join("visible"), all()?.join("withheld"));
        let (agreed, visible, withheld) =
            (load(&agreed_file)?, load(&visible_file)?, load(&withheld_file)?.unwrap_or_default());
        Ok(Self {
            is_new: agreed.is_none(),
            agreed: agreed.unwrap_or_default(),
            visible,
            withheld,
            agreed_file,
            visible_file,
            withheld_file,
            _lock: lock,
        })
    }

    /// Appends, since a command that works on another folder may do so too.
    pub(super) fn withhold<'p>(&mut self, paths: impl Iterator<Item = &'p PathBuf>) -> Result<()> {
        let (more, mut records) =
            (paths.map(|path| (from_root(path).into(), String::new())).collect(), Vec::new());
        manifest::write(&mut records, &more)?;
        self.withheld.extend(more);
        Ok(File::options()
            .create(true)
            .append(true)
            .open(&self.withheld_file)?
            .write_all(&records)?)
    }

    pub(super) fn withholds(&self, path: &Path) -> bool {
        from_root(path).ancestors().any(|path| self.withheld.contains_key(path))
    }

    pub(super) fn save(&self) -> Result<()> {
        for (path, manifest) in
            [(&self.agreed_file, Some(&self.agreed)), (&self.visible_file, self.visible.as_ref())]
        {
            let Some(manifest) = manifest else {
                fs::remove_file(path).ok();
                continue;
            };
            let draft = NamedTempFile::new_in(path.parent().context("it lies in a folder")?)?;
            manifest::write(BufWriter::new(&draft), manifest)?;
            draft.persist(path)?;
        }
        Ok(())
    }
}

fn from_root(path: &Path) -> &Path {
    path.strip_prefix("/").unwrap_or(path)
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

fn load(path: &Path) -> Result<Option<Manifest>> {
    match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => manifest::read(BufReader::new(file?)).map(Some),
    }
}
