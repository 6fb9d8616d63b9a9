//! Laying an archive over a workspace. It is unpacked aside first, so one that is refused leaves nothing.

use std::fs::{self, FileTimes};
use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, symlinkat, unlinkat};

use super::BUFFER;
use super::archive::{self, Item};
use super::tree::{self, Tree, UNFINISHED, failed};

pub(super) fn unpack(
    tree: &mut Tree,
    input: impl BufRead,
    limit: u64,
    may_delete: bool,
) -> Result<()> {
    let prefix = format!("{UNFINISHED}upload-");
    // An upload that was cut has been killed.
    for entry in fs::read_dir(&tree.root)?.flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    let aside = tempfile::Builder::new().prefix(&prefix).tempdir_in(&tree.root)?;
    let (mut staged, mut deleted) = (Tree::open(aside.path())?, Vec::new());
    archive::read(input, limit, |path, item, room| match item {
        Item::Deletion => {
            ensure!(may_delete, "{path:?} is neither a file, a folder nor a link");
            deleted.push(path.to_owned());
            Ok(())
        }
        Item::HardLink(first) => {
            let node = staged.open_leaf(&first)?.with_context(|| {
                format!("{path:?} is a link to a file that is not in the archive")
            })?;
            room.take(node.blob().size)?;
            if first == path {
                return Ok(());
            }
            staged.replace(path, |folder, name| {
                Ok(rustix::fs::linkat(
                    rustix::fs::CWD,
                    aside.path().join(&first),
                    folder,
                    name,
                    AtFlags::empty(),
                )?)
            })
        }
        item => stage(&mut staged, path, item),
    })?;

    for path in deleted {
        if tree.open_leaf(&path)?.is_some() {
            tree.remove(&path)?;
        }
    }
    merge(aside.path(), &tree.root, &mut |_, _| Ok(()))?;
    merge(aside.path(), &tree.root, &mut |from, to| fs::rename(from, to))
}

fn stage(staged: &mut Tree, path: &Path, item: Item) -> Result<()> {
    match item {
        Item::File { permissions, modified, content } => {
            let (folder, name) = staged.make_way(path)?;
            let create = || tree::create(folder, name, permissions | 0o600);
            // Of two entries with one name, the later counts.
            let file = create().or_else(|error| {
                unlinkat(folder, name, AtFlags::empty()).map_or(Err(error), |()| create())
            });
            let written = file.and_then(|file| {
                let mut out = BufWriter::with_capacity(BUFFER, &file);
                io::copy(content, &mut out).and_then(|_| out.flush())?;
                let modified = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(modified));
                file.set_times(
                    FileTimes::new().set_modified(modified.unwrap_or(SystemTime::UNIX_EPOCH)),
                )
            });
            written.map_err(|error| failed(error, path))
        }
        Item::Link(target) => {
            staged.replace(path, |folder, name| Ok(symlinkat(&target, folder, name)?))
        }
        _ => staged.make_way(&path.join("-")).map(drop),
    }
}

/// Calls `shift` for each thing in `from` that can take its place in `to` whole.
fn merge(
    from: &Path,
    to: &Path,
    shift: &mut impl FnMut(&Path, &Path) -> io::Result<()>,
) -> Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let place = to.join(entry.file_name());
        match (
            entry.file_type()?.is_dir(),
            fs::symlink_metadata(&place).ok().map(|there| there.is_dir()),
        ) {
            (true, Some(true)) => merge(&entry.path(), &place, shift)?,
            (true, Some(false)) => {
                bail!("{place:?} is a link or a file, where the archive has a folder")
            }
            (false, Some(true)) => {
                bail!("{place:?} is a folder, where the archive has a link or a file")
            }
            _ => shift(&entry.path(), &place).map_err(|error| failed(error, &place))?,
        }
    }
    Ok(())
}
