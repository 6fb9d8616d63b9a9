//! Keeping a local folder and a session's workspace alike.
//!
//! What both last agreed on is remembered, by each file's hash. So it is known which side has changed
//! a file, and one that both have changed is overwritten on neither.

mod apply;
mod memory;
mod send;
mod withhold;

use std::collections::HashMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use http::Method;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Handle;

use memory::Memory;
pub(super) use memory::forget;

use super::rest::Rest;
use crate::workspace::manifest;
use crate::workspace::tree::{Node, Tree, stamp};

/// A file that was changed more lately than this could change again under the same stamp.
const SETTLED: Duration = Duration::from_secs(3);
const MAX_CHANGES: u64 = 10 << 30;
const NOT_ALL_APPLIED: u8 = 4;

#[derive(Clone)]
pub(super) struct Folder(Arc<Mutex<(Rest, Local)>>);

struct Local {
    tree: Tree,
    /// With the stamp that each had.
    hashes: HashMap<PathBuf, (u128, String)>,
}

/// Which way changes go.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Way {
    Up,
    Down,
    Both,
}

#[derive(Default)]
pub(super) struct Report {
    /// The files that were written or removed here.
    pub(super) applied: Vec<PathBuf>,
    /// Each tells of a change that was left out.
    pub(super) remarks: Vec<String>,
}

impl Folder {
    pub(super) fn open(path: &Path, rest: Rest) -> Result<Self> {
        Ok(Self(Arc::new((rest, Local { tree: Tree::open(path)?, hashes: HashMap::new() }).into())))
    }

    /// It has a thread of its own, so that a connection beside it stays alive.
    pub(super) async fn sync(&self, session: &str, way: Way) -> Result<Report> {
        let (Self(both), session) = (self.clone(), session.to_owned());
        let work = move || {
            let (rest, local) = &mut *both.lock();
            Handle::current().block_on(sync(rest, local, &session, way))
        };
        tokio::task::spawn_blocking(work).await?
    }
}

async fn sync(rest: &Rest, local: &mut Local, session: &str, way: Way) -> Result<Report> {
    // The folder may have been replaced since the last time.
    local.tree = Tree::open(&local.tree.root)?;
    let mut memory =
        Memory::open(&local.tree.root, session).context("cannot keep the folder's state")?;
    let (known, changes, mut report) =
        (tempfile::tempfile()?, tempfile::tempfile()?, Report::default());
    ensure!(
        way != Way::Down || !memory.is_new,
        "{} has not been uploaded to this session; name that folder with --dir",
        local.tree.root.display()
    );
    manifest::write(BufWriter::new(&known), &memory.agreed)?;
    let fetched = rest
        .copy(
            Method::POST,
            rest.url(&[session, "changes"]),
            Some(&known),
            Capped(&changes, MAX_CHANGES),
        )
        .await;
    fetched.context("cannot fetch the session's changes")?;
    let pending = apply::changes(local, &mut memory, changes, way != Way::Up, &mut report);
    memory.save()?;
    let pending = pending.context("cannot apply the session's changes")?;

    if way != Way::Down
        && let Some(archive) = send::pack(local, &mut memory, &pending, &mut report)?
    {
        let mut url = rest.url(&[session, "archive"]);
        url.set_query(Some("deletions=true"));
        rest.send(Method::PUT, url, Some(&archive)).await.context("cannot upload the folder")?;
        memory.save()?;
    }
    Ok(report)
}

/// Takes only so many bytes.
struct Capped<W>(W, u64);

impl<W: Write> Write for Capped<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.1 = self
            .1
            .checked_sub(bytes.len() as u64)
            .ok_or_else(|| io::Error::other("they take more than 10 GiB"))?;
        self.0.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

impl Local {
    /// The file or the link that is there, with its hash.
    fn look(&mut self, path: &Path) -> Result<Option<(Node, String)>> {
        let Some(node) = self.tree.open_leaf(path)? else { return Ok(None) };
        if let Some((_, hash)) =
            self.hashes.get(path).filter(|(known, _)| *known == stamp(&node.stat))
        {
            return Ok(Some((node, hash.clone())));
        }
        let is_settled = SystemTime::UNIX_EPOCH.elapsed()?
            > Duration::from_secs(node.stat.st_ctime as u64) + SETTLED;
        let hash = manifest::hash(node.blob())?;
        if is_settled {
            self.hashes.insert(path.into(), (stamp(&node.stat), hash.clone()));
        }
        Ok(Some((node, hash)))
    }
}

impl Report {
    /// A line for each thing that it tells.
    pub(super) fn lines(&self) -> Vec<String> {
        let applied = self.applied.iter().map(|path| format!("Applied {}", path.display()));
        applied.chain(self.remarks.iter().map(|remark| format!("! {remark}"))).collect()
    }

    pub(super) fn to_json(&self) -> Value {
        let applied = Vec::from_iter(self.applied.iter().map(|path| path.to_string_lossy()));
        json!({ "type": "sync", "applied": applied, "leftOut": self.remarks })
    }

    /// The exit status of a command that was to apply it all.
    pub(super) fn status(&self) -> u8 {
        if self.remarks.is_empty() { 0 } else { NOT_ALL_APPLIED }
    }
}
