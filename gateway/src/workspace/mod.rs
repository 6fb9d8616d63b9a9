//! Work on the files of a workspace. `acpgate workspace` does it inside a sandbox, so that it is the
//! same on every backend and in every image, and nothing that an agent wrote is followed on the host.

pub(crate) mod archive;
mod base;
pub(crate) mod blob;
pub(crate) mod files;
pub(crate) mod manifest;
mod patch;
mod snapshot;
pub(crate) mod tree;
mod upload;

use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use acpgate_runtime::{HOME, WORKSPACE};
use anyhow::Result;
use flate2::Compression;
use flate2::write::GzEncoder;

use base::Base;
use tree::{Sight, Tree};

/// The exit codes by which the gateway tells failures apart.
pub(crate) const INVALID: u8 = 2;
pub(crate) const MISSING: u8 = 3;
pub(crate) const TOO_LARGE: u8 = 4;
pub(crate) const IS_FOLDER: u8 = 5;

/// Begins the extension of a file or a folder that a sync has put beside another.
pub(crate) const CONFLICT: &str = "acpgate-conflict";

const BUFFER: usize = 64 * 1024;

#[derive(clap::Subcommand)]
pub(crate) enum Job {
    /// Note the workspace as the start of the diff
    Mark,
    /// Lay the archive on stdin over the workspace
    Unpack {
        #[arg(long)]
        limit: u64,
        #[arg(long)]
        mark: bool,
        #[arg(long)]
        deletions: bool,
    },
    /// Print an archive of the workspace
    Pack {
        #[arg(long)]
        gzip: bool,
    },
    /// Print a patch from the start to now
    Diff,
    /// Print an archive of all that differs from the manifest on stdin
    Changes,
    /// Print a snapshot unless the files have that stamp, and on stderr their stamp and size
    Save {
        #[arg(long)]
        unless: String,
        mounts: Vec<PathBuf>,
    },
    /// Unpack the snapshot on stdin
    Restore {
        mounts: Vec<PathBuf>,
    },
    Read {
        path: String,
    },
    List {
        path: String,
        after: String,
        limit: usize,
    },
    Write {
        path: String,
    },
    Remove {
        path: String,
    },
}

pub(crate) fn run(job: Job) -> ExitCode {
    let Err(error) = perform(job) else { return ExitCode::SUCCESS };
    eprintln!("{error:#}");
    ExitCode::from(match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::NotFound) => MISSING,
        Some(ErrorKind::FileTooLarge | ErrorKind::StorageFull) => TOO_LARGE,
        Some(ErrorKind::IsADirectory) => IS_FOLDER,
        _ => INVALID,
    })
}

fn perform(job: Job) -> Result<()> {
    let (mut tree, own) = (Tree::open(Path::new(WORKSPACE))?, Path::new(HOME).join(".acpgate"));
    let input = BufReader::with_capacity(BUFFER, io::stdin());
    // Rust's own stdout would look for the end of each line.
    let mut out =
        BufWriter::with_capacity(BUFFER, File::from(io::stdout().as_fd().try_clone_to_owned()?));
    match job {
        Job::Mark => {
            let _alone = lock(&own)?;
            Base::mark(&mut tree, &own)?
        }
        Job::Unpack { limit, mark, deletions } => {
            let _alone = lock(&own)?;
            upload::unpack(&mut tree, input, limit, deletions)?;
            if mark {
                Base::mark(&mut tree, &own)?;
            }
        }
        Job::Pack { gzip: false } => pack(&mut tree, &mut out)?,
        Job::Pack { gzip: true } => {
            let mut packed =
                BufWriter::with_capacity(BUFFER, GzEncoder::new(&mut out, Compression::fast()));
            pack(&mut tree, &mut packed)?;
            packed.into_inner().map_err(io::Error::from)?.finish()?;
        }
        Job::Diff => {
            let base = lock(&own).and_then(|_alone| Base::open(&own))?;
            base.compare(&mut tree, |path, old, new| patch::write(&mut out, path, old, new))?
        }
        Job::Changes => manifest::pack_changes(&mut tree, &manifest::read(input)?, &mut out)?,
        Job::Save { unless, mounts } => {
            let (stamp, size) = snapshot::save(&mut out, &unless, &mounts)?;
            eprintln!("{stamp} {size}");
        }
        Job::Restore { mounts } => snapshot::restore(input, &mounts)?,
        Job::Read { path } => files::read(&tree, path.as_ref(), &mut out)?,
        Job::List { path, after, limit } => {
            serde_json::to_writer(&mut out, &files::list(&tree, path.as_ref(), &after, limit)?)?
        }
        Job::Write { path } => files::write(&mut tree, path.as_ref(), input)?,
        Job::Remove { path } => files::remove(&mut tree, path.as_ref())?,
    }
    Ok(out.flush()?)
}

fn lock(folder: &Path) -> Result<File> {
    fs::create_dir_all(folder)?;
    let file = File::create(folder.join("lock"))?;
    file.lock()?;
    Ok(file)
}

fn pack(tree: &mut Tree, out: impl Write) -> Result<()> {
    let mut archive = archive::Writer::new(out);
    for found in tree.walk(Sight::Whole) {
        let (path, kind) = found?;
        if let Some(node) = tree.open_as(&path, kind)? {
            archive.add(&path, &node)?;
        }
    }
    archive.finish()
}
