//! Clients that come back to a session, and several on one.

use crate::support::*;

/// Case 2.
#[tokio::test]
async fn a_client_that_returns_in_the_turn_learns_that_it_runs_and_gets_the_rest_live() {
    let gateway = Gateway::start("").await;
    for transport in TRANSPORTS {
        let (mut first, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        first.start_turn(&session, "await go\nstream 100").await;
        drop(first);

        let mut client = Client::extended(&gateway.endpoint("scripted"), transport).await;
        let loaded = client.load(&session).await.unwrap();
        assert_eq!(
            loaded["_meta"]["acpgate"],
            json!({ "state": "running", "seq": client.cursor() })
        );
        assert_eq!(client.said(), ["begun"]);
        std::fs::write(gateway.workspace("go"), "").unwrap();
        let end = client.take(|message| message["method"] == "_acpgate/state").await;
        assert_eq!(
            (&end["params"]["state"], &end["params"]["stopReason"]),
            (&json!("idle"), &json!("end_turn"))
        );
        assert_eq!(client.numbers(), Vec::from_iter(0..100));
        client.call_on("session/delete", &session).await.unwrap();
    }
}

/// Case 6.
#[tokio::test]
async fn a_load_after_a_cursor_shows_nothing_old_not_even_the_agents_own_replay() {
    let gateway = Gateway::start("").await;
    let mut client = Client::extended(&gateway.endpoint("scripted"), WebSocket).await;
    let session = client.new_session().await.unwrap();
    client.prompt(&session, "remember blue\nsay old").await.unwrap();
    let cursor = client.cursor();
    client.prompt(&session, "say missed").await.unwrap();
    client.call_on("session/close", &session).await.unwrap();

    let mut client = Client::extended(&gateway.endpoint("scripted"), Http1).await;
    let last = client.load_after(&session, cursor).await.unwrap()["_meta"]["acpgate"]["seq"]
        .as_u64()
        .unwrap();
    assert_eq!(client.cursor(), last);
    assert_eq!(client.texts("user_message_chunk"), ["say missed"]);
    assert_eq!(client.run(&session, "say , new").await, "missed, new");

    let last = client.cursor();
    client.inbox.clear();
    client.load_after(&session, last).await.unwrap();
    assert_eq!(reason(&client.load_after(&session, last + 1).await), "invalid_params");
    assert_eq!(client.inbox, Vec::<Value>::new());
}

#[tokio::test]
async fn states_and_numbers_reach_only_a_client_that_opted_in() {
    let (gateway, mut plain, session) = session("").await;
    let mut watcher = Client::extended(&gateway.endpoint("scripted"), WebSocket).await;
    watcher.load(&session).await.unwrap();
    plain.run_allowing(&session, "ask").await;
    plain.prompt(&session, "crash 3").await.unwrap_err();
    plain.prompt(&session, "").await.unwrap();
    watcher.list().await;
    while watcher.inbox.iter().filter(|message| message["params"]["stopReason"].is_string()).count()
        < 2
    {
        assert!(watcher.read().await);
    }

    let numbers: Vec<_> = watcher
        .inbox
        .iter()
        .filter_map(|message| message["params"]["_meta"]["acpgate"]["seq"].as_u64())
        .collect();
    assert!(
        numbers.is_sorted() && numbers.len() == watcher.inbox.len() - 2,
        "all but the question and its withdrawal have one"
    );
    let states = watcher.notifications("_acpgate/state");
    let names: Vec<_> = states.iter().map(|params| params["state"].as_str().unwrap()).collect();
    assert_eq!(
        names,
        [
            "running", "waiting", "running", "idle", "running", "asleep", "starting", "running",
            "idle"
        ]
    );
    assert_eq!(states[5]["error"]["data"]["reason"], "agent_exited");
    assert_has(&watcher.said()[1], "The turn failed: the agent exited with code 3");
    assert!(!json!(plain.inbox).to_string().contains("acpgate"), "{:?}", plain.inbox);
}

#[tokio::test]
async fn a_prompt_that_is_sent_again_joins_its_turn_or_gets_its_result() {
    let (mut gateway, mut first, session) = session("").await;
    let prompts = [
        ("running", "write runs a\nawait go"),
        ("queued", "write runs b"),
        ("withdrawn", "write runs c"),
        ("failed", "write runs d\ncrash 1"),
    ];
    let mut ids = Vec::new();
    for (turn_id, script) in prompts {
        ids.push(first.start_prompt_as(&session, turn_id, script).await);
    }
    first.send(json!({ "method": "$/cancel_request", "params": { "requestId": ids[2] } })).await;
    first.finish(ids[2]).await.unwrap();

    for round in ["in the turn", "after it", "after a restart"] {
        let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
        ids.clear();
        for (turn_id, script) in prompts {
            ids.push(client.start_prompt_as(&session, turn_id, script).await);
        }
        assert_eq!(client.stop_reason(ids[2]).await.unwrap(), "cancelled", "{round}");
        std::fs::write(gateway.workspace("go"), "").unwrap();
        assert_eq!(reason(&client.finish(ids[3]).await), "agent_exited", "{round}");
        for id in &ids[..2] {
            assert_eq!(client.stop_reason(*id).await.unwrap(), "end_turn", "{round}");
        }
        assert_eq!(std::fs::read_to_string(gateway.workspace("runs")).unwrap(), "abd", "{round}");
        if round == "after it" {
            gateway.restart(Signal::KILL).await;
        }
    }
}

#[tokio::test]
async fn a_new_session_that_is_asked_for_again_is_the_same_one_for_its_owner_only() {
    let mut gateway = Gateway::start("agents.scripted.env.QUIRK = 'early'").await;
    let params = json!({ "cwd": "/", "mcpServers": [], "_meta": { "acpgate": { "idempotencyKey": "key" } } });
    let create = async |endpoint: Endpoint| {
        let mut client = Client::connect(&endpoint, WebSocket).await;
        let id = client.call("session/new", params.clone()).await.unwrap()["sessionId"].take();
        client
            .take(|message| {
                message["params"]["update"]["sessionUpdate"] == "available_commands_update"
            })
            .await;
        assert_eq!(client.list().await.len(), 1);
        id
    };
    let (first, second) =
        tokio::join!(create(gateway.endpoint("scripted")), create(gateway.endpoint("scripted")));
    gateway.restart(Signal::INT).await;
    assert_eq!([&second, &create(gateway.endpoint("scripted")).await], [&first; 2]);

    let token = gateway.installation.token("acme", "bob", "1h");
    assert_ne!(create(Endpoint { token, ..gateway.endpoint("scripted") }).await, first);
}

#[tokio::test]
async fn all_clients_see_the_same_events_in_the_same_order_and_each_others_prompts() {
    let (gateway, mut watcher, session) = session("").await;
    let mut clients = Vec::new();
    for transport in TRANSPORTS {
        let mut client = Client::connect(&gateway.endpoint("scripted"), transport).await;
        client.load(&session).await.unwrap();
        clients.push(client);
    }
    let script = |name| format!("say {name}\nstream 50 100\nsay end of {name}");
    let turns = clients
        .iter_mut()
        .zip(0..)
        .map(async |(client, name)| client.prompt(&session, &script(name)).await.unwrap());
    futures_util::future::join_all(turns).await;
    watcher.prompt(&session, "say last").await.unwrap();
    let texts = |client: &Client| -> Vec<String> {
        client
            .inbox
            .iter()
            .map(|message| message["params"]["update"]["content"]["text"].as_str().unwrap().into())
            .collect()
    };

    let all = texts(&watcher);
    for turn in all[..3 * 53].chunks(53) {
        assert_eq!(turn[0], script(turn[1].parse().unwrap()), "turns do not overlap");
        assert_eq!(turn[52], format!("end of {}", turn[1]));
    }
    for (client, name) in clients.iter_mut().zip(0..) {
        client.until_said("say last").await;
        let others: Vec<_> =
            all[..3 * 53].iter().filter(|text| **text != script(name)).cloned().collect();
        assert_eq!(texts(client), others);
    }
}

/// Case 12.
#[tokio::test]
async fn a_client_that_attached_in_the_turn_can_cancel_it_and_the_queue() {
    let (gateway, mut first, session) = session("").await;
    let (turn, queued) =
        (first.start_turn(&session, "wait").await, first.start_prompt(&session, "say never").await);
    first.call("_echo", json!({ "sessionId": session })).await.unwrap();

    let mut second = Client::connect(&gateway.endpoint("scripted"), Http2).await;
    second.load(&session).await.unwrap();
    second.cancel(&session).await;
    for id in [turn, queued] {
        assert_eq!(first.stop_reason(id).await.unwrap(), "cancelled");
    }
    assert_eq!(first.run(&session, "say next").await, "next");
}
