//! Packing what has changed in a local folder.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufWriter;
use std::path::PathBuf;

use anyhow::Result;

use super::apply::is_conflict_copy;
use super::{Local, Memory, Report};
use crate::workspace::archive;
use crate::workspace::tree::Sight;

/// Unset if nothing has. `pending` are those that the session has changed, and this folder has not taken.
pub(super) fn pack(
    local: &mut Local,
    memory: &mut Memory,
    pending: &BTreeSet<PathBuf>,
    report: &mut Report,
) -> Result<Option<File>> {
    let (file, mut is_needed) = (tempfile::tempfile()?, false);
    let mut archive = archive::Writer::new(BufWriter::new(&file));
    let mut may_send = |path: &PathBuf| {
        report.remarks.extend(pending.get(path).map(|path| {
            format!("{path:?} was not uploaded, since the session has its own change to it")
        }));
        is_needed |= !pending.contains(path);
        !pending.contains(path)
    };
    let mut is_ignored = local.tree.ignored();
    for path in Vec::from_iter(memory.agreed.keys().cloned()) {
        if local.tree.open_leaf(&path)?.is_none() && !is_ignored(&path) && may_send(&path) {
            archive.add_deletion(&path)?;
            memory.agreed.remove(&path);
        }
    }
    for found in local.tree.walk(Sight::UnignoredHere) {
        let (path, _) = found?;
        if !is_conflict_copy(&path)
            && !memory.withholds(&local.tree.root.join(&path))
            && let Some((node, hash)) = local.look(&path)?
            && memory.agreed.get(&path) != Some(&hash)
            && may_send(&path)
        {
            archive.add(&path, &node)?;
            memory.agreed.insert(path, hash);
        }
    }
    archive.finish()?;
    Ok(is_needed.then_some(file))
}
