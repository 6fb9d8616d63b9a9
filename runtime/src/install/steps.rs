//! One install, step by step. All that a package brings runs inside a sandbox.

use std::collections::HashSet;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::attempt::Attempt;
use super::equip::AGENT_DIR;
use super::shelf::{Node, Record, Turn};
use super::{Installer, JOB, PROGRESS_EVERY, Package, Sources, failed, node};
use crate::acp::schema::InitializeResponse;
use crate::agent::Agent;
use crate::id::SandboxId;
use crate::settings::{AgentSpec, Resources};
use crate::tail::Tail;
use crate::{Context, Reason, Result};

const ROOTS: &str = "/tmp/roots.pem";
/// How soon the sandbox of an install that was killed ends itself.
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_VERSION: usize = 64;
/// Its arguments are the folder, the package's name, its version and the registry.
const NPM_INSTALL: &str = r#"
npm install --global --prefix "$1" --registry "$4" --loglevel http --no-audit --no-fund --no-update-notifier \
    --engine-strict --fetch-retries 2 --fetch-retry-mintimeout 500 --fetch-retry-factor 3 -- "$2@$3" >&2
node -p 'require(process.argv[1]).version' "$1/lib/node_modules/$2/package.json"
"#;

pub(super) struct Steps<'a> {
    pub(super) installer: &'a Installer,
    pub(super) sources: &'a Sources,
    pub(super) turn: &'a Turn,
    pub(super) attempt: &'a Attempt,
    pub(super) spec: &'a AgentSpec,
}

impl Steps<'_> {
    /// Puts `package` on the shelf, beside the `old` version, and sees that it starts.
    pub(super) async fn run(
        &self,
        configured: &Package,
        package: &Package,
        old: Option<Record>,
    ) -> Result<Record> {
        let Installer { shelf, sandboxes, .. } = self.installer;
        self.attempt.step("preparing a sandbox");
        sandboxes.check_reserve()?;
        sandboxes.recover(&HashSet::new()).await?;
        let node = self.node().await?;
        let old = old
            .filter(|old| old.node == node)
            .map(|old| Record { package: configured.clone(), ..old });
        if let Some(same) = old.clone().filter(|old| old.version == package.version) {
            return Ok(same);
        }

        let scratch = shelf.scratch(self.turn);
        let version = self.npm_install(package, &scratch, &node).await?;
        if let Some(same) = old.filter(|old| old.version == version) {
            return Ok(same);
        }
        self.attempt.step(&format!("trying {} {version}", package.name));
        let tried = self
            .installer
            .try_out(shelf.equip(self.spec, Some(&scratch), node.folder.as_deref()))
            .await;
        tried.map_err(|error| crate::Error {
            message: format!("version {version} does not start: {}", error.message),
            ..error
        })?;

        let folder = format!("{}-{version}-{:06x}", self.spec.name, rand::random::<u32>() >> 8);
        self.shelve(&shelf.folder(&scratch), &folder)?;
        Ok(Record {
            package: configured.clone(),
            version,
            folder,
            sandbox: self.installer.sandbox_of(self.spec),
            node,
        })
    }

    /// The sandbox's own if it is new enough, and else the official build.
    async fn node(&self) -> Result<Node> {
        let (shelf, wanted) = (&self.installer.shelf, &self.sources.node_version);
        if let Ok(own) = self.installer.find_node(self.spec, None).await?
            && self.sources.takes(&own)
        {
            return Ok(own);
        }
        let build = node::build_name(wanted);
        let folder = match shelf
            .read()?
            .node
            .filter(|known| known.starts_with(&build) && shelf.folder(known).exists())
        {
            Some(known) => known,
            None => {
                let unpacked = node::download(
                    self.sources,
                    shelf.folder(&shelf.scratch(self.turn)),
                    self.attempt,
                )
                .await?;
                let folder = format!("{build}-{:06x}", rand::random::<u32>() >> 8);
                self.shelve(&unpacked, &folder)?;
                shelf.change(self.turn, |versions| versions.node = Some(folder.clone())).await?;
                folder
            }
        };
        let found = self.installer.find_node(self.spec, Some(folder)).await?;
        found.map_err(|said| failed(format!("Node {wanted} does not run in this image, so it needs glibc or a Node of its own: {said}")))
    }

    fn shelve(&self, whole: &Path, name: &str) -> Result<()> {
        fs::rename(whole, self.installer.shelf.folder(name))
            .or_fail(Reason::AgentStartFailed, "the new version cannot be put in its place")
    }

    /// Returns the version that npm chose.
    async fn npm_install(&self, package: &Package, scratch: &str, node: &Node) -> Result<String> {
        let Installer { shelf, sandboxes, .. } = self.installer;
        let made =
            sandboxes.make_folder(&shelf.folder(scratch)).and_then(|()| shelf.write_profile());
        made.or_fail(Reason::StoreFailed, "the data folder cannot be written")?;
        let script = [
            "sh",
            "-ec",
            NPM_INSTALL,
            "sh",
            AGENT_DIR,
            &package.name,
            &package.version,
            self.sources.registry.as_str(),
        ];
        let mut job = job(shelf.equip(self.spec, Some(scratch), node.folder.as_deref()), &script);
        job.mounts
            .iter_mut()
            .for_each(|mount| mount.writable = mount.target == Path::new(AGENT_DIR));
        job.files.insert(ROOTS.into(), self.sources.outside.roots());
        // A registry on the gateway's own loopback is reached like any other.
        for (name, value) in [
            ("NODE_EXTRA_CA_CERTS", ROOTS),
            ("NO_PROXY", ""),
            ("no_proxy", ""),
            ("NODE_NO_WARNINGS", "1"),
        ] {
            job.env.insert(name.into(), value.into());
        }

        self.attempt.step(&format!("installing {package}"));
        let (mut said, mut requests, mut reported) = (<Tail>::default(), 0, Instant::now());
        let read = |text: &[u8]| {
            for line in text.split_inclusive(|&byte| byte == b'\n') {
                if line.starts_with(b"npm http") { requests += 1 } else { said.push(line) }
            }
            if reported.elapsed() >= PROGRESS_EVERY {
                self.attempt.step(&format!("installing {package}: {requests} downloads"));
                reported = Instant::now();
            }
        };
        let finished = sandboxes.run(&job, read).await?;
        match plain_version(&finished.stdout).filter(|_| finished.is_success) {
            Some(version) => Ok(version),
            None => Err(failed(format!("npm could not install {package}"))
                .with_detail(String::from_utf8_lossy(&said.take()).trim())),
        }
    }
}

