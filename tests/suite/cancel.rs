//! Cancelling a turn.

use std::time::{Duration, Instant};

use crate::support::*;

#[tokio::test]
async fn an_agent_that_obeys_a_cancel_is_kept_and_the_answer_is_cancelled_whatever_it_says() {
    let (_gateway, mut client, session) = session("lifecycle.cancel_grace = '60s'").await;
    client.run(&session, "write /tmp/mark same").await;
    for script in ["sleep 600000", "wait"] {
        let turn = client.start_turn(&session, script).await;
        let queued = client.start_prompt(&session, "write /tmp/mark !").await;
        client.cancel(&session).await;
        for id in [turn, queued] {
            assert_eq!(client.stop_reason(id).await.unwrap(), "cancelled");
        }
    }
    client.cancel(&session).await;
    assert_eq!(
        client.run(&session, "read /tmp/mark").await,
        "same",
        "a cancel outside a turn is dropped"
    );
}

/// Case 11.
#[tokio::test]
async fn cancel_kills_a_hung_agent_after_the_grace() {
    let (gateway, mut client, session) = session("").await;
    client.run(&session, "remember blue\nspawn rest").await;
    let turn = client.start_turn(&session, "hang").await;
    assert_eq!(gateway.processes().len(), 3);

    let cancelled = Instant::now();
    client.cancel(&session).await;
    assert_eq!(client.stop_reason(turn).await.unwrap(), "cancelled");
    assert!(cancelled.elapsed() >= Duration::from_secs(2));
    assert!(gateway.processes().iter().all(|(_, name)| name != "agent"));
    until_asleep(&gateway).await;
    assert_eq!(gateway.processes(), []);
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

#[tokio::test]
async fn a_flood_does_not_delay_a_cancel() {
    let (_gateway, mut client, session) = session("lifecycle.cancel_grace = '50ms'").await;
    let turn = client.start_turn(&session, "stream 1000000000").await;
    client.cancel(&session).await;
    loop {
        let message = client.wire.receive().await.unwrap();
        if message.starts_with(format!(r#"{{"jsonrpc":"2.0","id":{turn},"#).as_bytes()) {
            break assert_has(String::from_utf8_lossy(&message), r#""stopReason":"cancelled""#);
        }
    }
}

/// Case 14.
#[tokio::test]
async fn a_cancel_while_the_agent_starts_is_answered_before_it_has_and_the_prompt_never_runs() {
    let (gateway, mut client, session) = session("agents.scripted.env.START_MS = '3000'").await;
    client.call_on("session/close", &session).await.unwrap();

    let turn = client.start_prompt(&session, "write ran yes").await;
    client.cancel(&session).await;
    assert_eq!(client.stop_reason(turn).await.unwrap(), "cancelled");
    assert_eq!(gateway.log().matches("a session got an agent").count(), 1);
    assert_eq!(client.run(&session, "list /workspace").await, "");
}

#[tokio::test]
async fn close_and_delete_cancel_first() {
    let (gateway, mut client, session) = session("lifecycle.cancel_grace = '200ms'").await;
    for method in ["session/close", "session/delete"] {
        let turn = client.start_turn(&session, "hang").await;
        client.call_on(method, &session).await.unwrap();
        assert_eq!(
            client.inbox,
            [json!({ "jsonrpc": "2.0", "id": turn, "result": { "stopReason": "cancelled" } })]
        );
        client.inbox.clear();
        until_asleep(&gateway).await;
    }
}
