//! How a sandbox runs the gateway's own program, in any image.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use acpgate_runtime::settings::Mount;
use anyhow::Result;

const FOLDER: &str = "/.acpgate/program";

/// The start of the command, and the mounts that it needs: the program, and the libraries and the
/// loader that this process has loaded.
pub(super) fn own_program() -> Result<(Vec<String>, Vec<Mount>)> {
    let program = std::env::current_exe()?;
    let maps = std::fs::read_to_string("/proc/self/maps")?;
    let code = maps.lines().filter(|line| line.split(' ').nth(1) == Some("r-xp"));
    let files: BTreeSet<PathBuf> =
        code.filter_map(|line| Some(line[line.find('/')?..].into())).collect();

    let inside = |file: &Path| Path::new(FOLDER).join(file.file_name().unwrap_or_default());
    let word = |file: &PathBuf| inside(file).display().to_string();
    let is_loader = |file: &&PathBuf| {
        file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"))
    };
    let (loader, libraries): (Vec<_>, Vec<_>) =
        files.iter().filter(|file| **file != program).partition(is_loader);

    let mut command = Vec::new();
    if let [loader] = loader[..] {
        let libraries: Vec<_> = libraries.into_iter().map(word).collect();
        command.extend([word(loader), "--preload".into(), libraries.join(":")]);
    }
    command.push(word(&program));
    let mounts = files.iter().map(|file| Mount {
        source: file.clone(),
        target: inside(file),
        writable: false,
    });
    Ok((command, mounts.collect()))
}
