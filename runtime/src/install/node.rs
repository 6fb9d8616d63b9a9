//! The official build of Node: downloaded, checked against its published sum, and unpacked.

use std::fs::{self, File};
use std::io::{self, BufReader, Seek};
use std::path::{Path, PathBuf};
use std::time::Instant;

use aws_lc_rs::digest::{self, SHA256};
use bytesize::ByteSize;
use flate2::bufread::GzDecoder;
use futures_util::TryStreamExt;
use tokio::io::AsyncWriteExt;

use super::attempt::Attempt;
use super::{PROGRESS_EVERY, Sources, failed};
use crate::sandbox::blocking;
use crate::{Context, Reason, Result};

const MAX_SUMS: usize = 1024 * 1024;
const MAX_ARCHIVE: ByteSize = ByteSize::gib(1);

/// The name of the archive, and of the folder in it.
pub(super) fn build_name(version: &str) -> String {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "x64",
        "aarch64" => "arm64",
        other => other,
    };
    format!("node-v{version}-linux-{architecture}")
}

pub(super) fn major(version: &str) -> Option<u32> {
    version.split('.').next()?.parse().ok()
}

/// Returns the folder, within `scratch`.
pub(super) async fn download(
    sources: &Sources,
    scratch: PathBuf,
    attempt: &Attempt,
) -> Result<PathBuf> {
    let (version, build) = (&sources.node_version, build_name(&sources.node_version));
    let (mirror, archive) =
        (sources.node_mirror.as_str().trim_end_matches('/'), format!("{build}.tar.gz"));
    attempt.step(&format!("downloading Node {version}"));
    let fetched = async {
        let sums = sums(sources, &format!("{mirror}/v{version}/SHASUMS256.txt")).await?;
        fs::create_dir(&scratch)?;
        io::Result::Ok((
            sums,
            save(sources, &format!("{mirror}/v{version}/{archive}"), &scratch, attempt).await?,
        ))
    };
    let (sums, (file, actual)) = fetched
        .await
        .or_fail(Reason::AgentStartFailed, &format!("Node {version} cannot be downloaded"))?;

    let listed = sums.lines().find_map(|line| line.trim_end().strip_suffix(&archive));
    match listed.map(|sum| sum.trim_matches(|c: char| !c.is_ascii_hexdigit())) {
        None => return Err(failed(format!("the mirror lists no checksum for {archive}"))),
        Some(sum) if sum != actual => {
            return Err(failed(format!(
                "{archive} has the checksum {actual}, but {sum} is listed"
            )));
        }
        Some(_) => attempt.step(&format!("unpacking Node {version}")),
    }
    let unpack = move || {
        tar::Archive::new(GzDecoder::new(BufReader::new(file)))
            .unpack(&scratch)
            .map(|()| scratch.join(build))
    };
    blocking(unpack)
        .await
        .or_fail(Reason::AgentStartFailed, &format!("{archive} cannot be unpacked"))
}

async fn sums(sources: &Sources, url: &str) -> io::Result<String> {
    let (mut pieces, mut text) = (sources.outside.get(url).await?, Vec::new());
    while text.len() < MAX_SUMS
        && let Some(piece) = pieces.try_next().await?
    {
        text.extend_from_slice(&piece);
    }
    Ok(String::from_utf8_lossy(&text).into())
}

/// Returns a file that has no name, and its SHA-256.
async fn save(
    sources: &Sources,
    url: &str,
    folder: &Path,
    attempt: &Attempt,
) -> io::Result<(File, String)> {
    let mut file = tokio::fs::File::from(tempfile::tempfile_in(folder)?);
    let (mut pieces, mut sum) = (sources.outside.get(url).await?, digest::Context::new(&SHA256));
    let (mut size, mut reported) = (ByteSize(0), Instant::now());
    while let Some(piece) = pieces.try_next().await? {
        size += piece.len() as u64;
        if size > MAX_ARCHIVE {
            return Err(io::Error::other(format!("it is larger than {MAX_ARCHIVE}")));
        } else if reported.elapsed() >= PROGRESS_EVERY {
            attempt.step(&format!("downloading Node {}: {size}", sources.node_version));
            reported = Instant::now();
        }
        sum.update(&piece);
        file.write_all(&piece).await?;
    }
    file.flush().await?;
    let mut file = file.into_std().await;
    file.rewind()?;
    Ok((file, hex::encode(sum.finish())))
}
