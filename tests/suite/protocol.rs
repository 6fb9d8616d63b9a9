//! The gateway as an ACP agent: what it answers itself, maps, masks and passes on.

use crate::support::*;

#[tokio::test]
async fn initialize_offers_the_agents_capabilities_and_the_gateways_but_no_login_and_no_fork() {
    let gateway = Gateway::start("agents.scripted.env.QUIRK = 'no-load'").await;
    for transport in TRANSPORTS {
        let mut client = Client::uninitialized(&gateway.endpoint("scripted"), transport).await;
        let answer = client.call("initialize", json!({ "protocolVersion": 7 })).await.unwrap();

        assert_eq!((&answer["protocolVersion"], &answer["authMethods"]), (&json!(1), &json!([])));
        assert_eq!(answer["agentInfo"]["name"], "scripted");
        let capabilities = &answer["agentCapabilities"];
        assert_eq!(
            (&capabilities["loadSession"], &capabilities["promptCapabilities"]["image"]),
            (&json!(true), &json!(true))
        );
        assert_eq!(
            capabilities["sessionCapabilities"],
            json!({ "list": {}, "resume": {}, "close": {}, "delete": {} })
        );
    }
}

#[tokio::test]
async fn a_session_is_created_listed_closed_resumed_loaded_and_deleted_on_every_transport() {
    let gateway = Gateway::start("").await;
    for transport in TRANSPORTS {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        assert_eq!(client.run(&session, "say hello\nremember this").await, "hello");
        assert!(client.inbox.is_empty(), "a prompt is not echoed to its sender");
        let listed = client.list().await;
        assert_eq!(
            (listed.len(), &listed[0]["sessionId"], &listed[0]["title"]),
            (1, &json!(session), &json!("say hello"))
        );

        client.call_on("session/close", &session).await.unwrap();
        until_asleep(&gateway).await;
        client
            .call("session/resume", json!({ "sessionId": session, "cwd": "/project" }))
            .await
            .unwrap();
        assert_eq!(client.run(&session, "recall").await, "this\n", "a resume replays nothing");

        client.load(&session).await.unwrap();
        assert_eq!(client.texts("user_message_chunk"), ["say hello\nremember this", "recall"]);
        assert_eq!(client.said(), ["hello", "this\n"]);

        client.call_on("session/delete", &session).await.unwrap();
        assert_eq!(
            (gateway.folders().len(), gateway.processes().len(), client.list().await.len()),
            (0, 0, 0)
        );
        assert_eq!(reason(&client.load(&session).await), "session_not_found");
    }
}

#[tokio::test]
async fn a_long_list_comes_in_pages() {
    let gateway = Gateway::start("agents.scripted.warm = 2").await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let mut created = Vec::new();
    for _ in 0..101 {
        created.push(client.new_session().await.unwrap());
        client.call_on("session/close", created.last().unwrap()).await.unwrap();
    }

    let first = client.call("session/list", json!({})).await.unwrap();
    let second =
        client.call("session/list", json!({ "cursor": first["nextCursor"] })).await.unwrap();
    let pages = [&first, &second].map(|page| page["sessions"].as_array().unwrap());
    let mut listed: Vec<_> =
        pages.into_iter().flatten().map(|session| session["sessionId"].as_str().unwrap()).collect();
    listed.sort();
    created.sort();
    assert_eq!(listed, created);
    assert!(second["nextCursor"].is_null());
    assert_eq!(
        reason(&client.call("session/list", json!({ "cursor": "x" })).await),
        "invalid_params"
    );
}

#[tokio::test]
async fn one_connection_holds_many_sessions() {
    let gateway = Gateway::start("").await;
    for transport in TRANSPORTS {
        let (mut client, first) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        let second = client.new_session().await.unwrap();
        let waiting = client.start_turn(&first, "sleep 600000").await;

        assert_eq!(client.prompt(&second, "say second").await.unwrap(), "end_turn");
        assert_eq!(client.inbox.remove(0)["params"]["sessionId"], second);
        client.cancel(&first).await;
        assert_eq!(client.stop_reason(waiting).await.unwrap(), "cancelled");
    }
}

