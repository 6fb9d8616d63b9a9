//! Idleness, eviction, waking and the timers.

use std::time::Duration;

use crate::support::*;

const QUICK_EVICTION: &str = "lifecycle = { idle_ttl = '1s', heartbeat_timeout = '5s' }\n";

/// Case 3.
#[tokio::test]
async fn an_evicted_session_wakes_with_its_memory_files_mode_and_model() {
    let (gateway, mut client, session) = session(QUICK_EVICTION).await;
    client
        .call("session/set_mode", json!({ "sessionId": session, "modeId": "plan" }))
        .await
        .unwrap();
    client
        .call(
            "session/set_config_option",
            json!({ "sessionId": session, "configId": "model", "value": "large" }),
        )
        .await
        .unwrap();
    client.run(&session, "remember blue\nwrite a.txt kept\nwrite /tmp/b lost").await;
    until_asleep(&gateway).await;
    assert_eq!(gateway.processes(), [], "an open connection keeps no agent");
    drop(client);

    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let loaded = client.load(&session).await.unwrap();
    assert_eq!(
        (&loaded["modes"]["currentModeId"], &loaded["configOptions"][0]["currentValue"]),
        (&json!("plan"), &json!("large"))
    );
    assert_eq!(client.said(), ["written", "written"]);

    client.prompt(&session, "recall\nread a.txt\nlist /tmp\nreceived session/set_mode\nreceived session/set_config_option").await.unwrap();
    let said = client.said();
    assert_eq!(said[..3], ["blue\n", "kept", ""], "the agent's own replay is dropped");
    assert_has(&said[3], r#""modeId":"plan""#);
    assert_has(&said[4], r#""value":"large""#);
}

#[tokio::test]
async fn an_agent_is_reused_between_turns_and_connections() {
    let (gateway, mut client, session) = session("").await;
    client.run(&session, "write /tmp/mark same").await;
    drop(client);
    let mut client = Client::connect(&gateway.endpoint("scripted"), Http2).await;
    assert_eq!(client.run(&session, "read /tmp/mark").await, "same");
}

#[tokio::test]
async fn an_agent_that_can_only_resume_is_resumed() {
    let (_gateway, mut client, session) =
        session("agents.scripted.env.QUIRK = 'resume-only'").await;
    client.run(&session, "remember blue").await;
    client.call_on("session/close", &session).await.unwrap();
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

/// Case 23.
#[tokio::test]
async fn a_conversation_that_cannot_be_restored_is_reported_once_and_the_files_stay() {
    for quirk in ["fail-load", "no-load"] {
        let (_gateway, mut client, session) =
            session(&format!("agents.scripted.env.QUIRK = '{quirk}'")).await;
        client.call_on("session/close", &session).await.unwrap();
        client.run(&session, "remember blue\nwrite a.txt kept").await;
        client.call_on("session/close", &session).await.unwrap();

        assert_eq!(reason(&client.prompt(&session, "write b.txt never").await), "context_lost");
        assert_eq!(client.run(&session, "recall\nlist /workspace").await, "a.txt");
    }
}

/// Case 23.
#[tokio::test]
async fn a_client_that_missed_the_loss_of_its_context_reads_of_it_in_the_history() {
    let (gateway, mut client, session) = session("agents.scripted.env.QUIRK = 'fail-load'").await;
    client.run(&session, "").await;
    client.call_on("session/close", &session).await.unwrap();
    client.prompt(&session, "say never").await.unwrap_err();

    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    client.load(&session).await.unwrap();
    assert_has(
        client.said().concat(),
        "The turn failed: the agent could not restore this conversation",
    );
}

#[tokio::test]
async fn a_session_that_kills_every_agent_that_loads_it_is_not_stuck_for_ever() {
    let (_gateway, mut client, session) = session("agents.scripted.env.QUIRK = 'crash-load'").await;
    client.run(&session, "say hi").await;
    client.call_on("session/close", &session).await.unwrap();
    for expected in ["agent_start_failed", "agent_start_failed", "context_lost"] {
        assert_eq!(reason(&client.prompt(&session, "say hi").await), expected);
    }
    assert_eq!(client.run(&session, "say afresh").await, "afresh");
}

/// Case 8. That the grace is whole to the millisecond is tested on the machine's virtual clock.
#[tokio::test]
async fn a_silent_turn_outlasts_idle_ttl_and_its_agent_then_gets_a_full_grace() {
    let (gateway, mut client, session) = session("lifecycle.idle_ttl = '3s'").await;
    assert_eq!(client.run(&session, "sleep 6000\nsay done").await, "done");
    let ended = std::time::Instant::now();
    until_asleep(&gateway).await;
    assert!(ended.elapsed() > Duration::from_secs(2));
}

/// Case 9.
#[tokio::test]
async fn work_in_the_background_keeps_the_agent() {
    let (gateway, mut client, session) =
        session("lifecycle = { idle_ttl = '3s', heartbeat_timeout = '5s' }").await;
    client.run(&session, "spawn burn 8000").await;
    until_asleep(&gateway).await;
    assert_eq!(client.run(&session, "read burnt").await, "done");
}

/// Case 10. The prompts sweep across the moment of eviction.
#[tokio::test]
async fn a_prompt_that_meets_an_eviction_runs_once() {
    let gateway = Gateway::start("lifecycle = { idle_ttl = '10ms', reuse_grace = '0s' }").await;
    let racers = (0..4).map(async |racer| {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
        let mut sandboxes = 0;
        for round in 0..8 {
            tokio::time::sleep(Duration::from_millis(40 * (4 * round + racer))).await;
            let said =
                client.run(&session, "write runs x\nwrite /tmp/runs x\nread /tmp/runs").await;
            sandboxes += usize::from(said == "writtenwrittenx");
        }
        assert_eq!(client.run(&session, "read runs").await, "x".repeat(8));
        sandboxes
    });
    let sandboxes: usize = futures_util::future::join_all(racers).await.into_iter().sum();
    assert!(
        (5..32).contains(&sandboxes),
        "some prompts must find the old agent and some a new one, not {sandboxes} of 32"
    );
}

#[tokio::test]
async fn a_turn_past_its_timeout_fails_and_the_session_goes_on() {
    let (_gateway, mut client, session) =
        session("lifecycle = { turn_timeout = '4s', cancel_grace = '200ms' }").await;
    assert_eq!(reason(&client.prompt(&session, "remember blue\nhang").await), "turn_timeout");
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

#[tokio::test]
async fn an_old_sandbox_is_retired_between_turns_and_not_in_one() {
    let (gateway, mut client, session) = session("lifecycle.max_lifetime = '3s'").await;
    assert_eq!(
        client.run(&session, "spawn burn 600000\nsleep 4000\nsay done").await,
        "spawneddone"
    );
    until_asleep(&gateway).await;
}

#[tokio::test]
async fn a_session_past_its_disk_or_journal_limit_is_stopped_with_the_limit() {
    let (_gateway, mut client, session) =
        session("limits = { disk = '1MiB', disk_check = '200ms', journal = '1MiB' }").await;
    let failed = client.prompt(&session, "fill big 3000000\nhang").await;
    assert_eq!(reason(&failed), "quota_exceeded");
    assert_has(failed.unwrap_err(), "files passed the limit of 1.0 MiB");
    assert_has(client.prompt(&session, "").await.unwrap_err(), "passed twice the limit");

    let session = client.new_session().await.unwrap();
    for script in ["stream 1000000", "say more"] {
        assert_has(
            client.prompt(&session, script).await.unwrap_err(),
            "journal passed the limit of 1.0 MiB",
        );
    }
}

#[tokio::test]
async fn no_agent_starts_on_a_disk_that_is_down_to_its_reserve() {
    let installation = Installation::new("limits.disk_reserve = '1000TiB'");
    let gateway = installation.start().await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    assert_has(client.new_session().await.unwrap_err(), "disk is nearly full");
}
