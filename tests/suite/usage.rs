//! Whose key a model call is made with, and what it is counted as.

use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use futures_util::{StreamExt, stream};

use crate::quotas::assert_exceeded;
use crate::support::*;

const CALL: &str = r#"model POST /v1/messages {"model":"small"}"#;
const EVENTS: [&str; 3] = [
    r#"{"message":{"model":"small-1","usage":{"input_tokens":100,"cache_read_input_tokens":20,"cache_creation_input_tokens":3,"output_tokens":1}}}"#,
    r#"{"delta":{"text":"forty bytes of text, give or take none.."}}"#,
    r#"{"usage":{"output_tokens":7}}"#,
];

/// A provider that stalls before its last event if the body says `stall`, and quotes a key that has
/// `wrong` in it. Also returns the headers that it gets.
async fn start(settings: &str) -> (Gateway, Arc<Mutex<Vec<HeaderMap>>>) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let noted = seen.clone();
    let answer = async move |headers: HeaderMap, body: String| {
        let quoted = format!("{headers:?}");
        noted.lock().unwrap().push(headers);
        if quoted.contains("wrong") {
            return Err((StatusCode::UNAUTHORIZED, quoted));
        }
        let events = stream::iter(EVENTS).map(|event| anyhow::Ok(format!("data: {event}\n\n")));
        let events = if body.contains("stall") {
            events.take(2).chain(stream::pending()).boxed()
        } else {
            events.boxed()
        };
        Ok(([("content-type", "text/event-stream")], Body::from_stream(events)))
    };
    let url = serve(axum::Router::new().fallback(answer)).await;
    let route = format!(
        "[agents.scripted]\napi = 'anthropic'\napi_key.file = 'key'\nbase_url = '{url}'\nenv.MODEL_URL = '{{model_url}}'"
    );
    let (top, agent) = settings.split_once("[agent]").unwrap_or((settings, ""));
    let installation = Installation::new(&format!("{top}\n{route}\n{agent}"));
    std::fs::write(installation.path("key"), "planted-operator\n").unwrap();
    std::fs::write(installation.path("globex.key"), "\u{feff}planted-globex\r\n").unwrap();
    (installation.start().await, seen)
}

async fn model_lines(user: &User, count: usize) -> Vec<Value> {
    let lines = async || {
        Vec::from_iter(
            user.all("/v1/usage?").await.into_iter().filter(|line| !line["model"].is_null()),
        )
    };
    eventually("the calls are counted", async || lines().await.len() >= count).await;
    lines().await
}

#[tokio::test]
async fn turns_time_and_tokens_are_counted_by_whom_and_by_model_and_a_cut_stream_is_estimated() {
    let (gateway, _) = start("").await;
    let (ann, bob) = (
        User::new(&gateway, "acme", "ann", "sessions"),
        User::new(&gateway, "acme", "bob", "sessions"),
    );
    let (mut client, session) = ann.session().await;
    client
        .run(&session, &format!("{CALL}\nmodel POST /v1/messages/count_tokens {{}}\nsleep 1000"))
        .await;
    client.start_prompt(&session, &CALL.replace("small", "stall")).await;
    client.until_said("forty bytes").await;
    client.call_on("session/delete", &session).await.unwrap();
    let (mut other, theirs) = bob.session().await;
    other.run(&theirs, "").await;

    let counts = |line: &Value| {
        json!(
            [
                "model",
                "inputTokens",
                "outputTokens",
                "cacheReadTokens",
                "cacheWriteTokens",
                "estimated"
            ]
            .map(|key| &line[key])
        )
    };
    let lines = model_lines(&ann, 2).await;
    assert_eq!(
        Value::from_iter(lines.iter().map(counts)),
        json!([["small-1", 100, 7, 20, 3, false], ["small-1", 100, 10, 20, 3, true]])
    );

    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let sum =
        |lines: &[Value], key| lines.iter().map(|line| line[key].as_f64().unwrap()).sum::<f64>();
    let own = ann.all("/v1/usage?").await;
    assert!(own.iter().all(|line| line["session"] == session && line["agent"] == "scripted"));
    assert!(sum(&own, "turns") == 2.0 && sum(&own, "sandboxSeconds") > 1.0, "{own:?}");
    assert_eq!(
        (admin.all("/v1/usage?subject=ann").await, sum(&admin.all("/v1/usage?").await, "turns")),
        (own, 3.0)
    );
    assert_eq!(
        User::new(&gateway, "globex", "admin", "tenant:admin").all("/v1/usage?").await,
        Vec::<Value>::new()
    );
}

#[tokio::test]
async fn a_spent_budget_ends_the_turn_and_holds_across_a_restart() {
    let (mut gateway, seen) = start("tenants.default.max_tokens_per_month = 200").await;
    let ann = User::new(&gateway, "acme", "ann", "sessions");
    let (mut client, session) = ann.session().await;
    client.run(&session, CALL).await;
    model_lines(&ann, 1).await;
    let spending = client.prompt(&session, &format!("{CALL}\nsleep 1000\n{CALL}\nhang")).await;
    assert!(assert_exceeded(spending, "200 model tokens a month") <= 31 * 24 * 3_600_000);
    assert_eq!(seen.lock().unwrap().len(), 2);

    gateway.restart(Signal::KILL).await;
    assert_exceeded(
        Client::connect(&gateway.endpoint("scripted"), WebSocket).await.prompt(&session, "").await,
        "200 model tokens",
    );
    let (mut other, theirs) = User::new(&gateway, "globex", "gus", "sessions").session().await;
    assert_has(other.run(&theirs, CALL).await, "200 OK");
}

