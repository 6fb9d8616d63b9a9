//! Where the things that sandboxes mount lie in the data folder.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use aws_lc_rs::digest::{SHA256, digest};

use super::backend::User;
use super::{Folder, HOME, SHIM_PATH, WORKSPACE};
use crate::id::SandboxId;
use crate::link::wire::LINK_DIR;
use crate::settings::{HostFolder, Mount};

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));

const LINKS: &str = "links";
const EDITION: &str = "edition";

pub(super) struct Layout {
    pub(super) root: PathBuf,
    pub(super) user: User,
}

impl Layout {
    pub(super) fn create(data_dir: &Path) -> io::Result<Self> {
        let layout = Self { root: data_dir.canonicalize()?, user: User::for_sandboxes() };
        for folder in [layout.links(), layout.folders(), layout.system()] {
            fs::create_dir_all(folder)?;
        }
        // Git, Node and others fail for a user who has no name.
        let User { uid, gid } = layout.user;
        let passwd = format!("root:x:0:0::/root:/bin/sh\nagent:x:{uid}:{gid}::{HOME}:/bin/bash\n");
        layout.install("passwd", passwd.as_bytes())?;
        layout.install("group", format!("root:x:0:\nagent:x:{gid}:\n").as_bytes())?;
        layout.install("hosts", b"127.0.0.1 localhost sandbox\n::1 localhost\n")?;
        layout.install("shim", SHIM)?;
        Ok(layout)
    }

    /// Replaces a file without changing it under the sandboxes that have it mounted.
    fn install(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(self.system())?;
        file.write_all(contents)?;
        file.as_file().set_permissions(Permissions::from_mode(0o555))?;
        file.persist(self.system().join(name))?;
        Ok(())
    }

    /// Names this installation. A copy of the data folder is another one.
    pub(super) fn installation(root: &Path) -> String {
        hex::encode(&digest(&SHA256, root.as_os_str().as_bytes()).as_ref()[..16])
    }

    pub(super) fn links(&self) -> PathBuf {
        self.root.join(LINKS)
    }

    pub(super) fn link(&self, id: SandboxId) -> PathBuf {
        self.links().join(id.to_string())
    }

    pub(super) fn folders(&self) -> PathBuf {
        self.root.join("folders")
    }

    pub(super) fn system(&self) -> PathBuf {
        self.root.join("system")
    }

    /// Keeps those installed folders for as long as the sandbox lives, with or without a gateway.
    pub(super) fn note_edition(&self, id: SandboxId, edition: &[String]) -> io::Result<()> {
        if edition.is_empty() {
            Ok(())
        } else {
            fs::write(self.link(id).join(EDITION), edition.join("\n"))
        }
    }

    /// What every sandbox has mounted.
    pub(super) fn mounts(
        &self,
        id: SandboxId,
        folder: &Folder,
        host: Option<&HostFolder>,
    ) -> Vec<Mount> {
        let mount =
            |source, target: &str, writable| Mount { source, target: target.into(), writable };
        vec![
            mount(self.system().join("shim"), SHIM_PATH, false),
            mount(self.system().join("passwd"), "/etc/passwd", false),
            mount(self.system().join("group"), "/etc/group", false),
            mount(self.system().join("hosts"), "/etc/hosts", false),
            mount(self.link(id), LINK_DIR, false),
            mount(
                host.map_or_else(|| folder.workspace(), |host| host.source.clone()),
                WORKSPACE,
                true,
            ),
            mount(folder.home(), HOME, true),
        ]
    }
}

/// The installed folders that sandboxes of this data folder have mounted.
pub(crate) fn editions_in_use(data_dir: &Path) -> io::Result<Vec<String>> {
    let unless_missing = |error: io::Error| {
        if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
    };
    let links = match fs::read_dir(data_dir.join(LINKS)) {
        Ok(links) => links,
        Err(error) => return unless_missing(error).map(|()| Vec::new()),
    };
    let mut names = Vec::new();
    for link in links {
        let read = fs::read_to_string(link?.path().join(EDITION));
        read.map(|edition| names.extend(edition.lines().map(String::from)))
            .or_else(unless_missing)?;
    }
    Ok(names)
}
