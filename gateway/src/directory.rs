//! The gateways that this user runs on this machine, so that client commands find one and need no
//! token. Each has a file, which it keeps locked while it lives.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use etcetera::BaseStrategy;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

#[derive(Deserialize, Serialize)]
pub(crate) struct Entry {
    pub(crate) url: Url,
    pub(crate) data_dir: PathBuf,
}

/// Lists a gateway for as long as it is kept.
pub(crate) struct Listing(
    #[expect(dead_code, reason = "it removes its file on drop")] tempfile::NamedTempFile,
);

impl Listing {
    pub(crate) fn new(scheme: &str, mut address: SocketAddr, data_dir: &Path) -> Result<Self> {
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let entry = Entry {
            url: format!("{scheme}://{address}").parse()?,
            data_dir: data_dir.canonicalize()?,
        };
        let folder = folder().context("this user has no home folder")?;
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        // Whoever looks takes an empty file for one that is about to be locked.
        let file = tempfile::Builder::new().prefix("").tempfile_in(folder)?;
        file.as_file().lock()?;
        serde_json::to_writer(&file, &entry)?;
        // Looking clears away the files of gateways that were killed.
        running();
        Ok(Self(file))
    }
}

/// The gateways that live, the newest first.
pub(crate) fn running() -> Vec<Entry> {
    let files =
        folder().and_then(|folder| fs::read_dir(folder).ok()).into_iter().flatten().flatten();
    let read = |path: PathBuf| {
        let file = File::open(&path).ok()?;
        let entry: Entry = serde_json::from_reader(&file).ok()?;
        match file.try_lock_shared() {
            Err(TryLockError::WouldBlock) => Some((file.metadata().ok()?.modified().ok()?, entry)),
            _ => fs::remove_file(path).ok().and(None),
        }
    };
    let mut found: Vec<_> = files.filter_map(|file| read(file.path())).collect();
    found.sort_by_key(|(started, _)| std::cmp::Reverse(*started));
    found.into_iter().map(|(_, entry)| entry).collect()
}

impl Entry {
    /// Whether `url` leads to this gateway, and so may be given a token of its.
    pub(crate) fn serves(&self, url: &Url) -> bool {
        address(url).is_some() && address(url) == address(&self.url)
    }
}

/// Where a URL leads, if that takes no lookup.
pub(crate) fn address(url: &Url) -> Option<SocketAddr> {
    let ip: IpAddr = match url.host()? {
        Host::Domain("localhost") => Ipv4Addr::LOCALHOST.into(),
        Host::Domain(_) => return None,
        Host::Ipv4(ip) => ip.into(),
        Host::Ipv6(ip) => ip.into(),
    };
    Some((ip, url.port_or_known_default()?).into())
}

fn folder() -> Option<PathBuf> {
    Some(state_folder()?.join("gateways"))
}

pub(crate) fn state_folder() -> Option<PathBuf> {
    Some(etcetera::choose_base_strategy().ok()?.state_dir()?.join("acpgate"))
}