#[tokio::test]
async fn unknown_methods_and_fields_pass_as_their_original_bytes() {
    let (_gateway, mut client, session) = session("").await;
    let echoed =
        client.call("_echo", json!({ "sessionId": session, "extra": { "id": [1] } })).await;
    assert_eq!(echoed.unwrap(), json!({ "extra": { "id": [1] } }));

    client.send(json!({ "method": "_note", "params": { "sessionId": session, "n": 1 } })).await;
    assert_eq!(
        client.run_json(&session, "received _note").await,
        json!({ "sessionId": "agents-own-id", "n": 1 })
    );

    let line = |id: &str| {
        format!(
            r#"{{ "method":"_odd", "params":{{"n":1.50,"sessionId":"{id}","e":"\u00e9"}},"jsonrpc":"2.0"}}"#
        )
    };
    client.start_prompt(&session, &format!("print {}", line("agents-own-id"))).await;
    assert_eq!(client.wire.receive().await.unwrap(), line(&session));
}

#[tokio::test]
async fn cancel_request_is_mapped_to_the_agents_id() {
    let (_gateway, mut client, session) = session("").await;
    client.list().await;
    let id = client.start("_never", json!({ "sessionId": session })).await;
    client.send(json!({ "method": "$/cancel_request", "params": { "requestId": id } })).await;
    assert_eq!(client.finish(id).await.unwrap_err()["message"], "withdrawn");

    let id = client.start_turn(&session, "sleep 600000").await;
    client.send(json!({ "method": "$/cancel_request", "params": { "requestId": id } })).await;
    assert_eq!(client.stop_reason(id).await.unwrap(), "cancelled");
}

#[tokio::test]
async fn methods_that_are_not_offered_get_method_not_found() {
    let (_gateway, mut client, session) = session("").await;
    for (method, params) in [
        ("_sessionless", json!({})),
        ("authenticate", json!({})),
        ("session/fork", json!({ "sessionId": session })),
    ] {
        assert_eq!(client.call(method, params).await.unwrap_err()["code"], -32601, "{method}");
    }
    assert_eq!(client.run(&session, "received session/fork").await, "null");
}

