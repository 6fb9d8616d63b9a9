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

fn parts(is_home_only: bool) -> &'static [(&'static str, &'static str)] {
    &PARTS[..if is_home_only { 1 } else { 2 }]
}

/// Writes nothing if the files still have the stamp `known`. Returns their stamp and their size.
pub(super) fn save(out: impl Write, known: &str, is_home_only: bool) -> Result<(String, u64)> {
    let (stamp, size) =
        survey(parts(is_home_only).iter().map(|(_, place)| place.into()).collect())?;
    if stamp == known {
        return Ok((stamp, size));
    }
    // A change that the stamp cannot show must be in the archive.
    std::thread::sleep(TICK);
    let mut packed = zstd::Encoder::new(out, 1)?;
    packed.include_checksum(true)?;
    let mut archive = archive::Writer::new(BufWriter::with_capacity(BUFFER, &mut packed));
    for (name, place) in parts(is_home_only) {
        let mut tree = Tree::open(Path::new(place))?;
        for found in tree.walk(Sight::Whole) {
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
fn survey(mut folders: Vec<PathBuf>) -> io::Result<(String, u64)> {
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
        for (path, about) in
            entries.flatten().filter_map(|entry| Some((entry.path(), entry.metadata().ok()?)))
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

pub(super) fn restore(input: impl BufRead, is_home_only: bool) -> Result<()> {
    let trees =
        parts(is_home_only).iter().map(|(name, place)| Ok((name, Tree::open(Path::new(place))?)));
    let mut trees = trees.collect::<Result<Vec<_>>>()?;
    archive::read(
        BufReader::with_capacity(BUFFER, zstd::Decoder::with_buffer(input)?),
        u64::MAX,
        |path, item: Item, _| {
            let found = trees
                .iter_mut()
                .find_map(|(name, tree)| Some((tree, path.strip_prefix(name).ok()?)));
            found.map_or(Ok(()), |(tree, path)| upload::stage(tree, path, item))
        },
    )
}
