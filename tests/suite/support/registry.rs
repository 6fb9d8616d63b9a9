//! An npm registry with one package, `agent`. It runs the scripted agent, whose largest model is then
//! named after the version. A version's prerelease part can make it `broken`, or `slow` to install.

use std::process::Command;
use std::sync::{Arc, Mutex};

use axum::extract::Path;
use axum::http::HeaderMap;
use axum::routing::get;

use super::*;

#[derive(Clone, Default)]
pub(crate) struct Registry {
    /// The last is the latest.
    versions: Arc<Mutex<Vec<&'static str>>>,
    /// The versions that have been fetched.
    pub(crate) downloads: Arc<Mutex<Vec<String>>>,
}

impl Registry {
    pub(crate) fn publish(&self, version: &'static str) {
        self.versions.lock().unwrap().push(version);
    }

    pub(crate) fn routes(&self, scheme: &'static str) -> axum::Router {
        let Self { versions, downloads } = self.clone();
        let describe = async move |headers: HeaderMap| {
            let (versions, host) = (versions.lock().unwrap(), headers["host"].to_str().unwrap());
            let manifests = versions.iter().map(|version| {
                let mut manifest = manifest(version);
                manifest["dist"] =
                    json!({ "tarball": format!("{scheme}://{host}/agent/-/{version}") });
                (version.to_string(), manifest)
            });
            axum::Json(
                json!({ "name": "agent", "dist-tags": { "latest": versions.last() }, "versions": Value::from_iter(manifests) }),
            )
        };
        let download = async move |Path(version): Path<String>| {
            downloads.lock().unwrap().push(version.clone());
            pack(&version)
        };
        axum::Router::new()
            .route("/agent", get(describe))
            .route("/agent/-/{version}", get(download))
    }
}

fn manifest(version: &str) -> Value {
    // A package's own script sees nothing of the host, and can write only to its own folder.
    let script = if version.ends_with("slow") {
        "touch begun; sleep 1000"
    } else {
        "! touch /etc/escaped && test ! -e /agent && touch built"
    };
    json!({ "name": "agent", "version": version, "bin": { "agent": "run" }, "scripts": { "postinstall": script } })
}

fn pack(version: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    let program = match version.ends_with("broken") {
        true => "echo it is broken >&2; exit 3".into(),
        false => format!("LARGEST_MODEL={version} exec /agent"),
    };
    std::fs::create_dir(folder.path().join("package")).unwrap();
    for (name, text) in [
        ("package.json", manifest(version).to_string()),
        ("run", format!("#!/bin/sh\n{program}\n")),
    ] {
        std::fs::write(folder.path().join("package").join(name), text).unwrap();
    }
    Command::new("tar").args(["cz", "package"]).current_dir(&folder).output().unwrap().stdout
}

/// Settings under which the scripted agent has git and pip, and the tests' own Node as the system's.
pub(crate) fn with_tools() -> String {
    let node = acpgate_tests::repository().join(".cache/node").canonicalize().unwrap();
    format!(
        "[agents.scripted]\nimage = '{}'\nmounts = [{{ source = {:?}, target = '/agent' }}, {{ source = {node:?}, target = '/usr/local' }}]",
        acpgate_tests::real::IMAGE,
        acpgate_tests::scripted_agent(),
    )
}
