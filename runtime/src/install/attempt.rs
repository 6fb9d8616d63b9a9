//! How an install is going, or how it ended, in a file that any process can read.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::Package;
use crate::Error;

const FAILED: &str = "failed: ";

/// Its file is locked for as long as it runs.
pub(super) struct Attempt {
    agent: String,
    /// As it was configured. It is the first line of the file.
    package: Package,
    path: PathBuf,
    file: File,
}

pub(super) enum Outcome {
    /// With its current step.
    Running(String),
    Failed(String),
}

impl Attempt {
    pub(super) fn begin(agent: &str, package: &Package, path: PathBuf) -> io::Result<Self> {
        let file = File::create(&path)?;
        file.lock()?;
        Ok(Self { agent: agent.into(), package: package.clone(), path, file })
    }

    pub(super) fn step(&self, step: &str) {
        tracing::info!(agent = self.agent, "{step}");
        self.write(step);
    }

    pub(super) fn end(self, failure: Option<&Error>) {
        match failure {
            Some(error) => self.write(&format!("{FAILED}{error}")),
            None => drop(fs::remove_file(self.path)),
        }
    }

    /// It only informs, so a failure here does not fail the install.
    fn write(&self, text: &str) {
        let text = format!("{}\n{text}", self.package);
        self.file
            .write_all_at(text.as_bytes(), 0)
            .and_then(|()| self.file.set_len(text.len() as u64))
            .ok();
    }
}

/// Nothing, if the last attempt went well, or was for another configuration.
pub(super) fn outcome(path: PathBuf, package: &Package) -> Option<Outcome> {
    let (mut file, mut bytes) = (File::open(path).ok()?, Vec::new());
    let is_running = file.try_lock_shared().is_err();
    file.read_to_end(&mut bytes).ok()?;
    let text = String::from_utf8_lossy(&bytes);
    let text = text.strip_prefix(&format!("{package}\n"))?;
    Some(match text.strip_prefix(FAILED) {
        Some(problem) => Outcome::Failed(problem.into()),
        None if is_running => Outcome::Running(text.into()),
        None => Outcome::Failed(format!("the install was cut off while {text}")),
    })
}
