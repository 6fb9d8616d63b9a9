//! What the tests and the benchmark share: a gateway process, and a client's two transports.

mod gateway;
mod postgres;
pub mod real;
mod wire;

use std::path::{Path, PathBuf};
use std::time::Duration;

pub use gateway::{Gateway, Installation};
pub use postgres::Postgres;
pub use wire::{Endpoint, Transport, Wire};

/// How long anything that should happen may take, on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("tests/ lies in the repository")
}

/// The gateway, from the same build as this program.
pub fn acpgate() -> PathBuf {
    let program = std::env::current_exe().expect("this program has a path");
    let found = program
        .ancestors()
        .skip(1)
        .take(2)
        .map(|folder| folder.join("acpgate"))
        .find(|path| path.is_file());
    found.expect("scripts/test builds the gateway")
}

pub fn scripted_agent() -> PathBuf {
    repository()
        .join(".cache/bin/scripted-agent")
        .canonicalize()
        .expect("scripts/test builds the scripted agent")
}

/// Waits until `holds` does.
pub async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let waiting = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(PATIENCE, waiting)
        .await
        .unwrap_or_else(|_| panic!("it never happened that {what}"));
}
