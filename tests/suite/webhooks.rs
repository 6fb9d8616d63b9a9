//! Webhooks. The example in `real` checks their signatures with the specification's own library.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use axum::http::{HeaderMap, StatusCode};
use tokio::sync::mpsc;

use crate::support::*;

/// Returns its URL, the id and body of each request, and whether it fails.
async fn receiver() -> (String, mpsc::Receiver<(String, Value)>, Arc<AtomicBool>) {
    let ((sender, requests), fails) = (mpsc::channel(64), Arc::new(AtomicBool::new(false)));
    let is_failing = fails.clone();
    let receive = async move |headers: HeaderMap, axum::Json(body): axum::Json<Value>| {
        let status = if is_failing.load(Ordering::Relaxed) {
            StatusCode::INTERNAL_SERVER_ERROR
        } else {
            StatusCode::OK
        };
        sender.send((headers["webhook-id"].to_str().unwrap().to_owned(), body)).await.ok();
        status
    };
    (serve(axum::Router::new().fallback(receive)).await, requests, fails)
}

async fn until_failure(admin: &User, text: &str) {
    eventually(text, async || {
        admin.must("GET /v1/tenants/acme", Value::Null).await["webhook"]["lastFailure"]
            .to_string()
            .contains(text)
    })
    .await;
}

#[tokio::test]
async fn an_event_is_tried_again_under_its_id_across_a_restart_and_holds_nothing_that_was_said() {
    let (url, mut requests, fails) = receiver().await;
    let ca = PrivateCa::new();
    let url = ca.secure("localhost", &url).await;
    let mut installation = Installation::new(&format!(
        "egress.ca_file = 'ca.pem'\ntenants.acme.webhook = {{ url = '{url}', secret.env = 'SECRET' }}"
    ));
    installation.env.push(("SECRET".into(), format!("whsec_{}\r\n", "abcd".repeat(8))));
    ca.install(&installation);
    let mut gateway = installation.start().await;
    let (mut other, theirs) = User::new(&gateway, "globex", "gus", "sessions").session().await;
    other.run(&theirs, "say theirs").await;

    let session = RestSession::create(&gateway, json!({ "metadata": { "job": "7" } })).await;
    let turn = session.turn("say private\nask").await;
    let (_, asked) = requests.recv().await.unwrap();
    assert_eq!(
        (&asked["type"], &asked["data"]["turnId"]),
        (&json!("question.opened"), &turn["id"])
    );
    fails.store(true, Ordering::Relaxed);
    session
        .must(
            &format!("POST /permissions/{}", asked["data"]["questionId"].as_str().unwrap()),
            json!({ "allow": true }),
        )
        .await;
    let first = requests.recv().await.unwrap();
    until_failure(&User::operator(&gateway), "500").await;
    gateway.restart(Signal::KILL).await;
    fails.store(false, Ordering::Relaxed);

    assert_eq!(requests.recv().await.unwrap(), first);
    let data = &first.1["data"];
    assert_eq!(
        (&data["sessionId"], &data["stopReason"], &data["metadata"]["job"]),
        (&json!(session.id), &json!("end_turn"), &json!("7"))
    );
    assert!(!format!("{asked}{data}").contains("private"));
}

#[tokio::test]
async fn a_tenants_webhook_reaches_a_private_address_only_if_the_operator_names_it() {
    let (url, mut requests, _) = receiver().await;
    let gateway = Gateway::start("").await;
    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let set = async |body| admin.send("PUT /v1/tenants/acme/webhook", body).await;
    assert_eq!(set(json!({ "url": url })).await.0, 403);
    assert_eq!(set(json!({ "url": "ftp://localhost" })).await.0, 400);
    let named = url.replace("127.0.0.1", "localhost");
    assert_has(set(json!({ "url": named, "secret": "short" })).await.1, "24 to 64 bytes");
    let secret = set(json!({ "url": named })).await.1["secret"].as_str().unwrap().to_owned();

    RestSession::create(&gateway, json!({})).await.turn("say hello").await;
    until_failure(&admin, "private address").await;
    assert!(requests.is_empty() && !any_file_holds(&gateway.path("data"), &secret));
    gateway.configure("egress.webhook_hosts = ['127.0.0.1:*', '[::1]:*']");
    gateway.reload().await;
    assert_eq!(requests.recv().await.unwrap().1["type"], "turn.ended");
}
