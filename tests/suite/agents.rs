//! Agents that are noisy, huge, broken or built in.

use crate::support::*;

/// Case 19.
#[tokio::test]
async fn noise_goes_to_the_sessions_log_and_the_session_goes_on() {
    let (gateway, mut client, session) = session("").await;
    let script = "print Welcome!\nprint {\\n  \"jsonrpc\": \"2.0\"\\n}\nprint {\"level\":\"info\"}\nprint [1]\nstderr oops\nsay hi";
    assert_eq!(client.run(&session, script).await, "hi");
    assert_eq!(client.inbox, Vec::<Value>::new());
    for line in ["Welcome!", "  \"jsonrpc\": \"2.0\"", "{\"level\":\"info\"}", "oops"] {
        eventually(line, async || {
            session_log(&gateway, &session).await.lines().any(|logged| logged == line)
        })
        .await;
    }
    assert!(!gateway.log().contains("Welcome!"));
}

/// Case 19.
#[tokio::test]
async fn noise_at_the_start_reaches_the_log_and_blocks_nothing() {
    let (gateway, _client, session) = session("agents.scripted.env.QUIRK = 'noisy'").await;
    assert!(session_log(&gateway, &session).await.starts_with("A banner\nstarting\n"));
}

#[tokio::test]
async fn line_breaks_within_a_message_break_no_framing() {
    let gateway = Gateway::start("").await;
    let (mut client, session) = Client::with_session(&gateway.endpoint("scripted"), Http1).await;
    let script = "print {\"jsonrpc\":\"2.0\",\r\"method\":\"_crlf\"}\r\r\nsay hi";
    let prompt = json!({ "jsonrpc": "2.0", "id": "p", "method": "session/prompt", "params": { "sessionId": session, "prompt": [{ "type": "text", "text": script }] } });
    client.wire.send(format!("{prompt:#}"), Some(&session)).await.unwrap();
    assert_eq!(client.wire.receive().await.unwrap(), r#"{"jsonrpc":"2.0", "method":"_crlf"} "#);
    assert_has(String::from_utf8_lossy(&client.wire.receive().await.unwrap()), r#""text":"hi""#);
}

/// Case 20.
#[tokio::test]
async fn a_30_mb_message_arrives_whole_both_ways() {
    const SIZE: usize = 30_000_000;
    let gateway = Gateway::start("").await;
    for transport in [WebSocket, Http2] {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        assert!(client.run(&session, &format!("big {SIZE}")).await == "x".repeat(SIZE));
        assert_eq!(
            client.run(&session, &format!("count {}", "y".repeat(SIZE))).await,
            SIZE.to_string()
        );
        assert_eq!(client.run(&session, "say small again").await, "small again");
    }
}

/// Case 20.
#[tokio::test]
async fn a_message_past_the_limit_is_refused_and_hurts_no_other_session() {
    let gateway = Gateway::start("limits.message = '1MiB'").await;
    for transport in TRANSPORTS {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        let other = client.new_session().await.unwrap();
        let turn = client.start_prompt(&other, "ask").await;

        assert_eq!(reason(&client.prompt(&session, "big 1100000").await), "message_too_large");
        assert_eq!(
            reason(&client.prompt(&session, &"y".repeat(1_100_000)).await),
            "message_too_large"
        );
        assert_eq!(client.run(&session, "say fine").await, "fine");
        let question = client.question().await;
        client.answer(&question, "allow_once").await;
        assert_eq!(client.stop_reason(turn).await.unwrap(), "end_turn");
    }

    // One that is far past it is not read at all.
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    client.wire.send("y".repeat(2_200_000), None).await.unwrap();
    assert_eq!(client.take(|_| true).await["error"]["data"]["reason"], "message_too_large");
    assert!(!client.read().await);
}

#[tokio::test]
async fn a_crash_ends_the_turn_with_the_code_and_stderr_and_the_next_prompt_wakes_the_session() {
    let (gateway, mut client, session) = session("").await;
    let call = client.start("_never", json!({ "sessionId": session })).await;
    let crashed = client
        .prompt(&session, "remember blue\nspawn rest\nsay last words\nstderr it broke\ncrash 7")
        .await;
    assert_eq!(
        (reason(&crashed), reason(&client.finish(call).await)),
        ("agent_exited", "agent_exited")
    );
    assert_eq!(
        crashed.unwrap_err()["message"],
        "the agent exited with code 7. Its stderr ended with: it broke"
    );
    assert_eq!(client.said(), ["spawned", "last words"]);

    until_asleep(&gateway).await;
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

/// Case 24.
#[tokio::test]
async fn an_agent_that_wants_a_login_is_an_error_that_names_the_key() {
    let gateway = Gateway::start("agents.scripted.env.QUIRK = 'login'").await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let refused = client.new_session().await;
    assert_eq!(reason(&refused), "agent_start_failed");
    assert_has(refused.unwrap_err(), "agents.scripted.api_key");
    assert_eq!(client.list().await, Vec::<Value>::new());
    eventually("nothing is left", async || {
        gateway.folders().is_empty() && gateway.sandboxes().is_empty()
    })
    .await;
}

#[tokio::test]
async fn an_agent_that_is_not_ready_in_time_fails_to_start() {
    for setting in ["START_MS = '600000'", "QUIRK = 'hang-new'"] {
        let gateway = Gateway::start(&format!(
            "lifecycle.start_timeout = '2s'\nagents.scripted.env.{setting}"
        ))
        .await;
        let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
        let refused = client.new_session().await;
        assert_eq!(reason(&refused), "agent_start_failed");
        assert_has(refused.unwrap_err(), "not ready within 2s");
        until_asleep(&gateway).await;
    }
}

/// Case 27.
#[tokio::test]
async fn a_wrong_command_is_named_is_not_retried_in_a_storm_and_hurts_no_other_agent() {
    let settings = "agents.broken = { image = 'scratch', command = ['/nowhere'], warm = 4 }";
    let (gateway, mut working, session) = session(settings).await;
    let mut client = Client::connect(&gateway.endpoint("broken"), WebSocket).await;
    for _ in 0..100 {
        let refused = client.new_session().await;
        assert_eq!(reason(&refused), "agent_start_failed");
        assert_has(refused.unwrap_err(), "cannot run /nowhere: No such file");
    }
    assert!((1..10).contains(&gateway.log().matches("an agent did not start").count()));
    assert_eq!(working.run(&session, "say fine").await, "fine");
}

#[tokio::test]
async fn an_agent_gets_its_environment_files_and_mounts_and_nothing_of_the_gateways() {
    let mut installation = Installation::new("");
    installation.env.push(("GATEWAY_SECRET".into(), "planted".into()));
    for folder in ["docs", "shared"] {
        std::fs::create_dir(installation.path(folder)).unwrap();
        std::fs::write(installation.path(folder).join("a"), folder).unwrap();
        run(std::process::Command::new("chmod")
            .args(["-R", "a+rwX"])
            .arg(installation.path(folder)));
    }
    installation.configure(&format!(
        "[agents.scripted]
         env.LOG = 'two words'
         files.'.config/x' = 'text'
         mounts = [{{ source = {:?}, target = '/agent' }}, {{ source = 'docs', target = '/srv/deep/docs' }},
                   {{ source = 'shared', target = '/shared', writable = true }}]",
        acpgate_tests::scripted_agent()
    ));
    let gateway = installation.start().await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;

    let env = client.run(&session, "env\nread /proc/1/environ").await;
    assert!(
        env.contains("LOG=two words\n")
            && env.contains("HOME=/home/agent\n")
            && !env.contains("planted"),
        "{env}"
    );
    assert_eq!(
        client
            .run(&session, "read /home/agent/.config/x\nread /srv/deep/docs/a\nwrite /shared/a !")
            .await,
        "textdocswritten"
    );
    assert_has(client.run(&session, "write /srv/deep/docs/a !").await, "Read-only");
    client.call_on("session/delete", &session).await.unwrap();
    assert_eq!(
        std::fs::read_to_string(gateway.path("shared/a")).unwrap(),
        "shared!",
        "a mount is never erased"
    );
}

#[tokio::test]
async fn the_demo_agent_streams_plans_asks_and_edits() {
    let gateway = Gateway::start("agents.demo.preset = 'demo'").await;
    let (mut client, session) = Client::with_session(&gateway.endpoint("demo"), WebSocket).await;
    assert_eq!(
        client.run_allowing(&session, "first").await[0]["params"]["toolCall"]["kind"],
        "edit"
    );
    assert!(client.said().len() > 10);
    assert_eq!((client.updates("plan").len(), client.updates("tool_call").len()), (4, 2));

    client.call_on("session/close", &session).await.unwrap();
    let questions = client.run_allowing(&session, "second").await;
    assert_eq!(questions[0]["params"]["toolCall"]["content"][0]["oldText"], "- first\n");

    let turn = client.start_prompt(&session, "third").await;
    client.question().await;
    client.cancel(&session).await;
    assert_eq!(client.stop_reason(turn).await.unwrap(), "cancelled");
}
