//! A folder, and the ways into it that never lead through a link or out of it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ignore::WalkBuilder;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};
use rustix::io::Errno;

use super::blob::Blob;

/// Begins the names of files that are still being written. No walk shows them.
pub(super) const UNFINISHED: &str = ".acpgate-unfinished-";
/// A little more than the system takes, so whatever a walk has found can be unpacked again.
const MAX_PATH: usize = 4400;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);

pub(crate) struct Tree {
    pub(crate) root: PathBuf,
    top: OwnedFd,
    /// The folder that was used last. Work goes through files in order, so it mostly is the next.
    near: Option<(PathBuf, OwnedFd)>,
}

/// What a walk shows.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Sight {
    /// Everything, folders too.
    Whole,
    /// The files and links that are not in `.git`.
    Files,
    /// Those of them that the tree's own rules do not ignore.
    Unignored,
    /// The same, by the rules of this user and of a repository around the tree too.
    UnignoredHere,
}

/// A file, a link or a folder, as it was when it was opened.
pub(crate) struct Node {
    pub(crate) stat: Stat,
    pub(crate) body: Body,
}

pub(crate) enum Body {
    File(File),
    Link(PathBuf),
    Folder,
}

/// `path` without any `.`, if it stays below wherever it starts.
pub(crate) fn confined(path: &Path) -> Result<PathBuf> {
    ensure!(path.as_os_str().len() <= MAX_PATH, "a path may take up to {MAX_PATH} bytes");
    let steps = path.components().filter(|step| *step != Component::CurDir);
    let is_plain = steps.clone().all(|step| matches!(step, Component::Normal(_)));
    ensure!(is_plain, "{path:?} is absolute, or has `..` in it");
    Ok(steps.collect())
}

/// Whether some file system would take `name` for `.git`.
pub(crate) fn is_git(name: &OsStr) -> bool {
    let is_seen = |c: &char| !matches!(c, '\u{200c}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{206a}'..='\u{206f}' | '\u{feff}');
    let is_named = |git: &str| {
        let name = name.to_string_lossy();
        name.trim_end_matches(['.', ' '])
            .chars()
            .filter(is_seen)
            .map(|c| c.to_ascii_lowercase())
            .eq(git.chars())
    };
    is_named(".git") || is_named("git~1")
}

impl Tree {
    pub(crate) fn open(root: &Path) -> Result<Self> {
        let open = || {
            let root = root.canonicalize()?;
            io::Result::Ok(Self { top: fs::open(&root, FOLDER, Mode::empty())?, root, near: None })
        };
        open().with_context(|| format!("cannot open the folder {}", root.display()))
    }

    fn rules(&self, sight: Sight) -> WalkBuilder {
        let is_here = sight == Sight::UnignoredHere;
        let is_in_repository =
            is_here && self.root.ancestors().any(|folder| folder.join(".git").exists());
        let (mut rules, ignores) =
            (WalkBuilder::new(&self.root), is_here || sight == Sight::Unignored);
        rules.standard_filters(false).git_ignore(ignores).git_exclude(ignores).git_global(is_here);
        rules.parents(is_in_repository).require_git(is_in_repository).current_dir(&self.root);
        rules
    }

    /// Tells whether a file is ignored here, even one that does not exist.
    pub(crate) fn ignored(&self) -> impl FnMut(&Path) -> bool + use<> {
        let mut rules = self.rules(Sight::UnignoredHere).build_matchers();
        move |path| rules.iter_mut().any(|rules| rules.matched(path, false).is_ignore())
    }

    /// In the order in which paths compare.
    pub(crate) fn walk(
        &self,
        sight: Sight,
    ) -> impl Iterator<Item = Result<(PathBuf, FileType)>> + use<> {
        self.walk_if::<fn(&Path) -> bool>(sight, |_| true)
    }

