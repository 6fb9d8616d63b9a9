//! An agent that speaks WebSocket inside its sandbox.

use crate::support::*;

fn settings(path: &str) -> String {
    format!(
        "agents.scripted = {{ command = ['/agent', 'serve', '7000'], url = 'ws://127.0.0.1:7000{path}', env.START_MS = '300' }}"
    )
}

#[tokio::test]
async fn it_is_reached_once_it_listens_and_lives_as_a_stdio_agent_does() {
    let (mut gateway, mut client, session) = session(&settings("/acp")).await;
    assert_eq!(client.run(&session, "remember blue\nbig 20000000").await.len(), 20_000_000);
    assert_has(session_log(&gateway, &session).await, "listening");
    client.start_prompt_as(&session, "turn", "ask").await;
    client.question().await;

    gateway.restart(Signal::KILL).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    client.load(&session).await.unwrap();
    let question = client.question().await;
    client.answer(&question, "allow_once").await;
    client.until_said("allow_once").await;

    assert_has(client.prompt(&session, "crash 3").await.unwrap_err(), "exited with code 3");
    client.inbox.clear();
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

#[tokio::test]
async fn a_wrong_url_fails_the_start_and_is_named() {
    for (settings, why) in [
        (settings("/wrong"), "answered 404 Not Found at ws://127.0.0.1:7000/wrong"),
        (
            settings("/acp").replace(":7000", ":7001") + "\nlifecycle.start_timeout = '5s'",
            "waiting for the agent at ws://127.0.0.1:7001",
        ),
    ] {
        let gateway = Gateway::start(&settings).await;
        let refused =
            Client::connect(&gateway.endpoint("scripted"), WebSocket).await.new_session().await;
        assert_eq!(reason(&refused), "agent_start_failed");
        assert_has(refused.unwrap_err(), why);
    }
}
