//! SIGHUP.

use crate::support::*;

#[tokio::test]
async fn a_changed_agent_gets_a_new_pool_and_its_live_sessions_are_left_alone() {
    let version =
        |name: &str| format!("agents.scripted = {{ warm = 1, env.VERSION = '{name}' }}\n");
    let (gateway, mut client, session) = session(&version("old")).await;
    eventually("a spare runs", async || gateway.processes().len() == 4).await;
    let (turn, before) = (client.start_turn(&session, "ask\nenv").await, gateway.sandboxes());
    assert_has(gateway.reload().await, "was reloaded");
    assert_eq!(gateway.sandboxes(), before, "nothing has changed");

    gateway.configure(
        &(version("new") + &Installation::scripted("added") + "permissions.policy = 'allow'"),
    );
    gateway.reload().await;
    let question = client.question().await;
    client.answer(&question, "reject_once").await;
    client.finish(turn).await.unwrap();
    assert_has(client.said().concat(), "VERSION=old");
    assert_has(client.run(&session, "ask\nenv").await, "VERSION=old");

    let newer = client.new_session().await.unwrap();
    client.call_on("session/close", &session).await.unwrap();
    for session in [&newer, &session] {
        assert_has(client.run(session, "env").await, "VERSION=new");
    }
    let (mut added, theirs) = Client::with_session(&gateway.endpoint("added"), WebSocket).await;

    gateway.configure("");
    gateway.reload().await;
    assert_has(gateway.endpoint("added").websocket().await.unwrap_err(), "404");
    assert_eq!(reason(&added.new_session().await), "agent_not_found");
    assert_eq!(added.run(&theirs, "say still here").await, "still here");
    eventually("no spare is left", async || gateway.sandboxes().len() == 3).await;
}

#[tokio::test]
async fn a_new_certificate_is_served_and_no_connection_is_dropped() {
    let installation = Installation::new(TLS);
    certify(&installation);
    let gateway = installation.start().await;
    let trusts_old = gateway.endpoint("scripted");
    let (mut client, session) = Client::with_session(&trusts_old, Http2).await;
    certify(&installation);
    gateway.reload().await;
    trusts_old.websocket().await.unwrap_err();
    gateway.endpoint("scripted").websocket().await.unwrap();
    assert_eq!(client.run(&session, "say still here").await, "still here");
}

#[tokio::test]
async fn a_bad_file_keeps_the_old_one_and_says_why() {
    let (gateway, mut client, session) = session("").await;
    for (settings, why) in [
        ("tenants.acme.max_sesions = 0", "tenants.acme.max_sesions: unknown field"),
        ("limits.requests = 1", "a change of limits needs a restart"),
    ] {
        gateway.configure(&format!("{settings}\ntenants.default.suspended = true"));
        let outcome = gateway.reload().await;
        assert!(
            outcome.contains("the old configuration is kept") && outcome.contains(why),
            "{outcome}"
        );
        client.run(&session, "").await;
    }
    gateway.configure("tenants.default.suspended = true");
    gateway.reload().await;
    assert!(!client.read().await);
}
