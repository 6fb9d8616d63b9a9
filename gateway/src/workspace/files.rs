//! Reading, listing, writing and removing single files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::path::{Path, PathBuf};

use acpgate_runtime::{HOME, Page};
use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::tree::{self, Tree, UNFINISHED, confined, failed};

#[derive(Deserialize, Serialize, JsonSchema)]
pub(crate) struct FileEntry {
    name: String,
    #[serde(rename = "type")]
    kind: FileKind,
    size: u64,
}

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum FileKind {
    File,
    Directory,
    Link,
    Other,
}

/// Reading follows links, as long as they end in the workspace.
fn resolve(tree: &Tree, path: &Path) -> Result<PathBuf> {
    let found =
        tree.root.join(confined(path)?).canonicalize().map_err(|error| failed(error, path))?;
    ensure!(found.starts_with(&tree.root), "{path:?} leads out of the workspace");
    Ok(found)
}

pub(super) fn read(tree: &Tree, path: &Path, out: &mut impl Write) -> Result<()> {
    let found = resolve(tree, path)?;
    ensure!(!found.is_dir(), io::Error::from(ErrorKind::IsADirectory));
    ensure!(found.is_file(), "{path:?} is neither a file nor a folder");
    File::open(found)
        .and_then(|mut file| io::copy(&mut file, out))
        .map(drop)
        .map_err(|error| failed(error, path))
}

pub(super) fn list(tree: &Tree, path: &Path, after: &str, limit: usize) -> Result<Page<FileEntry>> {
    let mut first = BTreeMap::new();
    for entry in fs::read_dir(resolve(tree, path)?)? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        if *name > *after && !name.starts_with(UNFINISHED) {
            first.insert(name, entry);
        }
        if first.len() > limit + 1 {
            first.pop_last();
        }
    }
    let found = first.into_iter().filter_map(|(name, entry)| {
        let about = entry.metadata().ok()?;
        let kind = match about.file_type() {
            kind if kind.is_file() => FileKind::File,
            kind if kind.is_dir() => FileKind::Directory,
            kind if kind.is_symlink() => FileKind::Link,
            _ => FileKind::Other,
        };
        Some((name.clone(), FileEntry { name, kind, size: about.len() }))
    });
    Ok(Page::of(found.collect(), limit, None))
}

/// A file keeps its permissions. A link is replaced, and not followed.
pub(super) fn write(tree: &mut Tree, path: &Path, mut content: impl Read) -> Result<()> {
    let path = confined(path)?;
    // An upload that is cut is killed, and must leave nothing in the workspace.
    let mut whole = tempfile::tempfile_in(HOME)?;
    io::copy(&mut content, &mut whole).and_then(|_| whole.rewind())?;
    let old = tree.open_leaf(&path)?.filter(|node| matches!(node.body, tree::Body::File(_)));
    let mode = old.map_or(0o666, |node| node.permissions());
    tree.replace(&path, |folder, name| {
        io::copy(&mut whole, &mut tree::create(folder, name, mode)?).map(drop)
    })
}

/// A folder goes with all that is in it.
pub(super) fn remove(tree: &mut Tree, path: &Path) -> Result<()> {
    let path = confined(path)?;
    tree.stat(&path)?.ok_or_else(|| failed(ErrorKind::NotFound, &path))?;
    let place = tree.root.join(&path);
    let is_folder = fs::symlink_metadata(&place)?.is_dir();
    if is_folder { fs::remove_dir_all(place) } else { fs::remove_file(place) }
        .map_err(|error| failed(error, &path))
}
