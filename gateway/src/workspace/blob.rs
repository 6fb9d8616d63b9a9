//! The content of a file or a link, which can be read more than once and is never held whole.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use aws_lc_rs::digest::{Algorithm, Context};

const PIECE: u64 = 64 * 1024;

#[derive(Clone, Copy)]
pub(crate) struct Blob<'a> {
    /// As git notes it.
    pub(crate) mode: u32,
    pub(crate) size: u64,
    source: Source<'a>,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Bytes(&'a [u8]),
    File { file: &'a File, at: u64 },
}

impl<'a> Blob<'a> {
    pub(crate) const LINK: u32 = 0o120000;
    pub(crate) const RUNNABLE: u32 = 0o100755;
    pub(crate) const PLAIN: u32 = 0o100644;

    pub(crate) fn within(file: &'a File, at: u64, size: u64, mode: u32) -> Self {
        Self { mode, size, source: Source::File { file, at } }
    }

    pub(crate) fn link(target: &'a Path) -> Self {
        Self::of_bytes(target.as_os_str().as_bytes(), Self::LINK)
    }

    pub(crate) fn of_bytes(bytes: &'a [u8], mode: u32) -> Self {
        Self { mode, size: bytes.len() as u64, source: Source::Bytes(bytes) }
    }

    /// In hexadecimal, of a header and then the content.
    pub(crate) fn hash(
        mut self,
        algorithm: &'static Algorithm,
        header: &str,
    ) -> io::Result<String> {
        let (mut hash, mut buffer) =
            (Context::new(algorithm), vec![0; self.size.min(PIECE) as usize]);
        hash.update(header.as_bytes());
        while let got @ 1.. = self.read(&mut buffer)? {
            hash.update(&buffer[..got]);
        }
        Ok(hex::encode(hash.finish()))
    }

    pub(crate) fn mode_of_file(permissions: u32) -> u32 {
        if permissions & 0o100 == 0 { Self::PLAIN } else { Self::RUNNABLE }
    }
}

/// A copy reads from where it was made. What a file has lost since it was opened reads as zeros.
impl Read for Blob<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.size.min(buffer.len() as u64) as usize;
        let got = match &mut self.source {
            _ if wanted == 0 => 0,
            Source::Bytes(bytes) => bytes.read(buffer)?,
            Source::File { file, at } => {
                let got = match file.read_at(&mut buffer[..wanted], *at)? {
                    0 => io::repeat(0).read(&mut buffer[..wanted])?,
                    got => got,
                };
                *at += got as u64;
                got
            }
        };
        self.size -= got as u64;
        Ok(got)
    }
}