impl Installer {
    /// The Node in `folder`, or else the sandbox's own. The inner error is what the shell said.
    pub(super) async fn find_node(
        &self,
        spec: &AgentSpec,
        folder: Option<String>,
    ) -> Result<Result<Node, String>> {
        let script = ["sh", "-ec", "node -p process.versions.node; npm --version"];
        let (job, mut said) =
            (job(self.shelf.equip(spec, None, folder.as_deref()), &script), <Tail>::default());
        let finished = self.sandboxes.run(&job, |text| said.push(text)).await?;
        let mut versions = finished.stdout.lines().filter_map(plain_version);
        let found = versions.next().zip(versions.next()).map(|(version, npm)| Node {
            version,
            npm,
            folder,
        });
        Ok(found.ok_or_else(|| String::from_utf8_lossy(&said.take()).trim().into()))
    }

    /// Starts an agent, and returns its answer to `initialize`.
    pub(super) async fn try_out(&self, mut spec: AgentSpec) -> Result<Arc<InitializeResponse>> {
        spec.lifecycle.orphan_timeout = ORPHAN_TIMEOUT;
        let agent =
            Agent::start(&self.sandboxes, &spec.into(), None, (), SandboxId::random()).await?;
        let answer = agent.answer.clone();
        agent.kill().await;
        Ok(answer)
    }
}

/// `command`, in the agent's image. A package's scripts can reach the registry, so of the operator's
/// mounts it has only those that may hold a Node, and can change none.
fn job(mut spec: AgentSpec, command: &[&str]) -> AgentSpec {
    spec.lifecycle.orphan_timeout = ORPHAN_TIMEOUT;
    spec.mounts.retain(|mount| {
        ["/usr", "/opt/acpgate"].iter().any(|folder| mount.target.starts_with(folder))
    });
    spec.mounts.iter_mut().for_each(|mount| mount.writable = false);
    let command = command.iter().map(|word| word.to_string()).collect();
    AgentSpec { name: JOB.into(), command, resources: Resources::default(), ..spec }
}

/// It comes from a sandbox, and becomes part of a folder's name.
fn plain_version(text: &str) -> Option<String> {
    let text = text.trim();
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || ".+-".contains(c));
    (is_plain && (1..=MAX_VERSION).contains(&text.len())).then(|| text.into())
}
