//! Reading and writing tar archives.

use std::cell::Cell;
use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use flate2::bufread::GzDecoder;
use tar::{Builder, EntryType, Header};

use super::BUFFER;
use super::tree::{Body, Node, confined, failed};

const GZIP: u8 = 0x1f;
const BLOCK: u64 = 512;
/// What anything takes on a disk, at least.
const MIN_SIZE: u64 = 4096;
/// Of one entry's headers, which are held in memory, and of the padding after the last entry.
const MAX_HEADERS: u64 = 1024 * 1024;

pub(crate) struct Writer<W: Write>(Builder<W>);

impl<W: Write> Writer<W> {
    pub(crate) fn new(out: W) -> Self {
        Self(Builder::new(out))
    }

    pub(crate) fn add(&mut self, path: &Path, node: &Node) -> Result<()> {
        let mut header = header(match node.body {
            Body::File(_) => EntryType::Regular,
            Body::Link(_) => EntryType::Symlink,
            Body::Folder => EntryType::Directory,
        });
        header.set_mode(node.permissions());
        header.set_mtime(node.stat.st_mtime.max(0) as u64);
        let added = match &node.body {
            // The other way would tidy the target, which makes it another link.
            Body::Link(target)
                if header.set_link_name_literal(target.as_os_str().as_bytes()).is_ok() =>
            {
                self.0.append_data(&mut header, path, io::empty())
            }
            Body::Link(target) => self.0.append_link(&mut header, path, target),
            _ => {
                header.set_size(node.blob().size);
                self.0.append_data(&mut header, path, node.blob())
            }
        };
        added.map_err(|error| failed(error, path))
    }

    /// It is written as overlay file systems do: the character device 0:0.
    pub(crate) fn add_deletion(&mut self, path: &Path) -> Result<()> {
        Ok(self.0.append_data(&mut header(EntryType::Char), path, io::empty())?)
    }

    pub(crate) fn finish(self) -> Result<()> {
        Ok(self.0.into_inner()?.flush()?)
    }
}

fn header(kind: EntryType) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(kind);
    header.set_mode(0);
    header.set_size(0);
    header.set_uid(0);
    header.set_gid(0);
    header
}

pub(crate) enum Item<'a> {
    File {
        permissions: u32,
        modified: SystemTime,
        content: &'a mut dyn Read,
    },
    Link(PathBuf),
    /// To a file that came before.
    HardLink(PathBuf),
    Folder,
    Deletion,
}

/// What an archive may still expand to.
pub(crate) struct Room {
    limit: u64,
    used: u64,
}

impl Room {
    pub(crate) fn take(&mut self, size: u64) -> Result<()> {
        self.used = self.used.saturating_add(size.max(MIN_SIZE));
        let problem = || format!("the archive expands to more than {}", ByteSize(self.limit));
        ensure!(self.used <= self.limit, io::Error::new(ErrorKind::FileTooLarge, problem()));
        Ok(())
    }
}

/// Gives `each` the items of an archive, plain or gzipped, with paths that are [`confined`].
pub(crate) fn read(
    mut input: impl BufRead,
    limit: u64,
    mut each: impl FnMut(&Path, Item, &mut Room) -> Result<()>,
) -> Result<()> {
    let inner: Box<dyn Read> = match input.fill_buf()?.first() {
        Some(&GZIP) => {
            Box::new(BufReader::with_capacity(BUFFER, Members(Some(GzDecoder::new(input)))))
        }
        _ => Box::new(input),
    };
    let (allowance, mut room) = (Cell::new(MAX_HEADERS), Room { limit, used: 0 });
    let mut archive = tar::Archive::new(Allowed { inner, allowance: &allowance });
    let broken = |error: io::Error| {
        anyhow!(
            "this is not a whole tar archive, plain or gzipped: {}",
            error.to_string().escape_debug()
        )
    };
    let mut last = PathBuf::new();
    for entry in archive.entries()? {
        let mut entry = entry.map_err(broken)?;
        allowance.set(entry.size().saturating_add(MAX_HEADERS));
        let header = entry.header().clone();
        if header.entry_type() != EntryType::XGlobalHeader {
            let sparse = Sparse::of(&mut entry)?;
            let path =
                confined(&sparse.as_ref().map_or_else(
                    || entry.path().map(Into::into),
                    |sparse| Ok(sparse.path.clone()),
                )?)?;
            room.take(sparse.as_ref().map_or(0, |sparse| sparse.size).max(entry.size()))?;
            // The folders above it are made too, though the archive need not list them.
            let known = path.iter().zip(&last).take_while(|(step, before)| step == before).count();
            (known + 1..path.iter().count()).try_for_each(|_| room.take(0))?;
            last.clone_from(&path);
            let (target, is_folder) = (
                entry.link_name()?.unwrap_or_default().into_owned(),
                entry.path_bytes().ends_with(b"/"),
            );
            let mut filled;
            let item = match header.entry_type() {
                EntryType::Directory => Item::Folder,
                EntryType::Regular if is_folder => Item::Folder,
                EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                    let content: &mut dyn Read = match sparse {
                        Some(sparse) => {
                            filled =
                                sparse.fill(&mut entry).with_context(|| format!("{path:?}"))?;
                            &mut filled
                        }
                        None => &mut entry,
                    };
                    Item::File {
                        permissions: header.mode().map_err(broken)? & 0o777,
                        modified: UNIX_EPOCH
                            + Duration::from_secs(header.mtime().unwrap_or(0).min(u32::MAX.into())),
                        content,
                    }
                }
                EntryType::Symlink => Item::Link(target),
                EntryType::Link => Item::HardLink(confined(&target)?),
                EntryType::Char if header.device_major().ok().flatten().unwrap_or(0) == 0 => {
                    Item::Deletion
                }
                _ => bail!("{path:?} is neither a file, a folder nor a link"),
            };
            if path.file_name().is_some() {
                each(&path, item, &mut room)?;
            }
        }
        io::copy(&mut entry, &mut io::sink())?;
        allowance.set(MAX_HEADERS);
    }
    // Gzip's checksum comes last.
    let mut rest = archive.into_inner().inner.take(MAX_HEADERS);
    io::copy(&mut rest, &mut io::sink()).map(drop).map_err(broken)
}

