//! A session's files: its workspace and its home. No link in them is ever followed.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, chown};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cap_std::ambient_authority;
use cap_std::fs::{Dir, MetadataExt, Permissions, PermissionsExt};
use tokio::sync::{Mutex, OwnedMutexGuard};

use super::backend::User;
use super::blocking;
use crate::id::FolderId;
use crate::{Context, Reason, Result};

/// A file of this name marks a folder that no session owns. Only such a folder is ever erased, so
/// a lost or mistaken store costs nobody their files.
const UNOWNED: &str = "unowned";
/// Each level of a walk holds two descriptors.
const MAX_DEPTH: usize = 256;

#[derive(Clone, Debug)]
pub(crate) struct Folder {
    pub(crate) id: FolderId,
    path: Arc<Path>,
    /// Held by the sandbox that has the folder mounted.
    occupant: Arc<Mutex<()>>,
}

/// Where a session that has slept has its files.
#[derive(Clone)]
pub(crate) enum Files {
    Here(Folder),
    Saved(Arc<crate::cluster::Lease>),
}

impl Folder {
    pub(super) fn new(parent: &Path, id: FolderId) -> Self {
        Self { id, path: parent.join(id.to_string()).into(), occupant: Arc::default() }
    }

    pub(super) fn workspace(&self) -> PathBuf {
        self.path.join("workspace")
    }

    pub(super) fn home(&self) -> PathBuf {
        self.path.join("home")
    }

    /// Waits until no sandbox has the folder.
    pub(super) async fn occupy(&self) -> OwnedMutexGuard<()> {
        self.occupant.clone().lock_owned().await
    }

    /// Makes what is missing.
    pub(super) fn create(&self, user: User) -> io::Result<()> {
        [self.workspace(), self.home()].iter().try_for_each(|path| {
            DirBuilder::new().recursive(true).mode(0o700).create(path)?;
            chown(path, Some(user.uid), Some(user.gid))
        })
    }

    /// Gives the folder to a session.
    pub(crate) fn keep(&self) -> Result<()> {
        fs::remove_file(self.path.join(UNOWNED))
            .or_fail(Reason::StoreFailed, "the workspace cannot be kept")
    }

    /// Lets the folder be erased, now or by a later gateway.
    pub(crate) fn disown(&self) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        fs::write(self.path.join(UNOWNED), "")
    }

    /// Erases the folder if no session owns it, once no sandbox has it.
    pub(crate) async fn erase_if_unowned(&self) {
        if !self.path.join(UNOWNED).exists() {
            return;
        }
        let _alone = self.occupy().await;
        let folder = self.clone();
        let erase = move || {
            remove_folders_in(&Dir::open_ambient_dir(&folder.path, ambient_authority())?)?;
            fs::remove_dir_all(&folder.path)
        };
        if let Err(error) = blocking(erase).await
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::error!(folder = %self.id, %error, "a folder could not be erased");
        }
    }

    /// The disk space that the folder takes.
    pub(crate) async fn size(&self) -> io::Result<u64> {
        let folder = self.clone();
        blocking(move || folder.measure()).await
    }

    fn measure(&self) -> io::Result<u64> {
        let root = Dir::open_ambient_dir(&self.path, ambient_authority())?;
        let mut levels = vec![(root.entries()?, root)];
        let mut blocks = 0;
        while let Some((entries, parent)) = levels.last_mut() {
            let Some(Ok(entry)) = entries.next() else {
                levels.pop();
                continue;
            };
            // The agent may be removing things meanwhile.
            let Ok(metadata) = entry.metadata() else { continue };
            if !metadata.is_dir() {
                blocks += metadata.blocks().div_ceil(metadata.nlink().max(1));
                continue;
            }
            blocks += metadata.blocks();
            if metadata.mode() & 0o500 != 0o500 {
                let readable = Permissions::from_mode(metadata.mode() | 0o500);
                parent.set_permissions(entry.file_name(), readable).ok();
            }
            if let Ok(dir) = entry.open_dir() {
                levels.push((dir.entries()?, dir));
            }
            if levels.len() > MAX_DEPTH {
                return Err(io::Error::new(
                    io::ErrorKind::QuotaExceeded,
                    "folders are nested too deeply",
                ));
            }
        }
        Ok(blocks * 512)
    }
}

/// An agent can nest folders deeper than any stack, so each is moved up into `root` and emptied there.
fn remove_folders_in(root: &Dir) -> io::Result<()> {
    let (mut due, mut moved) = (Vec::new(), 0u64);
    for entry in root.entries()? {
        let entry = entry?;
        due.extend(entry.file_type()?.is_dir().then(|| entry.file_name()));
    }
    // An agent can make folders that their owner may not change, as Go's module cache does.
    let unlock =
        |parent: &Dir, name: &OsStr| parent.set_permissions(name, Permissions::from_mode(0o700));
    let batch = FolderId::random();
    while let Some(name) = due.pop() {
        unlock(root, &name)?;
        let dir = root.open_dir(&name)?;
        for entry in dir.entries()? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                moved += 1;
                let new_name = format!("{batch}-{moved}");
                unlock(&dir, &entry.file_name())?;
                dir.rename(entry.file_name(), root, &new_name)?;
                due.push(new_name.into());
            } else {
                entry.remove_file()?;
            }
        }
        root.remove_dir(name)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    fn folder(parent: &Path) -> Folder {
        let folder = Folder::new(parent, FolderId::random());
        folder.disown().unwrap();
        folder.create(User::for_sandboxes()).unwrap();
        folder
    }

    #[tokio::test]
    async fn measuring_and_erasing_enter_closed_folders_and_follow_no_link() {
        let dir = tempfile::tempdir().unwrap();
        let (folder, outside) = (folder(dir.path()), dir.path().join("outside"));
        let closed = folder.workspace().join("closed");
        for (path, size) in [(&outside, 8 << 20), (&closed, 1 << 20)] {
            fs::create_dir(path).unwrap();
            fs::write(path.join("file"), vec![1; size]).unwrap();
        }
        symlink(&outside, folder.home().join("link")).unwrap();
        fs::set_permissions(&closed, fs::Permissions::from_mode(0o000)).unwrap();

        assert_eq!(folder.size().await.unwrap() >> 20, 1);
        folder.erase_if_unowned().await;
        assert!(!folder.path.exists());
        assert!(outside.join("file").exists());
    }

    #[tokio::test]
    async fn folders_nested_deeper_than_a_stack_are_erased() {
        let dir = tempfile::tempdir().unwrap();
        let folder = folder(dir.path());
        let mut level = Dir::open_ambient_dir(folder.workspace(), ambient_authority()).unwrap();
        for _ in 0..15_000 {
            level.create_dir("d").unwrap();
            level = level.open_dir("d").unwrap();
        }
        assert_eq!(folder.size().await.unwrap_err().kind(), io::ErrorKind::QuotaExceeded);
        folder.erase_if_unowned().await;
        assert!(!folder.path.exists());
    }

    #[tokio::test]
    async fn a_kept_folder_is_not_erased() {
        let dir = tempfile::tempdir().unwrap();
        let folder = folder(dir.path());
        folder.keep().unwrap();
        folder.erase_if_unowned().await;
        assert!(folder.workspace().exists());
    }
}
