//! A copy of the workspace as it was at its start, to compare with. It needs no git, and leaves the
//! workspace's own repository alone.
//!
//! `base.data` has the contents, one after another. For each, in the order of their paths, `base.index`
//! has its stamp, size, mode and the length of its path, in 16, 8, 4 and 4 bytes, and then the path.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, ErrorKind, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};

use super::BUFFER;
use super::blob::Blob;
use super::tree::{Sight, Tree, stamp};

const DATA: &str = "base.data";
const INDEX: &str = "base.index";
/// File systems note times in ticks of up to this length.
pub(super) const TICK: Duration = Duration::from_millis(10);

/// Unset for a workspace that began empty.
pub(super) struct Base(Option<(BufReader<File>, File)>);

struct Entry {
    stamp: u128,
    size: u64,
    mode: u32,
    path: PathBuf,
}

impl Base {
    pub(super) fn mark(tree: &mut Tree, folder: &Path) -> Result<()> {
        let draft = |name| {
            let path = folder.join(name).with_added_extension("new");
            File::create(&path).map(|file| (BufWriter::with_capacity(BUFFER, file), path))
        };
        let ((mut data, new_data), (mut index, new_index)) = (draft(DATA)?, draft(INDEX)?);
        let mut latest = 0;
        for found in tree.walk(Sight::Files) {
            let (path, kind) = found?;
            let Some(node) = tree.open_as(&path, kind)? else { continue };
            let (mut blob, path, stamp) =
                (node.blob(), path.as_os_str().as_bytes(), stamp(&node.stat));
            let fields = [
                &stamp.to_le_bytes()[..],
                &blob.size.to_le_bytes(),
                &blob.mode.to_le_bytes(),
                &(path.len() as u32).to_le_bytes(),
                path,
            ];
            fields.iter().try_for_each(|field| index.write_all(field))?;
            io::copy(&mut blob, &mut data)?;
            latest = latest.max(stamp as u64);
        }
        data.flush().and(index.flush())?;
        fs::rename(new_data, folder.join(DATA)).and(fs::rename(new_index, folder.join(INDEX)))?;
        // Whatever changes a file from now on must change its stamp.
        let now = std::time::SystemTime::UNIX_EPOCH.elapsed()?;
        std::thread::sleep(TICK.saturating_sub(now.saturating_sub(Duration::from_nanos(latest))));
        Ok(())
    }

    pub(super) fn open(folder: &Path) -> Result<Self> {
        match File::open(folder.join(INDEX)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self(None)),
            index => Ok(Self(Some((
                BufReader::with_capacity(BUFFER, index?),
                File::open(folder.join(DATA))?,
            )))),
        }
    }

    /// Gives `each` the old and the new of all that may differ. A new file that is ignored does not count.
    pub(super) fn compare(
        self,
        tree: &mut Tree,
        mut each: impl FnMut(&Path, Option<Blob>, Option<Blob>) -> Result<()>,
    ) -> Result<()> {
        let (mut index, data) = self.0.unzip();
        let mut next_old = || {
            index
                .as_mut()
                .map_or(Ok(None), Entry::read)
                .context("the copy of the workspace's start is damaged")
        };
        let mut walk = tree.walk(Sight::Unignored).map(|found| found.map(|(path, _)| path));
        let (mut old, mut new, mut at) = (next_old()?, walk.next().transpose()?, 0);
        loop {
            let Some(entry) = old.take_if(|old| {
                new.as_ref().is_none_or(|new| old.path.as_os_str() == new || old.path < *new)
            }) else {
                let Some(path) = new else { return Ok(()) };
                each(&path, None, tree.open_leaf(&path)?.as_ref().map(|node| node.blob()))?;
                new = walk.next().transpose()?;
                continue;
            };
            if tree.stat(&entry.path)?.is_none_or(|stat| stamp(&stat) != entry.stamp) {
                let before =
                    data.as_ref().map(|data| Blob::within(data, at, entry.size, entry.mode));
                each(
                    &entry.path,
                    before,
                    tree.open_leaf(&entry.path)?.as_ref().map(|node| node.blob()),
                )?;
            }
            if new.as_ref().is_some_and(|new| entry.path.as_os_str() == new) {
                new = walk.next().transpose()?;
            }
            (old, at) = (next_old()?, at + entry.size);
        }
    }
}

impl Entry {
    fn read(index: &mut impl BufRead) -> io::Result<Option<Self>> {
        fn field<const N: usize>(index: &mut impl Read) -> io::Result<[u8; N]> {
            let mut bytes = [0; N];
            index.read_exact(&mut bytes).map(|()| bytes)
        }
        if index.fill_buf()?.is_empty() {
            return Ok(None);
        }
        let (stamp, size) = (u128::from_le_bytes(field(index)?), u64::from_le_bytes(field(index)?));
        let (mode, length) = (u32::from_le_bytes(field(index)?), u32::from_le_bytes(field(index)?));
        let mut path = vec![0; length.min(u16::MAX.into()) as usize];
        index.read_exact(&mut path)?;
        Ok(Some(Self { stamp, size, mode, path: OsString::from_vec(path).into() }))
    }
}
