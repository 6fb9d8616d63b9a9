//! What the tests share.

mod client;
mod git;
mod nodes;
mod proxy;
mod registry;
mod rest;
pub(crate) mod schema;
mod servers;
mod streamable;

use std::path::Path;
use std::process::{Command, Output};

pub(crate) use acpgate_tests::Transport::{Http1, Http2, WebSocket};
pub(crate) use acpgate_tests::{Endpoint, Gateway, Installation, Transport, eventually};
pub(crate) use client::{Client, reason};
pub(crate) use git::{COMMIT, GitHost};
pub(crate) use nodes::{Nodes, Services};
pub(crate) use proxy::Proxy;
pub(crate) use registry::{Registry, with_tools};
pub(crate) use rest::{RestSession, User};
pub(crate) use rustix::process::Signal;
pub(crate) use serde_json::{Value, json};
pub(crate) use servers::{PrivateCa, echo, forward_proxy, serve, serve_at};
pub(crate) use streamable::{Events, Plain};

pub(crate) const TRANSPORTS: [Transport; 3] = [WebSocket, Http1, Http2];
pub(crate) const TLS: &str = "tls = { cert = 'cert.pem', key = 'key.pem' }\n";

/// A gateway with these settings, and a client with a session on its scripted agent.
pub(crate) async fn session(settings: &str) -> (Gateway, Client, String) {
    let gateway = Gateway::start(settings).await;
    let (client, session) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    (gateway, client, session)
}

/// Writes `cert.pem` and `key.pem` for 127.0.0.1.
pub(crate) fn certify(installation: &Installation) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    std::fs::write(installation.path("cert.pem"), made.cert.pem()).unwrap();
    std::fs::write(installation.path("key.pem"), made.signing_key.serialize_pem()).unwrap();
}

/// A loopback port that is ours, and refuses connections while the socket lives.
pub(crate) fn closed_port() -> (tokio::net::TcpSocket, u16) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let port = socket.local_addr().unwrap().port();
    (socket, port)
}

/// Runs a command that must succeed, and returns what it printed.
pub(crate) fn run(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(
        status.success(),
        "{command:?}: {status}\n{}",
        String::from_utf8_lossy(&[stdout, stderr].concat())
    );
    String::from_utf8(stdout).unwrap()
}

pub(crate) fn sh(folder: impl AsRef<Path>, script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]).current_dir(folder))
}

/// Like [`run`], for one that calls a server of this test's.
pub(crate) async fn run_aside(mut command: Command) -> String {
    tokio::task::spawn_blocking(move || run(&mut command)).await.unwrap()
}

/// Settings under which the scripted agent has a shell and git, on either backend.
pub(crate) fn with_shell() -> String {
    format!("agents.scripted.image = '{}'\n", acpgate_tests::real::IMAGE)
}

pub(crate) fn python(program: &str) -> Command {
    Command::new(acpgate_tests::repository().join(".cache/python/bin").join(program))
}

pub(crate) fn docker(arguments: &[&str]) -> String {
    run(Command::new("docker").args(arguments)).trim().into()
}

pub(crate) async fn session_log(gateway: &Gateway, session: &str) -> String {
    let request =
        gateway.endpoint("").http(Http1).get(format!("{}/v1/sessions/{session}/logs", gateway.url));
    request
        .bearer_auth(&gateway.token)
        .send()
        .await
        .unwrap()
        .error_for_status()
        .unwrap()
        .text()
        .await
        .unwrap()
}

pub(crate) async fn until_asleep(gateway: &Gateway) {
    eventually("no sandbox is left", async || gateway.sandboxes().is_empty()).await;
}

/// Whether any file below `folder` holds `text`, but for the gateway's copy of itself.
pub(crate) fn any_file_holds(folder: &Path, text: &str) -> bool {
    std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap()).any(|entry| {
        match entry.file_type().unwrap() {
            kind if kind.is_dir() => {
                entry.file_name() != "program" && any_file_holds(&entry.path(), text)
            }
            kind => {
                kind.is_file()
                    && memchr::memmem::find(
                        &std::fs::read(entry.path()).unwrap_or_default(),
                        text.as_bytes(),
                    )
                    .is_some()
            }
        }
    })
}

#[track_caller]
pub(crate) fn assert_has(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "{part:?} is not in: {text}");
}

/// The gateway's peak memory.
pub(crate) fn peak_mb(gateway: &Gateway) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", gateway.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1000
}

pub(crate) async fn until_logged(gateway: &Gateway, session: &str, text: &str) {
    eventually(text, async || session_log(gateway, session).await.contains(text)).await;
}

/// The status, headers and body with which a WebSocket is refused.
pub(crate) async fn refusal_of(endpoint: &Endpoint) -> String {
    format!("{:?}", endpoint.websocket().await.unwrap_err().root_cause())
}
