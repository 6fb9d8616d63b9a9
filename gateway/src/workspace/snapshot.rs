//! A session's home and workspace as one archive, compressed with Zstandard.

use std::fs::{self, Permissions};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use acpgate_runtime::{HOME, WORKSPACE};
use anyhow::Result;
use aws_lc_rs::digest::{Context, SHA256};

use super::archive::{self, Item};
use super::base::TICK;
use super::tree::{Sight, Tree};
use super::{BUFFER, upload};

/// Their names in the archive, and their places.
const PARTS: [(&str, &str); 2] = [("home", HOME), ("workspace", WORKSPACE)];

/// What lies in `mounts` is not the session's, and is neither saved nor restored.
fn is_own(path: &Path, mounts: &[PathBuf]) -> bool {
    !mounts.iter().any(|mount| path.starts_with(mount))
}

fn parts(mounts: &[PathBuf]) -> impl Iterator<Item = (&'static str, &'static Path)> {
    PARTS
        .into_iter()
        .map(|(name, place)| (name, Path::new(place)))
        .filter(|(_, place)| is_own(place, mounts))
}

/// Writes nothing if the files still have the stamp `known`. Returns their stamp and their size.
pub(super) fn save(out: impl Write, known: &str, mounts: &[PathBuf]) -> Result<(String, u64)> {
    let (stamp, size) = survey(mounts)?;
    if stamp == known {
        return Ok((stamp, size));
    }
    // A change that the stamp cannot show must be in the archive.
    std::thread::sleep(TICK);
    let mut packed = zstd::Encoder::new(out, 1)?;
    packed.include_checksum(true)?;
    let mut archive = archive::Writer::new(BufWriter::with_capacity(BUFFER, &mut packed));
    for (name, place) in parts(mounts) {
        let (mut tree, mounts) = (Tree::open(place)?, mounts.to_vec());
        for found in tree.walk_if(Sight::Whole, move |path| is_own(path, &mounts)) {
            let (path, kind) = found?;
            tree.open_as(&path, kind)?
                .map_or(Ok(()), |node| archive.add(&Path::new(name).join(path), &node))?;
        }
    }
    archive.finish()?;
    packed.finish()?;
    Ok((stamp, size))
}

/// It also opens to their owner what an agent has closed, since that could not be saved.
fn survey(mounts: &[PathBuf]) -> io::Result<(String, u64)> {
    let mut folders = Vec::from_iter(parts(mounts).map(|(_, place)| place.to_owned()));
    let (mut hash, mut size) = (Context::new(&SHA256), 0);
    let open = |path: &Path, mode: u32, needed: u32| {
        if mode & needed == needed {
            Ok(())
        } else {
            fs::set_permissions(path, Permissions::from_mode(mode | needed))
        }
    };
    while let Some(folder) = folders.pop() {
        // The agent may be removing things meanwhile.
        let Ok(entries) = fs::metadata(&folder)
            .and_then(|about| open(&folder, about.mode(), 0o500))
            .and_then(|()| fs::read_dir(&folder))
        else {
            continue;
        };
        for (path, about) in entries
            .flatten()
            .filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
            .filter(|(path, _)| is_own(path, mounts))
        {
            hash.update(path.as_os_str().as_bytes());
            hash.update(
                &[about.ino(), about.ctime() as u64, about.ctime_nsec() as u64]
                    .map(u64::to_le_bytes)
                    .concat(),
            );
            size += about.len().max(about.blocks() * 512);
            if about.is_dir() {
                folders.push(path);
            } else if about.is_file() {
                open(&path, about.mode(), 0o400).ok();
            }
        }
    }
    Ok((hex::encode(hash.finish()), size))
}

pub(super) fn restore(input: impl BufRead, mounts: &[PathBuf]) -> Result<()> {
    let trees = parts(mounts).map(|(name, place)| Ok((name, place, Tree::open(place)?)));
    let mut trees = trees.collect::<Result<Vec<_>>>()?;
    let unpacked = BufReader::with_capacity(BUFFER, zstd::Decoder::with_buffer(input)?);
    archive::read(unpacked, u64::MAX, |path, item: Item, _| {
        let found = trees.iter_mut().find_map(|(name, place, tree)| {
            let path = path.strip_prefix(name).ok()?;
            is_own(&place.join(path), mounts).then_some((tree, path))
        });
        found.map_or(Ok(()), |(tree, path)| upload::stage(tree, path, item))
    })
}
