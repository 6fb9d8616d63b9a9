//! Tests that need root, to become someone else or to mount a disk.

use std::os::unix::fs::{MetadataExt, chown};
use std::process::Command;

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

/// Unmounts on drop.
struct SmallDisk(std::path::PathBuf);

impl Drop for SmallDisk {
    fn drop(&mut self) {
        Command::new("umount").arg("--lazy").arg(&self.0).status().ok();
    }
}

#[tokio::test]
async fn a_full_disk_fails_turns_clearly_and_corrupts_nothing() {
    let installation = Installation::new("limits.disk_reserve = '0B'");
    let disk = SmallDisk(installation.path("data"));
    std::fs::create_dir(&disk.0).unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "-o", "size=24m", "tmpfs"]).arg(&disk.0));
    // The gateway's copy of itself gets room of its own.
    std::fs::create_dir(disk.0.join("program")).unwrap();
    run(Command::new("mount").args(["-t", "tmpfs", "tmpfs"]).arg(disk.0.join("program")));
    std::fs::write(disk.0.join("ballast"), vec![1; 12 << 20]).unwrap();
    let mut gateway = installation.start().await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    client.run(&session, "remember blue").await;

    let turn = client.start_prompt_as(&session, "turn", "write runs x\nstream 1000000").await;
    let failed = client.finish(turn).await;
    assert_eq!(reason(&failed), "store_failed");
    assert_has(failed.unwrap_err(), "the gateway's disk is full");
    client.until_said("written").await;
    let seen = client.numbers();
    until_asleep(&gateway).await;

    std::fs::remove_file(disk.0.join("ballast")).unwrap();
    let again = client.start_prompt_as(&session, "turn", "write runs x").await;
    assert_eq!(reason(&client.finish(again).await), "store_failed");
    gateway.restart(Signal::KILL).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    client.load(&session).await.unwrap();
    client.until_said("written").await;
    client.until_said("The turn failed: the gateway's disk is full").await;
    assert!(!seen.is_empty() && client.numbers() == seen && seen == Vec::from_iter(0..seen.len()));
    assert_eq!(client.run(&session, "recall\nread runs").await, "blue\nx");
}
