//! A tenant's quotas refuse it, say when to retry, and leave other tenants alone.

use crate::support::*;

/// Returns how long it says to wait.
#[track_caller]
pub(crate) fn assert_exceeded<T: std::fmt::Debug>(outcome: Result<T, Value>, quota: &str) -> u64 {
    assert_eq!(reason(&outcome), "quota_exceeded");
    let error = outcome.unwrap_err();
    assert_has(&error["message"], quota);
    error["data"]["retryAfterMs"].as_u64().unwrap()
}

async fn assert_others_work(gateway: &Gateway) {
    let (mut client, session) = User::new(gateway, "globex", "gus", "sessions").session().await;
    assert_eq!(client.run(&session, "say fine").await, "fine");
}

#[tokio::test]
async fn active_sessions_are_counted_across_a_restart_and_idle_ones_give_way_once_unreserved() {
    let (mut gateway, _, first) = session("tenants.default.max_active_sessions = 1").await;
    gateway.restart(Signal::TERM).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    client.load(&first).await.unwrap();
    assert_exceeded(client.new_session().await, "1 active sessions");
    assert_others_work(&gateway).await;
    client.call_on("session/close", &first).await.unwrap();
    client.new_session().await.unwrap();
    assert_exceeded(client.prompt(&first, "").await, "1 active sessions");

    let (_gateway, mut client, first) =
        session("tenants.acme.max_active_sessions = 1\nlifecycle.reuse_grace = '0s'").await;
    let second = client.new_session().await.unwrap();
    client.start_turn(&second, "wait").await;
    assert_exceeded(client.prompt(&first, "").await, "1 active sessions");
}

#[tokio::test]
async fn stored_sessions_are_counted_even_as_they_are_made_at_once() {
    let mut gateway = Gateway::start("tenants.default.max_sessions = 2").await;
    let create = async |endpoint| Client::connect(&endpoint, WebSocket).await.new_session().await;
    let made =
        futures_util::future::join_all((0..5).map(|_| create(gateway.endpoint("scripted")))).await;
    let made = Vec::from_iter(made.into_iter().flatten());
    assert_eq!(made.len(), 2);

    gateway.restart(Signal::INT).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    assert_exceeded(client.new_session().await, "2 stored sessions");
    assert_others_work(&gateway).await;
    client.call_on("session/delete", &made[0]).await.unwrap();
    client.new_session().await.unwrap();
}

#[tokio::test]
async fn connections_are_counted() {
    let (gateway, client, _) = session("tenants.default.max_connections = 1").await;
    let refusal = refusal_of(&gateway.endpoint("scripted")).await;
    assert!(refusal.contains("429") && refusal.contains("retry-after"), "{refusal}");
    assert_others_work(&gateway).await;
    drop(client);
    eventually("the place is free", async || {
        gateway.endpoint("scripted").websocket().await.is_ok()
    })
    .await;
}

#[tokio::test]
async fn past_the_prompt_rate_a_prompt_can_still_join_its_turn() {
    let (gateway, mut client, session) = session("tenants.default.prompts_per_minute = 1").await;
    client.start_prompt_as(&session, "turn", "wait").await;
    assert!(
        (1..=60_001)
            .contains(&assert_exceeded(client.prompt(&session, "").await, "1 prompts a minute"))
    );
    let again = client.start_prompt_as(&session, "turn", "wait").await;
    client.cancel(&session).await;
    assert_eq!(client.stop_reason(again).await.unwrap(), "cancelled");
    assert_others_work(&gateway).await;
}

#[tokio::test]
async fn past_the_request_rate_a_cancel_still_gets_through() {
    for transport in [WebSocket, Http1] {
        let gateway = Gateway::start("").await;
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        let turn = client.start_turn(&session, "wait").await;
        User::operator(&gateway)
            .must("PUT /v1/tenants/acme", json!({ "requests_per_minute": 1 }))
            .await;
        client.list().await;
        assert_exceeded(client.call("session/list", json!({})).await, "1 requests a minute");
        let response = User::new(&gateway, "acme", "bob", "sessions")
            .request("GET /v1/usage")
            .send()
            .await
            .unwrap();
        assert!(response.status() == 429 && response.headers().contains_key("retry-after"));

        client.cancel(&session).await;
        assert_eq!(client.stop_reason(turn).await.unwrap(), "cancelled");
        assert_others_work(&gateway).await;
    }
}

#[tokio::test]
async fn disk_is_summed_over_sessions_awake_and_asleep() {
    let (mut gateway, mut client, first) = session("tenants.default.max_disk = '3MB'").await;
    client.run(&first, "fill big 2000000").await;
    client.call_on("session/close", &first).await.unwrap();
    let operator = User::operator(&gateway);
    eventually("it is measured", async || {
        operator.must("GET /v1/tenants/acme", Value::Null).await["inUse"]["disk"].as_u64()
            > Some(2_000_000)
    })
    .await;

    gateway.configure("tenants.default.max_disk = '3MB'\nlimits.disk_check = '100ms'");
    gateway.restart(Signal::INT).await;
    let (mut client, second) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    assert_exceeded(client.prompt(&second, "fill big 2000000\nhang").await, "of disk");
    assert_exceeded(client.new_session().await, "of disk");
    assert_others_work(&gateway).await;
    client.call_on("session/delete", &first).await.unwrap();
    client.run(&second, "").await;
}

#[tokio::test]
async fn files_that_hide_in_deep_folders_count_and_their_session_does_not_wake() {
    let (gateway, mut client, session) = session("").await;
    std::fs::create_dir_all(gateway.workspace(&"d/".repeat(300))).unwrap();
    client.call_on("session/close", &session).await.unwrap();
    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let counted = async || {
        admin.must("GET /v1/tenants/acme", Value::Null).await["inUse"]["disk"].as_u64()
            >= Some(10 << 30)
    };
    eventually("they are counted", counted).await;
    assert_has(client.prompt(&session, "").await.unwrap_err(), "nested too deeply");
}
