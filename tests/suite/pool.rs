//! Warm agents and `max_agents`.

use crate::support::*;

async fn until_agents(gateway: &Gateway, count: usize) {
    let agents = || gateway.processes().iter().filter(|(_, name)| name == "agent").count();
    eventually("the agents run", async || agents() == count && gateway.sandboxes().len() == count)
        .await;
}

async fn until_started(gateway: &Gateway, count: usize) {
    eventually("the agents have started", async || {
        gateway.log().matches("started an agent").count() >= count
    })
    .await;
}

async fn verbose(settings: &str) -> Gateway {
    let mut installation = Installation::new(settings);
    installation.env.push(("ACPGATE_LOG".into(), "debug".into()));
    installation.start().await
}

#[tokio::test]
async fn a_session_takes_a_warm_agent_and_the_pool_refills() {
    let gateway = verbose("agents.scripted.warm = 2").await;
    until_started(&gateway, 2).await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    assert_has(gateway.log(), r#""source":"warm""#);
    until_agents(&gateway, 3).await;

    client.run(&session, "write secret mine\nwrite /tmp/secret mine\nremember mine").await;
    client.call_on("session/close", &session).await.unwrap();
    let next = client.new_session().await.unwrap();
    assert_eq!(
        client.run(&next, "list /workspace\nlist /tmp\nrecall").await,
        "",
        "a sandbox is never reused"
    );
}

#[tokio::test]
async fn a_warm_agent_that_dies_is_replaced() {
    let gateway = verbose("agents.scripted.warm = 1").await;
    until_started(&gateway, 1).await;
    let (pid, _) = gateway.processes().into_iter().find(|(_, name)| name == "agent").unwrap();
    run(std::process::Command::new("sh").args(["-c", &format!("kill -9 {pid}")]));

    until_started(&gateway, 2).await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    assert_eq!(client.run(&session, "say fine").await, "fine");
}

#[tokio::test]
async fn a_reserved_agent_does_not_give_way() {
    let (gateway, mut client, session) =
        session("sandbox.max_agents = 1\nlimits.capacity_wait = '500ms'").await;
    client.run(&session, "write /tmp/mark same").await;
    let refused = client.new_session().await;
    assert_eq!(reason(&refused), "at_capacity");
    assert!(refused.unwrap_err()["data"]["retryAfterMs"].is_u64());
    assert_eq!(client.run(&session, "read /tmp/mark").await, "same");
    assert_eq!(gateway.sandboxes().len(), 1);
}

#[tokio::test]
async fn room_is_made_from_spare_agents_and_then_from_the_longest_idle() {
    let spare = Installation::scripted("spare").replace("warm = 0", "warm = 1");
    let gateway = verbose(&format!(
        "{spare}sandbox.max_agents = 3\nlifecycle.reuse_grace = '0s'\nlimits.capacity_wait = '60s'"
    ))
    .await;
    until_started(&gateway, 1).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let mut sessions = Vec::new();
    for _ in 0..3 {
        sessions.push(client.new_session().await.unwrap());
        client.run(sessions.last().unwrap(), "write /tmp/mark same").await;
    }
    for at in [1, 0, 2] {
        assert_eq!(
            client.run(&sessions[at], "read /tmp/mark").await,
            "same",
            "the spare agent went first"
        );
    }

    client.new_session().await.unwrap();
    assert_eq!(gateway.sandboxes().len(), 3);
    for (at, mark) in [(0, "mark"), (2, "mark"), (1, "")] {
        assert_eq!(client.run(&sessions[at], "list /tmp").await, mark);
    }
}

#[tokio::test]
async fn a_session_that_waits_gets_the_room_that_frees_up_and_a_load_needs_none() {
    let (gateway, mut client, first) =
        session("sandbox.max_agents = 1\nlimits.capacity_wait = '60s'").await;
    client.run(&first, "say history").await;
    let waiting = client.start("session/new", json!({ "cwd": "/", "mcpServers": [] })).await;
    client.call_on("session/close", &first).await.unwrap();
    client.finish(waiting).await.unwrap();

    let before = gateway.sandboxes();
    client.load(&first).await.unwrap();
    assert_eq!((client.said(), gateway.sandboxes()), (vec!["history".into()], before));
}
