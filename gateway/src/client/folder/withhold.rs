//! Keeping back the files that an agent's change uncovers. Or it could have a secret sent to it, by
//! taking that out of `.gitignore`, or by anything else that changes which rules apply.

use std::path::Path;

use anyhow::Result;

use super::apply::is_conflict_copy;
use super::{Memory, Report};
use crate::workspace::manifest::Manifest;
use crate::workspace::tree::{Sight, Tree};

/// Notes what is not ignored, before the first change. A command that is killed leaves that to the next.
pub(super) fn prepare(tree: &Tree, memory: &mut Memory) -> Result<()> {
    if memory.visible.is_none() {
        let mut visible = Manifest::new();
        for found in tree.walk(Sight::UnignoredHere) {
            visible.extend(found?.0.ancestors().map(|path| (path.into(), String::new())));
        }
        memory.visible = Some(visible);
        memory.save()?;
    }
    Ok(())
}

/// A folder in which nothing was to be seen is withheld whole, with what is put into it later.
pub(super) fn settle(tree: &Tree, memory: &mut Memory, report: &mut Report) -> Result<()> {
    let Some(known) = &mut memory.visible else { return Ok(()) };
    known.extend(
        report
            .applied
            .iter()
            .flat_map(|path| path.ancestors())
            .map(|path| (path.into(), String::new())),
    );
    let mut uncovered = Manifest::new();
    for found in tree.walk(Sight::UnignoredHere) {
        let (path, _) = found?;
        let top = path
            .ancestors()
            .take_while(|path| *path != Path::new("") && !known.contains_key(*path))
            .last();
        uncovered.extend(
            top.filter(|_| !is_conflict_copy(&path))
                .map(|top| (tree.root.join(top), String::new())),
        );
    }
    if let Some(first) = uncovered.keys().next() {
        let (count, list) = (uncovered.len(), memory.withheld_file.display());
        report.remarks.push(format!("the agent's change uncovers {count} of your ignored files, such as {first:?}; they stay here until you remove {list}"));
    }
    memory.withhold(uncovered.keys())?;
    memory.visible = None;
    Ok(())
}
