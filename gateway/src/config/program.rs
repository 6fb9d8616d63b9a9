//! How a sandbox runs the gateway's own program, in any image.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use acpgate_runtime::settings::Mount;
use anyhow::{Context, Result};

const INSIDE: &str = "/.acpgate/program";

/// The program, and the libraries and the loader that this process has loaded. They are found once,
/// since an upgrade changes how the kernel names them.
static FILES: LazyLock<(PathBuf, BTreeSet<PathBuf>)> = LazyLock::new(|| {
    let (program, maps) = (
        std::env::current_exe().unwrap_or_default(),
        fs::read_to_string("/proc/self/maps").unwrap_or_default(),
    );
    let code = maps.lines().filter(|line| line.split(' ').nth(1) == Some("r-xp"));
    let libraries = code
        .filter_map(|line| Some(line[line.find('/')?..].into()))
        .filter(|file| *file != program)
        .collect();
    (program, libraries)
});

/// Its place in the data folder, where it stays whatever becomes of the original.
pub(crate) struct Program(PathBuf);

impl Program {
    pub(super) fn within(data_dir: &Path) -> Result<Self> {
        Ok(Self(std::path::absolute(data_dir)?.join("program")))
    }

    pub(super) fn mount(&self) -> Mount {
        Mount { source: self.0.clone(), target: INSIDE.into(), writable: false }
    }

    pub(super) fn lies_within(&self, folder: &Path) -> bool {
        self.0
            .ancestors()
            .find_map(|known| known.canonicalize().ok())
            .is_some_and(|known| known.starts_with(folder))
    }

    /// The start of a command.
    pub(super) fn command() -> Vec<String> {
        let word = |file: &PathBuf| {
            Path::new(INSIDE).join(file.file_name().unwrap_or_default()).display().to_string()
        };
        let is_loader = |file: &&PathBuf| {
            file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"ld-"))
        };
        let (loader, libraries): (Vec<_>, Vec<_>) = FILES.1.iter().partition(is_loader);
        let preloaded = Vec::from_iter(libraries.into_iter().map(word)).join(":");
        let loading = loader.first().map(|loader| [word(loader), "--preload".into(), preloaded]);
        loading.into_iter().flatten().chain([word(&FILES.0)]).collect()
    }

    /// Each file is replaced in one step, since sandboxes of an earlier gateway see the folder too.
    pub(crate) fn install(&self) -> Result<()> {
        let runnable = || Permissions::from_mode(0o755);
        let install = |file: &PathBuf| {
            fs::create_dir_all(&self.0).and_then(|()| fs::set_permissions(&self.0, runnable()))?;
            let draft = tempfile::tempdir_in(&self.0)?;
            let copy = draft.path().join("copy");
            let is_open = fs::metadata(file)?.permissions().mode() & 0o004 != 0;
            if !is_open || fs::hard_link(file, &copy).is_err() {
                fs::copy(file, &copy).and_then(|_| fs::set_permissions(&copy, runnable()))?;
            }
            fs::rename(copy, self.0.join(file.file_name().unwrap_or_default()))
        };
        FILES.1.iter().chain([&FILES.0]).try_for_each(|file| {
            install(file)
                .with_context(|| format!("cannot copy {} to {}", file.display(), self.0.display()))
        })
    }
}