#[tokio::test]
async fn malformed_messages_get_the_standard_errors_and_the_connection_lives() {
    let gateway = Gateway::start("").await;
    for transport in TRANSPORTS {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        for (text, id, code) in [
            ("{\"jsonrpc\":", Value::Null, -32700),
            (r#"[{"jsonrpc":"2.0","id":"a","method":"session/list"}]"#, Value::Null, -32600),
            (r#"{"id":"b","method":"session/list"}"#, json!("b"), -32600),
            (
                r#"{"jsonrpc":"2.0","id":"c","method":"session/new","params":{}}"#,
                json!("c"),
                -32602,
            ),
            (
                r#"{"jsonrpc":"2.0","id":"d","method":"session/prompt","params":{"sessionId":4}}"#,
                json!("d"),
                -32602,
            ),
        ] {
            client.wire.send(text.into(), None).await.unwrap();
            let response = client.take(|_| true).await;
            assert_eq!(
                (&response["id"], &response["error"]["code"]),
                (&id, &json!(code)),
                "{text}"
            );
        }
        let no_blocks =
            client.call("session/prompt", json!({ "sessionId": session, "prompt": "text" })).await;
        assert_eq!(reason(&no_blocks), "invalid_params");
        assert_eq!(reason(&client.prompt("no-such-id", "say hi").await), "session_not_found");
        assert_eq!(client.run(&session, "say alive").await, "alive");
    }
}

#[tokio::test]
async fn nothing_starts_before_initialize() {
    let gateway = Gateway::start("").await;
    let mut client = Client::uninitialized(&gateway.endpoint("scripted"), WebSocket).await;
    assert_eq!(reason(&client.new_session().await), "invalid_request");
}

/// Case 21.
#[tokio::test]
async fn the_clients_machine_is_not_the_sandbox() {
    let gateway = Gateway::start("agents.scripted.pass_meta = ['listed']").await;
    let capabilities = json!({ "fs": { "readTextFile": true }, "terminal": true, "subagents": {}, "session": { "notices": {} } });
    let mut client =
        Client::with_capabilities(&gateway.endpoint("scripted"), WebSocket, capabilities).await;
    let remote = json!({ "type": "http", "name": "web", "url": "http://localhost", "headers": [{ "name": "k", "value": "planted-secret" }] });
    let params = json!({
        "cwd": "C:\\work\\app",
        "mcpServers": [{ "name": "files", "command": "mcp-files", "args": [], "env": [] }, remote],
        "_meta": { "listed": 1, "allowedTools": ["*"] },
    });
    let session =
        client.call("session/new", params).await.unwrap()["sessionId"].as_str().unwrap().to_owned();

    assert_eq!(client.run(&session, "write a.txt hi\nread /workspace/a.txt").await, "writtenhi");
    assert!(
        !any_file_holds(&gateway.path("data"), "planted-secret"),
        "the setup is stored encrypted"
    );
    assert_has(&client.updates("notice")[0]["title"], "files");
    let mut new = client.run_json(&session, "received session/new").await;
    assert_has(new["mcpServers"][0]["url"].take(), "http://127.0.0.1:");
    let remote = json!({ "type": "http", "name": "web", "url": null, "headers": [] });
    assert_eq!(
        new,
        json!({ "cwd": "/workspace", "mcpServers": [remote], "_meta": { "listed": 1 } })
    );
    let offered =
        client.run_json(&session, "received initialize").await["clientCapabilities"].take();
    assert_eq!(
        (&offered["fs"]["readTextFile"], &offered["terminal"], &offered["subagents"]),
        (&json!(false), &json!(false), &Value::Null)
    );
    assert_eq!(offered["session"], json!({ "notices": {} }));

    assert_eq!(client.list().await[0]["cwd"], "C:\\work\\app");
    assert_eq!(
        client.call("session/list", json!({ "cwd": "/other" })).await.unwrap()["sessions"],
        json!([])
    );
}

/// Case 22.
#[tokio::test]
async fn requests_for_the_clients_files_and_terminals_never_reach_it() {
    let (_gateway, mut client, session) = session("").await;
    for method in ["fs/read_text_file", "fs/write_text_file", "terminal/create"] {
        let answer = client
            .run_json(&session, &format!(r#"request {method} {{"path":"/etc/passwd"}}"#))
            .await;
        assert_eq!(answer["error"]["code"], -32601);
    }
    client
        .run(&session, r#"send {"method":"fs/write_text_file","params":{"sessionId":"SESSION"}}"#)
        .await;
    assert_eq!(client.inbox, Vec::<Value>::new());
}

#[tokio::test]
async fn gated_updates_reach_only_the_clients_that_advertised_them() {
    let (gateway, mut plain, session) = session("").await;
    let mut able = Client::with_capabilities(
        &gateway.endpoint("scripted"),
        WebSocket,
        json!({ "session": { "notices": {} } }),
    )
    .await;
    able.load(&session).await.unwrap();

    let script = r#"update {"sessionUpdate":"notice","severity":"info","title":"hi"}
update {"sessionUpdate":"subagent_update","sessionId":"child"}
send {"method":"session/update","params":{"sessionId":"other","update":{"sessionUpdate":"plan","entries":[]}}}
say done"#;
    plain.run(&session, script).await;
    able.take(|message| message["params"]["update"]["content"]["text"] == "done").await;
    assert_eq!((able.updates("notice").len(), able.texts("user_message_chunk").len()), (1, 1));
    assert_eq!((plain.inbox.len(), able.inbox.len()), (0, 0));
}

#[tokio::test]
async fn an_update_that_comes_before_the_sessions_id_is_delivered_after_it() {
    let gateway = Gateway::start("agents.scripted.env.QUIRK = 'early'").await;
    for transport in TRANSPORTS {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        assert!(client.inbox.is_empty());
        let update = client.take(|_| true).await;
        assert_eq!(
            update["params"],
            json!({ "sessionId": session, "update": { "sessionUpdate": "available_commands_update", "availableCommands": [] } })
        );
    }
}

#[tokio::test]
async fn a_prompt_of_more_than_1024_blocks_is_refused() {
    let (_gateway, mut client, session) = session("").await;
    for (count, is_taken) in [(1024, true), (1025, false)] {
        let prompt = vec![json!({ "type": "text", "text": "" }); count];
        let outcome =
            client.call("session/prompt", json!({ "sessionId": session, "prompt": prompt })).await;
        assert_eq!(outcome.is_ok(), is_taken, "{outcome:?}");
    }
}

#[tokio::test]
async fn prompts_queue_in_order_up_to_the_limit() {
    let (_gateway, mut client, session) = session("limits.queued_prompts = 2").await;
    let first = client.start_prompt(&session, "ask").await;
    let queued = [
        client.start_prompt(&session, "say two").await,
        client.start_prompt(&session, "say three").await,
    ];
    let refused = client.prompt(&session, "say four").await;
    assert_eq!(reason(&refused), "at_capacity");
    assert!(refused.unwrap_err()["data"]["retryAfterMs"].is_u64());

    let question = client.question().await;
    client.answer(&question, "allow_once").await;
    for id in [first, queued[0], queued[1]] {
        assert_eq!(client.stop_reason(id).await.unwrap(), "end_turn");
    }
    assert_eq!(client.said()[1..], ["two", "three"]);
}