/// Reads no more than it is allowed. An archive marks its own end, so to meet that of the input is an error.
struct Allowed<'a, R> {
    inner: R,
    allowance: &'a Cell<u64>,
}

impl<R: Read> Read for Allowed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let got = self.inner.read(buffer)?;
        let left = self.allowance.get().checked_sub(got as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is too long"))?);
        if got == 0 && !buffer.is_empty() {
            Err(io::Error::other("the archive ends too early"))
        } else {
            Ok(got)
        }
    }
}

/// The members of a gzip file, without the zeros that bsdtar pads it with.
struct Members<R>(Option<GzDecoder<R>>);

impl<R: BufRead> Read for Members<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(member) = &mut self.0 {
            if let got @ 1.. = member.read(buffer)? {
                return Ok(got);
            }
            let has_more = member.get_mut().fill_buf()?.first() == Some(&GZIP);
            self.0 = self
                .0
                .take()
                .filter(|_| has_more)
                .map(|member| GzDecoder::new(member.into_inner()));
        }
        Ok(0)
    }
}

/// A file with holes, in the pax format 1.0 that bsdtar writes unasked. The tar crate has only GNU's.
struct Sparse {
    path: PathBuf,
    size: u64,
}

/// Its content, with zeros in the holes.
struct Filled<R> {
    stored: R,
    /// Where each stored piece begins and ends, the last first.
    pieces: Vec<(u64, u64)>,
    at: u64,
}

impl Sparse {
    fn of(entry: &mut tar::Entry<impl Read>) -> Result<Option<Self>> {
        let (mut path, mut size, mut is_sparse) = (None, None, false);
        // Other records, such as attributes, may hold bytes that the crate cannot read.
        for record in entry.pax_extensions()?.into_iter().flatten().flatten() {
            match record.key_bytes().strip_prefix(b"GNU.sparse.") {
                Some(b"name") => path = Some(OsStr::from_bytes(record.value_bytes()).into()),
                Some(b"realsize") => size = Some(record.value()?.parse()?),
                key => is_sparse |= key.is_some(),
            }
        }
        let found = path.zip(size).map(|(path, size)| Self { path, size });
        ensure!(found.is_some() || !is_sparse, "a sparse file is in a format older than pax 1.0");
        Ok(found)
    }

    /// The content begins with the number of pieces, and then each one's place and size, a line each.
    fn fill<R: Read>(self, stored: R) -> Result<Filled<BufReader<R>>> {
        let mut map = BufReader::new(stored).take(MAX_HEADERS);
        let mut numbers = map.by_ref().lines().map(|line| anyhow::Ok(line?.parse::<u64>()?));
        let mut next = || numbers.next().context("its map of holes is too long")?;
        let (mut pieces, mut reached) = (Vec::new(), 0);
        for _ in 0..next()? {
            let start = next()?;
            let end = start.saturating_add(next()?);
            ensure!(reached <= start && end <= self.size, "its map of holes is wrong");
            pieces.push((start, end));
            reached = end;
        }
        pieces.push((self.size, self.size));
        pieces.reverse();
        map.set_limit(map.limit() % BLOCK);
        io::copy(&mut map, &mut io::sink())?;
        Ok(Filled { stored: map.into_inner(), pieces, at: 0 })
    }
}

impl<R: Read> Read for Filled<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.pieces.pop_if(|(_, end)| *end <= self.at).is_some() {}
        let got = match self.pieces.last() {
            Some(&(start, _)) if self.at < start => {
                io::repeat(0).take(start - self.at).read(buffer)?
            }
            Some(&(_, end)) => self.stored.by_ref().take(end - self.at).read(buffer)?,
            None => 0,
        };
        self.at += got as u64;
        Ok(got)
    }
}
