//! Tests that need root, to become someone else.

use std::os::unix::fs::{MetadataExt, chown};

use crate::support::*;

const UID: u32 = 54321;

#[tokio::test]
async fn the_gateway_works_as_an_ordinary_user() {
    let mut installation = Installation::new(
        "agents.scripted.mounts = [{ source = 'agent', target = '/agent' }]\nagents.demo.preset = 'demo'",
    );
    std::fs::copy(&installation.program, installation.path("acpgate")).unwrap();
    std::fs::copy(acpgate_tests::scripted_agent(), installation.path("agent")).unwrap();
    installation.program = installation.path("acpgate");
    // Its group is the one that may use Docker.
    let socket = std::env::var("DOCKER_HOST")
        .map_or("/var/run/docker.sock".into(), |host| host.replace("unix://", ""));
    let gid = std::fs::metadata(socket).map_or(UID, |socket| socket.gid());
    chown(installation.path(""), Some(UID), Some(gid)).unwrap();
    installation.user = Some((UID, gid));

    let gateway = installation.start().await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    let status = client.run(&session, "remember blue\nread /proc/self/status").await;
    assert_has(&status, &format!("Uid:\t{UID}\t"));
    assert_has(&status, "CapEff:\t0000000000000000");
    client.call_on("session/close", &session).await.unwrap();
    assert_eq!(client.run(&session, "recall").await, "blue\n");
    client.call_on("session/delete", &session).await.unwrap();
    assert!(!any_file_holds(&gateway.path("data/folders"), "blue"));

    let (mut client, session) = Client::with_session(&gateway.endpoint("demo"), WebSocket).await;
    assert_eq!(client.run_allowing(&session, "hello").await.len(), 1);
}
