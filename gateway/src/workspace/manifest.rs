//! A manifest names files with their hashes, so that only those that differ from it need be sent. Each
//! record is a hash, a space, a path and a NUL.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io::{self, BufRead, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aws_lc_rs::digest::SHA256;

use super::archive;
use super::blob::Blob;
use super::tree::{Sight, Tree, confined};

pub(crate) type Manifest = BTreeMap<PathBuf, String>;

/// Of its mode, as in `100644`, a NUL, and its content.
pub(crate) fn hash(blob: Blob) -> io::Result<String> {
    blob.hash(&SHA256, &format!("{:o}\0", blob.mode))
}

pub(crate) fn read(input: impl BufRead) -> Result<Manifest> {
    let record = |record: io::Result<Vec<u8>>| {
        let record = record?;
        let space = record
            .iter()
            .position(|byte| *byte == b' ')
            .context("a record of the manifest has no path")?;
        let path = confined(Path::new(OsStr::from_bytes(&record[space + 1..])))?;
        Ok((path, String::from_utf8_lossy(&record[..space]).into()))
    };
    input.split(0).map(record).collect()
}

pub(crate) fn write(mut out: impl Write, manifest: &Manifest) -> io::Result<()> {
    for (path, hash) in manifest {
        [hash.as_bytes(), b" ", path.as_os_str().as_bytes(), b"\0"]
            .iter()
            .try_for_each(|part| out.write_all(part))?;
    }
    out.flush()
}

/// Deletions come first, since a file may have taken a folder's place. A file that the manifest has is
/// compared even if it is ignored by now, or it would pass for deleted.
pub(super) fn pack_changes(tree: &mut Tree, known: &Manifest, out: impl Write) -> Result<()> {
    let (mut archive, mut changed) = (archive::Writer::new(out), Vec::new());
    for (path, old) in known {
        match tree.open_leaf(path)? {
            Some(node) if hash(node.blob())? == *old => {}
            Some(_) => changed.push(Ok(path.clone())),
            None => archive.add_deletion(path)?,
        }
    }
    let all = tree.walk(Sight::Unignored).map(|found| found.map(|(path, _)| path));
    for path in changed
        .into_iter()
        .chain(all.filter(|path| !path.as_ref().is_ok_and(|path| known.contains_key(path))))
    {
        let path = path?;
        if let Some(node) = tree.open_leaf(&path)? {
            archive.add(&path, &node)?;
        }
    }
    archive.finish()
}