    /// The same, without entering what is not `wanted`. That is given whole paths.
    pub(crate) fn walk_if<F: Fn(&Path) -> bool + Send + Sync + 'static>(
        &self,
        sight: Sight,
        wanted: F,
    ) -> impl Iterator<Item = Result<(PathBuf, FileType)>> + use<F> {
        let (root, mut walk) = (self.root.clone(), self.rules(sight));
        walk.sort_by_file_path(|a, b| a.as_os_str().cmp(b.as_os_str())).filter_entry(
            move |entry| {
                let name = entry.file_name().as_bytes();
                !name.starts_with(UNFINISHED.as_bytes())
                    && (sight == Sight::Whole || name != b".git")
                    && wanted(entry.path())
            },
        );
        walk.build().filter_map(move |entry| match entry {
            Ok(entry) => {
                let kind = match entry.file_type().filter(|_| entry.depth() > 0)? {
                    kind if kind.is_file() => FileType::RegularFile,
                    kind if kind.is_symlink() => FileType::Symlink,
                    kind if kind.is_dir() && sight == Sight::Whole => FileType::Directory,
                    _ => return None,
                };
                Some(Ok((entry.path().strip_prefix(&root).ok()?.into(), kind)))
            }
            Err(error)
                if error.io_error().is_some_and(|error| error.kind() == ErrorKind::NotFound) =>
            {
                None
            }
            Err(error) => Some(Err(error.into())),
        })
    }

    /// Unset if nothing is there, or the way to it leads through anything but folders.
    pub(crate) fn stat(&mut self, path: &Path) -> Result<Option<Stat>> {
        let found = self
            .enter(path, false)
            .and_then(|(folder, name)| fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW));
        unless_gone(found, path)
    }

    /// The file or the link that is there, if one is.
    pub(crate) fn open_leaf(&mut self, path: &Path) -> Result<Option<Node>> {
        match self.stat(path)?.map(|stat| FileType::from_raw_mode(stat.st_mode)) {
            Some(kind @ (FileType::RegularFile | FileType::Symlink)) => self.open_as(path, kind),
            _ => Ok(None),
        }
    }

    /// Unset if it is no longer what a walk found.
    pub(crate) fn open_as(&mut self, path: &Path, kind: FileType) -> Result<Option<Node>> {
        let opened = self.enter(path, false).and_then(|(folder, name)| {
            let stat = || fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW);
            Ok(match kind {
                FileType::RegularFile => {
                    let file = fs::openat(
                        folder,
                        name,
                        OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
                        Mode::empty(),
                    )?;
                    Node { stat: fs::fstat(&file)?, body: Body::File(file.into()) }
                }
                FileType::Symlink => {
                    let target = OsString::from_vec(fs::readlinkat(folder, name, [])?.into_bytes());
                    Node { stat: stat()?, body: Body::Link(target.into()) }
                }
                _ => Node { stat: stat()?, body: Body::Folder },
            })
        });
        Ok(unless_gone(opened, path)?
            .filter(|node| FileType::from_raw_mode(node.stat.st_mode) == kind))
    }

    /// The folder that holds `path`, which is made if it is missing, and the name within it.
    pub(crate) fn make_way<'p>(&mut self, path: &'p Path) -> Result<(BorrowedFd<'_>, &'p OsStr)> {
        match self.enter(path, true) {
            Err(Errno::LOOP | Errno::NOTDIR) => {
                bail!("the way to {path:?} leads through a link or a file")
            }
            way => way.map_err(|error| failed(error, path)),
        }
    }

    /// Puts what `make` makes under a name that it is given at `path`, in one step.
    pub(crate) fn replace(
        &mut self,
        path: &Path,
        make: impl FnOnce(BorrowedFd, &OsStr) -> io::Result<()>,
    ) -> Result<()> {
        let (folder, name) = self.make_way(path)?;
        let draft = OsString::from(format!("{UNFINISHED}{:016x}", rand::random::<u64>()));
        let made =
            make(folder, &draft).and_then(|()| Ok(fs::renameat(folder, &draft, folder, name)?));
        made.inspect_err(|_| _ = fs::unlinkat(folder, &draft, AtFlags::empty()))
            .map_err(|error| failed(error, path))
    }

    /// Removes a file or a link, if it is there, and the folders that it leaves empty.
    pub(crate) fn remove(&mut self, path: &Path) -> Result<()> {
        let mut unlink = |path, how| {
            self.enter(path, false).and_then(|(folder, name)| fs::unlinkat(folder, name, how))
        };
        if unless_gone(unlink(path, AtFlags::empty()), path)?.is_some() {
            path.ancestors().skip(1).try_for_each(|folder| unlink(folder, AtFlags::REMOVEDIR)).ok();
        }
        self.near = None;
        Ok(())
    }

    fn enter<'p>(
        &mut self,
        path: &'p Path,
        makes: bool,
    ) -> rustix::io::Result<(BorrowedFd<'_>, &'p OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::ISDIR)?;
        if self.near.as_ref().is_none_or(|(known, _)| known.as_os_str() != parent) {
            let mut folder = None;
            for step in parent {
                let above = folder.as_ref().unwrap_or(&self.top);
                let open = || fs::openat(above, step, FOLDER, Mode::empty());
                folder = Some(match open() {
                    Err(Errno::NOENT) if makes => {
                        fs::mkdirat(above, step, Mode::from(0o777)).and_then(|()| open())?
                    }
                    opened => opened?,
                });
            }
            self.near = folder.map(|folder| (parent.into(), folder));
        }
        Ok((self.near.as_ref().map_or(&self.top, |(_, folder)| folder).as_fd(), name))
    }
}

/// Makes a file that is not there yet.
pub(crate) fn create(folder: BorrowedFd, name: &OsStr, mode: u32) -> io::Result<File> {
    let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(fs::openat(folder, name, how, Mode::from(mode as fs::RawMode))?.into())
}

pub(super) fn failed(error: impl Into<io::Error>, path: &Path) -> anyhow::Error {
    anyhow::Error::from(error.into()).context(format!("{path:?}"))
}

fn unless_gone<T>(outcome: rustix::io::Result<T>, path: &Path) -> Result<Option<T>> {
    match outcome {
        Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR) => Ok(None),
        outcome => outcome.map(Some).map_err(|error| failed(error, path)),
    }
}

impl Node {
    pub(crate) fn blob(&self) -> Blob<'_> {
        match &self.body {
            Body::File(file) => Blob::within(
                file,
                0,
                self.stat.st_size as u64,
                Blob::mode_of_file(self.permissions()),
            ),
            Body::Link(target) => Blob::link(target),
            Body::Folder => Blob::of_bytes(&[], 0o40000),
        }
    }

    pub(crate) fn permissions(&self) -> u32 {
        self.stat.st_mode & 0o777
    }
}

/// Any change to a file changes this, unless it comes in the same tick of the clock as the last.
pub(crate) fn stamp(stat: &Stat) -> u128 {
    let changed =
        (stat.st_ctime as u64).wrapping_mul(1_000_000_000).wrapping_add(stat.st_ctime_nsec);
    (u128::from(stat.st_ino) << 64) | u128::from(changed)
}