#[tokio::test]
async fn each_tenant_pays_with_its_own_key_and_no_key_can_be_read_back() {
    let (gateway, seen) = start("tenants.globex.model_keys.scripted.file = 'globex.key'").await;
    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let (mut shown, mut sessions) = (String::new(), Vec::new());
    for tenant in ["acme", "globex"] {
        sessions.push(User::new(&gateway, tenant, "ann", "sessions").session().await);
    }
    let mut key_of = async |at: usize| {
        let (client, session) = &mut sessions[at];
        shown += &client.run(session, &format!("{CALL}\nenv")).await;
        seen.lock().unwrap().pop().unwrap()["x-api-key"].to_str().unwrap().to_owned()
    };
    const KEY: &str = "/v1/tenants/acme/model-keys/scripted";
    assert_eq!([key_of(0).await, key_of(1).await], ["planted-operator", "planted-globex"]);
    for key in ["planted-acme", "planted-wrong"] {
        admin.must(&format!("PUT {KEY}"), json!({ "secret": format!("{key}\n") })).await;
        assert_eq!([key_of(0).await, key_of(1).await], [key, "planted-globex"]);
    }
    let mut answers = json!([
        admin.must("GET /v1/tenants/acme", Value::Null).await,
        admin.send(&format!("PUT {KEY}"), json!("planted-bare")).await.1,
        admin.send(&format!("PUT {KEY}"), json!({ "secret": "planted\ntwo lines" })).await.1,
    ]);
    assert_eq!(
        (&answers[0]["modelKeys"], &answers[1]["status"], &answers[2]["status"]),
        (&json!(["scripted"]), &json!(400), &json!(400))
    );
    admin.must(&format!("DELETE {KEY}"), Value::Null).await;
    std::fs::write(gateway.path("key"), "planted-rotated").unwrap();
    eventually("the file is read again", async || key_of(0).await == "planted-rotated").await;

    assert_eq!(
        Value::from_iter(
            model_lines(&admin, 3).await[..3].iter().map(|line| line["ownKey"].clone())
        ),
        json!([false, true, false])
    );
    answers[0] = json!([answers[0], admin.all("/v1/audit?").await]);
    assert_has(&shown, "answered 401, so its key");
    assert!(
        !format!("{shown}{answers}{}", gateway.log()).contains("planted")
            && !any_file_holds(&gateway.path("data"), "planted")
    );
}

#[tokio::test]
async fn a_route_to_a_model_proxy_has_its_own_header_and_models() {
    let settings = "tenants.acme.model_keys.scripted.file = 'key'
        [agent]
        tenant_keys_only = true
        auth_header = 'Authorization'
        headers = { x-team = 'blue' }
        models = ['sm*']";
    let (gateway, seen) = start(settings).await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    assert_has(client.run(&session, CALL).await, "200 OK");
    for body in [r#"{"model":"large"}"#, "{}", r#"{"model":"small","model":"large"}"#] {
        assert_has(
            client.run(&session, &format!("model POST /v1/messages {body}")).await,
            "HTTP/1.1 40",
        );
    }
    let (mut keyless, theirs) = User::new(&gateway, "globex", "gus", "sessions").session().await;
    assert_has(keyless.run(&theirs, CALL).await, "this tenant has no model key");

    let [headers] = &seen.lock().unwrap()[..] else { panic!("one call went through") };
    assert_eq!(
        [&headers["authorization"], &headers["x-team"]],
        ["Bearer planted-operator", "blue"]
    );
    assert!(!headers.contains_key("x-api-key"));
}

#[tokio::test]
async fn a_call_that_a_deployment_cuts_is_counted() {
    let (mut gateway, _) = start("").await;
    let (mut client, session) = User::new(&gateway, "acme", "ann", "sessions").session().await;
    client.start_prompt(&session, &CALL.replace("small", "stall")).await;
    client.until_said("forty bytes").await;
    gateway.restart(Signal::TERM).await;
    let lines = model_lines(&User::new(&gateway, "acme", "ann", "sessions"), 1).await;
    assert_eq!((&lines[0]["inputTokens"], &lines[0]["estimated"]), (&json!(100), &json!(true)));
}

#[tokio::test]
async fn a_revoked_subjects_turn_spends_no_more_and_a_removed_agents_does() {
    let (gateway, seen) = start("").await;
    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let (mut client, session) = User::new(&gateway, "acme", "ann", "sessions").session().await;
    client.start_turn(&session, &format!("ask\n{CALL}")).await;
    let (mut watcher, own) = admin.session().await;
    admin.must("POST /v1/tenants/acme/revocations", json!({ "subject": "ann" })).await;
    watcher.load(&session).await.unwrap();
    let question = watcher.question().await;
    watcher.answer(&question, "allow_once").await;
    watcher.until_said("owner has been barred").await;
    assert_eq!(seen.lock().unwrap().len(), 0);

    let text = std::fs::read_to_string(gateway.path("acpgate.toml")).unwrap();
    std::fs::write(
        gateway.path("acpgate.toml"),
        text.replace("agents.scripted", "agents.new").replace("\"scripted\"", "\"new\""),
    )
    .unwrap();
    assert_has(gateway.reload().await, "was reloaded");
    assert_has(refusal_of(&admin.endpoint).await, "404");
    assert_has(watcher.run(&own, CALL).await, "200 OK");
}
