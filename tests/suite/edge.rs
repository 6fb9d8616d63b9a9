//! HTTP, TLS, health and the limits on requests.

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::*;

#[tokio::test]
async fn every_transport_works_over_tls_with_files_as_windows_saves_them() {
    let installation = Installation::new(TLS);
    certify(&installation);
    let certificate = std::fs::read(installation.path("cert.pem")).ok();
    for name in ["cert.pem", "key.pem", "acpgate.toml"] {
        let text = std::fs::read_to_string(installation.path(name)).unwrap();
        std::fs::write(installation.path(name), format!("\u{feff}{}", text.replace('\n', "\r\n")))
            .unwrap();
    }
    let gateway = installation.start().await;
    assert!(gateway.url.starts_with("https://"));
    for transport in TRANSPORTS {
        let endpoint = Endpoint {
            url: format!("{}/acp", gateway.url),
            certificate: certificate.clone(),
            token: gateway.token.clone(),
        };
        let (mut client, session) = Client::with_session(&endpoint, transport).await;
        assert_eq!(client.run(&session, "big 300000").await.len(), 300_000);
    }
}

#[tokio::test]
async fn health_needs_no_token_and_other_paths_say_what_is_wrong() {
    let gateway = Gateway::start("").await;
    for transport in [Http1, Http2] {
        let http = gateway.endpoint("").http(transport);
        for path in ["healthz", "readyz"] {
            assert_eq!(
                http.get(format!("{}/{path}", gateway.url)).send().await.unwrap().status(),
                200
            );
        }
        for (path, reason) in [("agents/nobody/acp", "agent_not_found"), ("nowhere", "not_found")] {
            let initialize = json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": { "protocolVersion": 1 } });
            let response = http
                .post(format!("{}/{path}", gateway.url))
                .bearer_auth(&gateway.token)
                .json(&initialize)
                .send()
                .await
                .unwrap();
            assert_eq!(response.headers()["content-type"], "application/problem+json");
            let problem: Value = response.json().await.unwrap();
            assert_eq!((&problem["status"], &problem["reason"]), (&json!(404), &json!(reason)));
        }
    }
}

#[tokio::test]
async fn logs_are_json_lines_with_no_token_and_no_prompt_at_any_level() {
    let mut installation = Installation::new("");
    installation.env.push(("ACPGATE_LOG".into(), "trace".into()));
    let gateway = installation.start().await;
    let (mut client, session) = Client::with_session(&gateway.endpoint("scripted"), Http1).await;
    client.prompt(&session, "say private\nstderr private\ncrash 1").await.unwrap_err();

    let log = gateway.log();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        lines.iter().any(|line| line["session"] == session
            && line["tenant"] == "acme"
            && line["level"] == "WARN"),
        "{log}"
    );
    assert!(!log.contains("private") && !log.contains(&gateway.token));
}

#[tokio::test]
async fn headers_that_are_too_large_or_too_slow_are_refused() {
    let gateway = Gateway::start("limits.headers_timeout = '1s'").await;
    let request = gateway.endpoint("").http(Http1).get(format!("{}/healthz", gateway.url));
    assert_eq!(request.header("x-padding", "x".repeat(70_000)).send().await.unwrap().status(), 431);

    for start in ["", "GET /healthz HTTP/1.1\r\nhost: gateway\r\nx-slow: "] {
        let mut socket = TcpStream::connect(gateway.url.replace("http://", "")).await.unwrap();
        socket.write_all(start.as_bytes()).await.unwrap();
        let closed =
            tokio::time::timeout(std::time::Duration::from_secs(30), socket.read(&mut [0])).await;
        assert_eq!(closed.unwrap().unwrap(), 0);
    }
}

#[tokio::test]
async fn connections_and_requests_past_their_limits_are_refused() {
    let (gateway, mut client, session) =
        session("limits = { connections = 1, requests = 2 }").await;
    assert_has(gateway.endpoint("scripted").websocket().await.unwrap_err(), "503");

    for _ in 0..2 {
        client.start("_never", json!({ "sessionId": session })).await;
    }
    assert_eq!(reason(&client.call_on("_echo", &session).await), "at_capacity");
    drop(client);
    eventually("the place is free", async || {
        gateway.endpoint("scripted").websocket().await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn large_messages_past_the_shared_budget_are_refused_and_small_ones_pass() {
    let (gateway, mut client, session) =
        session("limits = { message = '1MiB', messages_in_flight = '2MiB' }").await;
    let (endpoint, http) = (gateway.endpoint("scripted"), gateway.endpoint("").http(Http2));
    let status_of_large = async || {
        let request = http
            .post(&endpoint.url)
            .bearer_auth(&gateway.token)
            .header("content-type", "application/json");
        request.body(" ".repeat(600_000)).send().await.unwrap().status()
    };
    let head = "POST /acp HTTP/1.1\r\nhost: g\r\ncontent-type: application/json\r\ncontent-length: 2090000";
    let unfinished = format!(
        "{head}\r\nauthorization: Bearer {}\r\n\r\n{}",
        gateway.token,
        " ".repeat(2_000_000)
    );
    let mut slow = Vec::new();
    // Whichever of the two reaches the limit is refused, so the unfinished one may need another try.
    eventually("the budget is taken", async || {
        let refused = status_of_large().await == 503;
        let mut socket = TcpStream::connect(gateway.url.replace("http://", "")).await.unwrap();
        socket.write_all(unfinished.as_bytes()).await.ok();
        slow.push(socket);
        refused
    })
    .await;
    assert_eq!(client.run(&session, "say small").await, "small");
    drop(slow);
    eventually("the budget is free", async || status_of_large().await == 400).await;
}
