//! Laying an archive over a workspace. It is unpacked aside first, so one that is refused leaves nothing.

use std::fs;
use std::io::{self, BufRead, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, symlinkat, unlinkat};

use super::archive::{self, Item};
use super::tree::{self, Tree, UNFINISHED, failed};
use super::{BUFFER, CONFLICT};

/// With `is_sync` it may hold deletions, and what is in its way is moved aside.
pub(super) fn unpack(
    tree: &mut Tree,
    input: impl BufRead,
    limit: u64,
    is_sync: bool,
) -> Result<()> {
    let now = SystemTime::now();
    let prefix = format!("{UNFINISHED}upload-");
    // An upload that was cut has been killed.
    for entry in fs::read_dir(&tree.root)?.flatten() {
        if entry.file_name().as_bytes().starts_with(prefix.as_bytes()) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    let aside = tempfile::Builder::new().prefix(&prefix).tempdir_in(&tree.root)?;
    // If it is left behind, the agent's git must not take it in.
    fs::write(aside.path().join(".gitignore"), "*\n")?;
    let stage_root = aside.path().join("files");
    fs::create_dir(&stage_root)?;
    let (mut staged, mut deleted) = (Tree::open(&stage_root)?, Vec::new());
    archive::read(input, limit, |path, item, room| match item {
        Item::Deletion => {
            ensure!(is_sync, "{path:?} is neither a file, a folder nor a link");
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
                    stage_root.join(&first),
                    folder,
                    name,
                    AtFlags::empty(),
                )?)
            })
        }
        // A build in the sandbox must not take an edit for older than what it has made.
        Item::File { permissions, content, .. } if is_sync => {
            stage(&mut staged, path, Item::File { permissions, content, modified: now })
        }
        item => stage(&mut staged, path, item),
    })?;

    for path in deleted {
        if tree.open_leaf(&path)?.is_some() {
            tree.remove(&path)?;
        }
    }
    if !is_sync {
        merge(&stage_root, &tree.root, &mut |_, to, is_blocked| match is_blocked {
            true if to.is_symlink() || !to.is_dir() => {
                bail!("{to:?} is a link or a file, where the archive has a folder")
            }
            true => bail!("{to:?} is a folder, where the archive has a link or a file"),
            false => Ok(()),
        })?;
    }
    merge(&stage_root, &tree.root, &mut |from, to, is_blocked| {
        let aside = to.with_added_extension(format!("{CONFLICT}-{:08x}", rand::random::<u32>()));
        let cleared = if is_blocked { fs::rename(to, aside) } else { Ok(()) };
        cleared.and_then(|()| fs::rename(from, to)).map_err(|error| failed(error, to))
    })
}

pub(super) fn stage(staged: &mut Tree, path: &Path, item: Item) -> Result<()> {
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
                file.set_modified(modified)
            });
            written.map_err(|error| failed(error, path))
        }
        Item::Link(target) => {
            staged.replace(path, |folder, name| Ok(symlinkat(&target, folder, name)?))
        }
        _ => staged.make_way(&path.join("-")).map(drop),
    }
}

/// Calls `shift` for each thing in `from` that goes to `to` whole, saying whether one of the other kind is there.
fn merge(
    from: &Path,
    to: &Path,
    shift: &mut impl FnMut(&Path, &Path, bool) -> Result<()>,
) -> Result<()> {
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let place = to.join(entry.file_name());
        match (
            entry.file_type()?.is_dir(),
            fs::symlink_metadata(&place).ok().map(|there| there.is_dir()),
        ) {
            (true, Some(true)) => merge(&entry.path(), &place, shift)?,
            (is_folder, there) => shift(&entry.path(), &place, there == Some(!is_folder))?,
        }
    }
    Ok(())
}
