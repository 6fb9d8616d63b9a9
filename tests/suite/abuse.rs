//! Clients and agents that are slow, endless or many are dropped, in bounded memory.

use std::time::Duration;

use acpgate_tests::PATIENCE;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::support::*;

/// Sends `start`, and then `more` again and again. Returns what came back before it was dropped.
async fn pester(gateway: &Gateway, start: &str, more: &[u8], pause: Duration) -> String {
    let (mut reading, mut writing) =
        TcpStream::connect(gateway.url.replace("http://", "")).await.unwrap().into_split();
    let (start, more) = (start.to_owned(), more.to_owned());
    let sending = tokio::spawn(async move {
        let mut sent = writing.write_all(start.as_bytes()).await;
        while sent.is_ok() {
            sleep(pause).await;
            sent = writing.write_all(&more).await;
        }
    });
    let mut answer = Vec::new();
    timeout(PATIENCE, reading.read_to_end(&mut answer)).await.expect("it is dropped").ok();
    sending.abort();
    String::from_utf8_lossy(&answer).into()
}

#[tokio::test]
async fn slow_and_endless_requests_are_dropped() {
    let (gateway, mut client, session) =
        session("limits = { headers_timeout = '1s', message = '1MiB' }").await;
    let (before, slowly, flood) =
        (peak_mb(&gateway), Duration::from_millis(100), vec![b'x'; 1 << 16]);
    let post = format!(
        "POST /acp HTTP/1.1\r\nhost: g\r\ncontent-type: application/json\r\nauthorization: Bearer {}\r\n",
        gateway.token
    );
    let chunk = [b"10000\r\n", &flood[..], b"\r\n"].concat();

    pester(&gateway, &post, b"x-slow: x\r\n", slowly).await;
    pester(&gateway, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"", slowly).await;
    pester(&gateway, "GET /", &flood, Duration::ZERO).await;
    pester(&gateway, &format!("{post}transfer-encoding: chunked\r\n\r\n"), &chunk, Duration::ZERO)
        .await;
    assert_has(
        pester(&gateway, &format!("{post}content-length: 100000\r\n\r\n"), b" ", slowly).await,
        "came too slowly",
    );

    assert_eq!(reason(&client.prompt(&session, "endless").await), "message_too_large");
    assert!(peak_mb(&gateway) < before + 32, "it grew from {before} MB to {}", peak_mb(&gateway));
}

#[tokio::test]
async fn deep_nesting_overflows_nothing_wherever_it_comes() {
    let (gateway, mut client, session) = session("").await;
    let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
    for method in ["initialize", "session/new", "session/set_mode"] {
        let request = format!(
            r#"{{"jsonrpc":"2.0","id":"deep","method":"{method}","params":{{"sessionId":"{session}","cwd":"/","modeId":{deep}}}}}"#
        );
        client.wire.send(request, None).await.unwrap();
        assert_eq!(
            client.take(|message| message["id"] == "deep").await["error"]["code"]
                .as_i64()
                .map(|code| code / 100),
            Some(-326)
        );
    }
    let response = User::operator(&gateway)
        .request("PUT /v1/tenants/acme")
        .body(format!(r#"{{"rules":{deep}}}"#))
        .send()
        .await;
    assert_eq!(response.unwrap().status(), 400);
    let script = format!(
        r#"print {{"jsonrpc":"2.0","method":"session/update","params":{{"sessionId":"agents-own-id","update":{{"sessionUpdate":"config_option_update","configOptions":{deep}}}}}}}"#
    );
    assert_eq!(client.run(&session, &format!("{script}\nsay fine")).await, "fine");
}

#[tokio::test]
async fn a_thousand_connections_without_a_token_are_dropped_and_hold_nobody_up() {
    let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    files.current = files.maximum;
    rustix::process::setrlimit(rustix::process::Resource::Nofile, files).unwrap();
    let (gateway, mut client, session) = session("limits.headers_timeout = '3s'").await;
    let before = peak_mb(&gateway);

    let large = format!("GET /acp HTTP/1.1\r\nx: {}", "x".repeat(900_000));
    let starts = ["", &large, "GET /acp HTTP/1.1\r\nhost: g\r\n\r\n"];
    let crowd = (0..1000).map(|at| pester(&gateway, starts[at % 3], b"", Duration::from_secs(1)));
    let (answers, said) = tokio::join!(
        futures_util::future::join_all(crowd),
        client.run(&session, "sleep 1000\nsay fine")
    );
    assert_eq!(
        (said.as_str(), answers.iter().filter(|answer| answer.starts_with("HTTP/1.1 401")).count()),
        ("fine", 333)
    );
    assert!(peak_mb(&gateway) < before + 64, "it grew from {before} MB to {}", peak_mb(&gateway));
}
