//! The data folder, and the keys that the first use of it generates.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secrecy::SecretString;

use crate::config::read_text;

const KEY_BYTES: usize = 32;

pub(crate) struct DataDir(PathBuf);

impl DataDir {
    /// Makes the folder if it is missing, and closes it to other users.
    pub(crate) fn open(path: PathBuf) -> Result<Self> {
        fs::create_dir_all(&path)
            .and_then(|()| fs::set_permissions(&path, Permissions::from_mode(0o700)))
            .with_context(|| format!("cannot set up the data folder {}", path.display()))?;
        Ok(Self(path))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.0
    }

    /// Signs tokens. Replacing it ends them all, and loses nothing else.
    pub(crate) fn token_key(&self) -> Result<SecretString> {
        self.key("token.key")
    }

    /// Encrypts the setup of stored sessions.
    pub(crate) fn store_key(&self) -> Result<SecretString> {
        self.key("store.key")
    }

    fn key(&self, name: &str) -> Result<SecretString> {
        let path = self.0.join(name);
        if !path.exists() {
            self.generate(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        let text = read_text(&path)?;
        ensure!(
            text.trim().len() >= KEY_BYTES,
            "{} must hold at least {KEY_BYTES} characters",
            path.display()
        );
        Ok(text.trim().into())
    }

    /// The file appears whole, with mode 0600. If two commands race, both use the winner's.
    fn generate(&self, path: &Path) -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
        writeln!(file, "{}", hex::encode(rand::random::<[u8; KEY_BYTES]>()))?;
        file.as_file().sync_all()?;
        match file.persist_noclobber(path) {
            Err(lost) if lost.error.kind() != ErrorKind::AlreadyExists => Err(lost.error),
            _ => fs::File::open(&self.0)?.sync_all(),
        }
    }
}
