//! The model route, against a provider of the test's own.

use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::StreamExt;
use tokio::sync::Semaphore;

use crate::support::*;

const KEY: &str = "the-real-key";

/// Answers `first`, and `second` once it is allowed to. A body with `fail` in it gets 529.
#[derive(Clone)]
struct Provider {
    requests: Arc<Mutex<Vec<(Parts, String)>>>,
    may_finish: Arc<Semaphore>,
}

impl Provider {
    async fn start(may_finish: usize, settings: &str) -> (Self, Gateway, Client, String) {
        let provider =
            Self { requests: Arc::default(), may_finish: Semaphore::new(may_finish).into() };
        let handler = provider.clone();
        let url = serve(axum::Router::new().fallback(|request| handler.answer(request))).await;
        let (gateway, client, session) = route_to(&format!("{url}/base/"), settings).await;
        (provider, gateway, client, session)
    }

    async fn answer(
        self,
        request: Request,
    ) -> Result<(StatusCode, [(&'static str, &'static str); 1], Body), ()> {
        let (head, body) = request.into_parts();
        let body =
            String::from_utf8(axum::body::to_bytes(body, usize::MAX).await.map_err(drop)?.into())
                .unwrap();
        let status =
            if body.contains("fail") { StatusCode::from_u16(529).unwrap() } else { StatusCode::OK };
        self.requests.lock().unwrap().push((head, body));
        let second = async move { self.may_finish.acquire().await.map(|_| "second") };
        let pieces =
            futures_util::stream::iter([Ok("first")]).chain(futures_util::stream::once(second));
        Ok((status, [("set-cookie", "account=1")], Body::from_stream(pieces)))
    }
}

async fn route_to(url: &str, settings: &str) -> (Gateway, Client, String) {
    let route = [
        "api = 'anthropic'",
        "api_key.file = 'key'",
        &format!("base_url = '{url}'"),
        "env.MODEL_URL = '{model_url}'",
    ];
    let route: String = route.map(|line| format!("agents.scripted.{line}\n")).concat();
    let installation = Installation::new(&format!("{route}{settings}"));
    std::fs::write(installation.path("key"), format!("\u{feff}{KEY}\r\n")).unwrap();
    let gateway = installation.start().await;
    let (client, session) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    (gateway, client, session)
}

#[tokio::test]
async fn a_call_gets_the_real_key_outside_the_sandbox_and_its_answer_streams() {
    let (provider, gateway, mut client, session) = Provider::start(0, "").await;
    let turn =
        client.start_prompt(&session, r#"model POST /v1/messages?beta=true {"model":"m"}"#).await;
    client.until_said("first").await;
    provider.may_finish.add_permits(1);
    client.until_said("second").await;
    client.finish(turn).await.unwrap();

    let (head, body) = provider.requests.lock().unwrap().remove(0);
    assert_eq!(
        (head.uri.to_string().as_str(), body.as_str()),
        ("/base/v1/messages?beta=true", r#"{"model":"m"}"#)
    );
    assert_eq!(
        (head.headers["x-api-key"].as_bytes(), head.headers["anthropic-version"].as_bytes()),
        (KEY.as_bytes(), &b"1"[..])
    );
    assert!(!head.headers.contains_key("authorization"));

    let seen =
        client.run(&session, "env\nread /proc/self/environ\nmodel POST /v1/messages {}").await;
    assert!(
        seen.contains("200 OK") && !seen.contains(KEY) && !seen.contains("account=1"),
        "{seen}"
    );
    assert!(!any_file_holds(&gateway.path("data"), KEY) && !gateway.log().contains(KEY));
}

#[tokio::test]
async fn only_inference_without_the_providers_tools_goes_through_at_any_size() {
    let (provider, _gateway, mut client, session) = Provider::start(1, "").await;
    let body = |size, rest| format!(r#"{{"system":"{}"{rest}}}"#, "x".repeat(size));
    let search = r#","tools":[{"type":"web_search_20250305"}]"#;
    for request in [
        "GET /v1/messages".into(),
        "POST /v1/files {}".into(),
        "POST /v1/messages/batches {}".into(),
        "POST /v1/messages/../files {}".into(),
        format!("POST /v1/messages {}", body(10, search)),
        format!("POST /v1/messages {}", body(3_000_000, search)),
    ] {
        assert_has(client.run(&session, &format!("model {request}")).await, "HTTP/1.1 403");
    }
    assert_eq!(provider.requests.lock().unwrap().len(), 0);

    for size in [60_000, 70_000, 3_000_000] {
        assert_has(
            client.run(&session, &format!("model POST /v1/messages {}", body(size, ""))).await,
            "second",
        );
        assert!(provider.requests.lock().unwrap().remove(0).1 == body(size, ""));
    }
}

#[tokio::test]
async fn calls_past_the_limit_are_refused() {
    let (_provider, _gateway, mut client, session) =
        Provider::start(0, "limits.model_calls = 2").await;
    client.start_prompt(&session, &"background model POST /v1/messages {}\n".repeat(3)).await;
    client.until_said("too many model calls").await;
    client.until_said("first").await;
    client.until_said("first").await;
}

#[tokio::test]
async fn a_warm_agent_gets_no_model() {
    let (provider, gateway, ..) = Provider::start(1, "agents.scripted.env.QUIRK = 'eager'").await;
    assert!(any_file_holds(&gateway.path("data/folders"), "serves no session yet"));
    assert_eq!(provider.requests.lock().unwrap().len(), 0);
}

#[tokio::test]
async fn a_model_that_keeps_failing_is_reported_while_the_agent_retries() {
    let (_provider, _gateway, mut client, session) = Provider::start(1, "").await;
    client
        .start_prompt(&session, &("model POST /v1/messages {\"fail\":1}\n".repeat(2) + "hang"))
        .await;
    client.until_said("The model keeps failing: the provider answered 529").await;

    let (_ours, port) = closed_port();
    let (gateway, mut client, session) = route_to(&format!("http://127.0.0.1:{port}"), "").await;
    client.start_prompt(&session, &("model POST /v1/messages {}\n".repeat(2) + "hang")).await;
    client.until_said("HTTP/1.1 502").await;
    client.until_said("The model keeps failing: 127.0.0.1 cannot be reached").await;
    assert_has(session_log(&gateway, &session).await, "a model call failed");
}

#[tokio::test]
async fn a_call_that_a_restart_cuts_cannot_pass_for_whole_and_the_next_waits_for_the_gateway() {
    let (provider, mut gateway, mut client, session) = Provider::start(0, "").await;
    let call = "model POST /v1/messages {}";
    client.start_prompt_as(&session, "turn", &format!("{call}\nsay |\nwrite cut x\n{call}")).await;
    client.until_said("first").await;
    gateway.end(Signal::KILL);
    eventually("the call has ended", async || gateway.workspace("cut").exists()).await;
    provider.may_finish.add_permits(2);

    gateway.restart(Signal::KILL).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    client.load(&session).await.unwrap();
    client.prompt(&session, "").await.unwrap();
    let said = client.said().concat();
    let (cut, next) = said.split_once('|').unwrap();
    assert!(
        cut.to_lowercase().contains("transfer-encoding: chunked") && !cut.ends_with("0\r\n\r\n"),
        "{cut}"
    );
    assert!(next.contains("200 OK") && next.ends_with("second\r\n0\r\n\r\n"), "{next}");
}
