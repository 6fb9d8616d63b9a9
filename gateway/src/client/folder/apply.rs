//! Bringing a session's changes into a local folder. They are an agent's, and so are not trusted.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufReader, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::{Local, MAX_CHANGES, Memory, Report, withhold};
use crate::workspace::CONFLICT;
use crate::workspace::archive::{self, Item};
use crate::workspace::blob::Blob;
use crate::workspace::manifest;
use crate::workspace::tree::{self, Body, Node, is_git};

pub(super) fn is_conflict_copy(path: &Path) -> bool {
    let is_marked = |step: &OsStr| {
        Path::new(step)
            .extension()
            .is_some_and(|extension| extension.as_bytes().starts_with(CONFLICT.as_bytes()))
    };
    path.iter().any(is_marked)
}

/// Returns the paths whose changes it has not taken, which without `writes` is all that are news here.
pub(super) fn changes(
    local: &mut Local,
    memory: &mut Memory,
    mut changes: File,
    writes: bool,
    report: &mut Report,
) -> Result<BTreeSet<PathBuf>> {
    let is_ignored = Box::new(local.tree.ignored());
    let mut work = Work { local, memory, report, writes, pending: BTreeSet::new(), is_ignored };
    let mut scratch = tempfile::tempfile()?;
    changes.rewind()?;
    let read = archive::read(BufReader::new(changes), MAX_CHANGES, |path, item, _| {
        let taken = match item {
            Item::File { permissions, content, .. } => {
                scratch.rewind()?;
                let size = io::copy(content, &mut scratch)?;
                work.take(
                    path,
                    Some(Blob::within(&scratch, 0, size, Blob::mode_of_file(permissions))),
                )
            }
            Item::Link(target) => work.take(path, Some(Blob::link(&target))),
            Item::Deletion => work.take(path, None),
            Item::Folder | Item::HardLink(_) => bail!("{path:?} is not a change"),
        };
        if let Err(error) = taken {
            work.report.remarks.push(format!("{path:?} was left as it is: {error:#}"));
            work.pending.insert(path.into());
        }
        Ok(())
    });
    withhold::settle(&work.local.tree, work.memory, work.report).and(read).map(|()| work.pending)
}

struct Work<'a> {
    local: &'a mut Local,
    memory: &'a mut Memory,
    report: &'a mut Report,
    writes: bool,
    pending: BTreeSet<PathBuf>,
    is_ignored: Box<dyn FnMut(&Path) -> bool>,
}

impl Work<'_> {
    fn take(&mut self, path: &Path, new: Option<Blob>) -> Result<()> {
        ensure!(!path.iter().any(is_git), "it is git's own");
        let (theirs, (node, ours)) =
            (new.map(manifest::hash).transpose()?, self.local.look(path)?.unzip());
        let is_unchanged = ours.as_ref() == self.memory.agreed.get(path);
        if ours == theirs || ((self.is_ignored)(path) && !(is_unchanged && ours.is_some())) {
            // Both have made the same change, or it is to a file that this folder keeps to itself.
        } else if !self.writes {
            self.pending.insert(path.into());
            return Ok(());
        } else if is_unchanged {
            withhold::prepare(&self.local.tree, self.memory)?;
            match new {
                Some(blob) => self.write(path, blob, node.as_ref())?,
                None => self.local.tree.remove(path)?,
            }
            self.report.applied.push(path.into());
        } else if let Some(blob) = new {
            let copy = self.free_name(path)?;
            self.write(&copy, blob, node.as_ref())?;
            self.report.remarks.push(format!(
                "{path:?} has changed here too, so the agent's version is in {copy:?}"
            ));
        } else {
            self.report.remarks.push(format!(
                "{path:?} has changed here, so it is kept although the agent removed it"
            ));
        }
        match theirs {
            Some(hash) => self.memory.agreed.insert(path.into(), hash),
            None => self.memory.agreed.remove(path),
        };
        Ok(())
    }

    fn free_name(&mut self, path: &Path) -> Result<PathBuf> {
        let (mut copy, mut number) = (path.with_added_extension(CONFLICT), 1);
        while self.local.tree.stat(&copy)?.is_some() {
            number += 1;
            copy = path.with_added_extension(format!("{CONFLICT}-{number}"));
        }
        Ok(copy)
    }

    /// A file keeps who may read it.
    fn write(&mut self, path: &Path, mut blob: Blob, old: Option<&Node>) -> Result<()> {
        if blob.mode == Blob::LINK {
            let target = PathBuf::from(io::read_to_string(blob)?);
            ensure!(stays_inside(path, &target), "it would be a link that leads out of the folder");
            return self
                .local
                .tree
                .replace(path, |folder, name| Ok(rustix::fs::symlinkat(&target, folder, name)?));
        }
        let plain = old
            .filter(|old| matches!(old.body, Body::File(_)))
            .map_or(0o666, |old| old.permissions() & 0o666);
        let mode = if blob.mode == Blob::RUNNABLE { plain | (plain & 0o444) >> 2 } else { plain };
        self.local.tree.replace(path, |folder, name| {
            io::copy(&mut blob, &mut tree::create(folder, name, mode)?).map(drop)
        })
    }
}

/// A `..` after a name could climb out of wherever a link of that name leads, so none is allowed.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let steps = Vec::from_iter(target.components().filter(|step| *step != Component::CurDir));
    let climbs = steps.iter().take_while(|step| **step == Component::ParentDir).count();
    let is_plain = |step: &Component| matches!(step, Component::Normal(name) if !is_git(name));
    climbs < link.components().count() && steps[climbs..].iter().all(is_plain)
}
