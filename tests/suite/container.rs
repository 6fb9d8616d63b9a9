//! The gateway inside a container, with its data on a named volume, as `conf/compose.yaml` runs it.

use crate::support::*;

/// Removes the container and the volume of this name.
struct Named(String);

impl Drop for Named {
    fn drop(&mut self) {
        for words in [&["kill", "--signal", "INT"][..], &["wait"], &["rm"], &["volume", "rm"]] {
            std::process::Command::new("docker").args(words).arg(&self.0).output().ok();
        }
    }
}

#[tokio::test]
async fn a_gateway_in_a_container_runs_sandboxes_beside_itself() {
    let (name, (_reserved, port), folder) = (
        Named(format!("acpgate-test-{:x}", rand::random::<u64>())),
        closed_port(),
        tempfile::tempdir().unwrap(),
    );
    let config =
        std::fs::read_to_string(acpgate_tests::repository().join("conf/compose.toml")).unwrap();
    std::fs::write(
        folder.path().join("acpgate.toml"),
        config.replace("0.0.0.0:8080", &format!("127.0.0.1:{port}")),
    )
    .unwrap();
    let socket = std::env::var("DOCKER_HOST")
        .map_or("/var/run/docker.sock".into(), |host| host.replace("unix://", ""));
    let volumes = [
        format!("-v={}:/data", name.0),
        format!("-v={socket}:/var/run/docker.sock"),
        format!("-v={}:/etc/acpgate", folder.path().display()),
    ];
    let serve =
        ["localhost/acpgate-test-gateway:1", "serve", "--config", "/etc/acpgate/acpgate.toml"];
    docker(
        &[
            &["run", "--detach", "--network=host", "--name", &name.0][..],
            &volumes.each_ref().map(String::as_str),
            &serve,
        ]
        .concat(),
    );
    eventually("it listens", async || docker(&["logs", &name.0]).contains("Try:")).await;

    let said = docker(&["exec", &name.0, "acpgate", "run", "--agent", "demo", "--yes", "hello"]);
    assert_has(said, "Notes in notes.md: 1.");
}
