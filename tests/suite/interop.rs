//! The official clients, unmodified. Each runs the same session over both transports: a streamed turn
//! with a question, and then a load on a new connection.

use std::process::Command;
use std::sync::{Arc, Mutex};

use agent_client_protocol::schema::ProtocolVersion;
use agent_client_protocol::v1::ConnectionTo;
use agent_client_protocol::v1::schema::*;
use agent_client_protocol::{Agent, on_receive_notification, on_receive_request};
use agent_client_protocol_http::HttpClient;

use crate::support::{Endpoint, Gateway, Value, json, python, run};

const PROMPT: &str = "stream 300\nask";

fn urls(endpoint: &Endpoint) -> [String; 2] {
    let url = endpoint.url.clone();
    [url.replacen("http", "ws", 1), url]
}

/// `report` holds the stop reason, and the agent's texts as they came live and in the load.
fn check(report: &Value) {
    assert_eq!(report["stopReason"], "end_turn");
    let live: Vec<_> =
        report["live"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    let numbers: Vec<usize> = live[..300].iter().map(|text| text[..9].parse().unwrap()).collect();
    assert_eq!(numbers, Vec::from_iter(0..300));
    assert!(live.len() == 301 && live[300].contains("allow_once-id"));
    let replayed: String =
        report["replayed"].as_array().unwrap().iter().map(|text| text.as_str().unwrap()).collect();
    assert_eq!(replayed, live.concat());
}

fn run_script(endpoint: &Endpoint, program: impl AsRef<std::ffi::OsStr>, script: &str) {
    let script = acpgate_tests::repository().join("tests/interop").join(script);
    for url in urls(endpoint) {
        let mut command = Command::new(&program);
        command
            .arg(&script)
            .args([&url, PROMPT])
            .env("ACPGATE_TOKEN", &endpoint.token)
            .env("NO_PROXY", "127.0.0.1");
        check(&serde_json::from_str(&run(&mut command)).unwrap());
    }
}

#[tokio::test]
async fn the_three_official_clients_run_a_session() {
    run_all(&Gateway::start("").await.endpoint("scripted")).await;
}

pub(crate) async fn run_all(endpoint: &Endpoint) {
    let own = endpoint.clone();
    let scripts = move || {
        run_script(&own, "node", "client.mjs");
        run_script(&own, python("python").get_program(), "client.py");
    };
    tokio::task::spawn_blocking(scripts).await.unwrap();
    for url in urls(endpoint) {
        let ((session, stop_reason), live) = connected(&url, &endpoint.token, async |agent| {
            let session = agent
                .send_request(NewSessionRequest::new("/project"))
                .block_task()
                .await?
                .session_id;
            let prompt = PromptRequest::new(session.clone(), vec![PROMPT.into()]);
            Ok((session, agent.send_request(prompt).block_task().await?.stop_reason))
        })
        .await;
        let load = async |agent: ConnectionTo<Agent>| {
            agent.send_request(LoadSessionRequest::new(session, "/project")).block_task().await
        };
        let (_, replayed) = connected(&url, &endpoint.token, load).await;
        check(&json!({ "stopReason": stop_reason, "live": live, "replayed": replayed }));
    }
}

/// Does `work` on a new connection, and also returns what the agent said meanwhile.
async fn connected<T>(
    url: &str,
    token: &str,
    work: impl AsyncFnOnce(ConnectionTo<Agent>) -> agent_client_protocol::Result<T>,
) -> (T, Vec<String>) {
    let headers = [(reqwest::header::AUTHORIZATION, format!("Bearer {token}").parse().unwrap())];
    let transport = HttpClient::builder_with_endpoint(url)
        .configure_http(|http| http.no_proxy().default_headers(headers.into_iter().collect()));
    let said = Arc::new(Mutex::new(Vec::new()));
    let heard = said.clone();
    let result = agent_client_protocol::Client
        .v1()
        .on_receive_notification(
            async move |notification: SessionNotification, _| {
                if let SessionUpdate::AgentMessageChunk(ContentChunk {
                    content: ContentBlock::Text(text),
                    ..
                }) = notification.update
                {
                    heard.lock().unwrap().push(text.text);
                }
                Ok(())
            },
            on_receive_notification!(),
        )
        .on_receive_request(
            async move |request: RequestPermissionRequest, responder, _| {
                let first = SelectedPermissionOutcome::new(request.options[0].option_id.clone());
                responder.respond(RequestPermissionResponse::new(
                    RequestPermissionOutcome::Selected(first),
                ))
            },
            on_receive_request!(),
        )
        .connect_with(transport.build().unwrap(), async |agent: ConnectionTo<Agent>| {
            agent.send_request(InitializeRequest::new(ProtocolVersion::V1)).block_task().await?;
            work(agent).await
        })
        .await;
    (result.unwrap(), said.lock().unwrap().clone())
}

#[tokio::test]
async fn acpx_runs_a_session_through_connect() {
    let gateway = Gateway::start("").await;
    let acpx = |arguments: &[&str]| {
        let mut command =
            Command::new(acpgate_tests::repository().join("tests/interop/node_modules/.bin/acpx"));
        command
            .env("HOME", gateway.path(""))
            .env("ACPGATE_TOKEN", &gateway.token)
            .current_dir(gateway.path(""));
        let agent =
            format!("{} connect {}", gateway.program.display(), gateway.endpoint("scripted").url);
        run(command
            .args(["--agent", &agent, "--approve-all", "--format", "quiet", "--ttl", "60"])
            .args(arguments))
    };
    acpx(&["sessions", "new"]);
    let first = acpx(&["prompt", "remember blue\nask"]);
    assert!(first.contains("allow_once-id"), "{first}");
    assert_eq!(acpx(&["prompt", "recall"]).trim(), "blue");
    acpx(&["sessions", "close"]);
}
