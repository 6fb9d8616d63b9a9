//! The real claude-agent-acp, in Docker, over TLS, against a mock model.

use std::process::Stdio;

use crate::support::*;

const KEY: &str = "the-real-model-key";

/// The mock answers 401 to any other key, so every turn here shows that the key was swapped.
async fn start(settings: &str) -> (tokio::process::Child, Gateway) {
    let (_reserved, port) = closed_port();
    let agent = format!(
        "[agents.claude]\npreset = 'claude'\nbase_url = 'http://127.0.0.1:{port}'\nwarm = 1"
    );
    let mut installation = Installation::new(&format!("{TLS}{settings}\n{agent}"));
    installation.env.push(("ANTHROPIC_API_KEY".into(), KEY.into()));
    certify(&installation);

    let interop = acpgate_tests::repository().join("tests/interop");
    let mut model = tokio::process::Command::new(interop.join("node_modules/.bin/llmock"));
    model
        .args(["-p", &port.to_string(), "-f"])
        .arg(interop.join("model.json"))
        .env("AIMOCK_API_KEYS", KEY);
    let model = model.stdout(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually("the mock listens", async || {
        tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;

    let request = reqwest::Client::new()
        .post(format!("http://127.0.0.1:{port}/v1/messages"))
        .header("x-api-key", "placeholder");
    assert_eq!(request.json(&json!({})).send().await.unwrap().status(), 401);
    (model, installation.start().await)
}

fn workspace_file(gateway: &Gateway, name: &str) -> String {
    let read = |folder: String| {
        std::fs::read_to_string(
            gateway.path("data/folders").join(folder).join("workspace").join(name),
        )
        .ok()
    };
    gateway
        .folders()
        .into_iter()
        .find_map(read)
        .unwrap_or_else(|| panic!("no workspace has {name}"))
}

#[tokio::test]
async fn claude_runs_a_command_and_edits_a_file_and_never_holds_the_key() {
    let (_model, gateway) = start("").await;
    let (mut client, session) = Client::with_session(&gateway.endpoint("claude"), WebSocket).await;
    assert_has(&client.agent["agentInfo"]["name"], "claude");

    let questions = client.run_allowing(&session, "do-the-work").await;
    let kinds: Vec<_> =
        questions.iter().map(|question| &question["params"]["toolCall"]["kind"]).collect();
    assert_eq!(kinds, ["execute", "edit", "edit"]);
    assert_has(client.said().concat(), "All done.");
    assert_eq!(workspace_file(&gateway, "hello.txt"), "hello, gateway\n");

    let env = workspace_file(&gateway, "env.txt");
    assert_has(&env, "ANTHROPIC_BASE_URL=http://127.0.0.1:");
    assert!(
        !env.contains(KEY)
            && !any_file_holds(&gateway.path("data"), KEY)
            && !gateway.log().contains(KEY)
    );
}

#[tokio::test]
async fn claude_wakes_with_its_conversation_and_its_mode() {
    let (_model, gateway) = start("").await;
    let (mut client, session) = Client::with_session(&gateway.endpoint("claude"), Http2).await;
    assert_eq!(client.run(&session, "how-far").await, "This is our first turn.");
    client
        .call("session/set_mode", json!({ "sessionId": session, "modeId": "acceptEdits" }))
        .await
        .unwrap();
    client.call_on("session/close", &session).await.unwrap();

    assert_eq!(client.run(&session, "how-far").await, "We have spoken before.");
    let questions = client.run_allowing(&session, "do-the-work").await;
    assert!(questions.iter().all(|question| question["params"]["toolCall"]["kind"] != "edit"));
    assert_eq!(workspace_file(&gateway, "hello.txt"), "hello, gateway\n");
}
