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
use crate::settings::Mount;

const SHIM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/shim"));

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
    pub(super) fn installation(&self) -> String {
        hex::encode(&digest(&SHA256, self.root.as_os_str().as_bytes()).as_ref()[..16])
    }

    pub(super) fn links(&self) -> PathBuf {
        self.root.join("links")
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

    /// What every sandbox has mounted.
    pub(super) fn mounts(&self, id: SandboxId, folder: &Folder) -> Vec<Mount> {
        let mount =
            |source, target: &str, writable| Mount { source, target: target.into(), writable };
        vec![
            mount(self.system().join("shim"), SHIM_PATH, false),
            mount(self.system().join("passwd"), "/etc/passwd", false),
            mount(self.system().join("group"), "/etc/group", false),
            mount(self.system().join("hosts"), "/etc/hosts", false),
            mount(self.link(id), LINK_DIR, false),
            mount(folder.workspace(), WORKSPACE, true),
            mount(folder.home(), HOME, true),
        ]
    }
}
