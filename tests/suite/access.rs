//! Every route and every session method, as each kind of caller.

use std::collections::BTreeSet;

use crate::support::*;

/// The columns of both matrices. The session is ann's, and is shared with the viewer and the driver.
const CALLERS: [(&str, &str, &str); 9] = [
    ("", "no token", ""),
    ("globex", "ann", "sessions"),
    ("globex", "their admin", "tenant:admin"),
    ("acme", "another subject", "sessions"),
    ("acme", "viewer", "sessions"),
    ("acme", "driver", "sessions"),
    ("acme", "ann", "sessions"),
    ("acme", "admin", "tenant:admin"),
    ("ops", "operator", "operator"),
];
const SETTINGS: &str = "egress.webhook_hosts = ['127.0.0.1:1']
    routes.git.base_url = 'http://127.0.0.1:1'
    [agents.scripted]
    routes = ['git']
    api = 'anthropic'
    base_url = 'http://127.0.0.1:1'
    tenant_keys_only = true";

fn users(gateway: &Gateway) -> [User; 9] {
    CALLERS.map(|(tenant, subject, scope)| match tenant {
        "" => User::with_token(gateway, String::new()),
        _ => User::new(gateway, tenant, subject, scope),
    })
}

async fn shared_session(owner: &User) -> (Client, String) {
    let (client, session) = owner.session().await;
    for (subject, access) in [("viewer", "view"), ("driver", "drive")] {
        owner
            .must(
                &format!("POST /v1/sessions/{session}/shares"),
                json!({ "subject": subject, "access": access }),
            )
            .await;
    }
    (client, session)
}

#[tokio::test]
async fn every_route_admits_only_whom_it_should() {
    let anyone = |ok| [401, ok, ok, ok, ok, ok, ok, ok, ok];
    let viewers = |ok| [401, 404, 404, 404, ok, ok, ok, ok, 404];
    let drivers = |ok| [401, 404, 404, 404, 403, ok, ok, ok, 404];
    let owners = |ok| [401, 404, 404, 404, 403, 403, ok, ok, 404];
    let managers = |ok| [401, 403, 403, 403, 403, 403, 403, ok, ok];
    let operators = |ok| [401, 403, 403, 403, 403, 403, 403, 403, ok];
    let its_opener = |ok| [401, 404, 404, 404, 404, 404, ok, 404, 404];
    let (none, secret) = (Value::Null, json!({ "secret": "s" }));
    let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "session/list" });
    let matrix = [
        ("GET /healthz", &none, [200; 9]),
        ("GET /readyz", &none, [200; 9]),
        ("POST /acp", &list, its_opener(202)),
        ("GET /acp", &none, its_opener(200)),
        ("DELETE /acp", &none, its_opener(202)),
        ("POST /agents/{agent}/acp", &list, its_opener(202)),
        ("GET /agents/{agent}/acp", &none, its_opener(200)),
        ("DELETE /agents/{agent}/acp", &none, its_opener(202)),
        ("GET /v1/agents", &none, anyone(200)),
        ("GET /v1/agents/{agent}/options", &none, anyone(200)),
        ("POST /v1/tickets", &none, anyone(201)),
        ("GET /openapi.json", &none, [200; 9]),
        ("POST /v1/sessions", &none, anyone(201)),
        ("GET /v1/sessions", &none, anyone(200)),
        ("GET /v1/sessions/{session}", &none, viewers(200)),
        (
            "POST /v1/sessions/{session}/prompts",
            &json!({ "text": "", "turnId": "x" }),
            drivers(202),
        ),
        ("GET /v1/sessions/{session}/turns/{turn}", &none, viewers(200)),
        ("POST /v1/sessions/{session}/cancel", &none, drivers(204)),
        ("POST /v1/sessions/{session}/close", &none, drivers(204)),
        ("GET /v1/sessions/{session}/events", &none, viewers(200)),
        ("GET /v1/sessions/{session}/permissions", &none, viewers(200)),
        (
            "POST /v1/sessions/{session}/permissions/{question}",
            &json!({ "allow": true }),
            drivers(204),
        ),
        ("POST /v1/sessions/{session}/previews", &json!({ "port": 3000 }), drivers(201)),
        (
            "POST /v1/sessions/{session}/exec",
            &json!({ "command": ["/agent", "burn", "0"] }),
            drivers(200),
        ),
        ("GET /v1/sessions/{session}/files", &none, viewers(200)),
        ("PUT /v1/sessions/{session}/files/{path}", &none, drivers(204)),
        ("GET /v1/sessions/{session}/files/{path}", &none, viewers(200)),
        ("DELETE /v1/sessions/{session}/files/{path}", &none, drivers(204)),
        ("GET /v1/sessions/{session}/archive", &none, viewers(200)),
        // Those who may are told that this is no archive.
        ("PUT /v1/sessions/{session}/archive", &none, drivers(400)),
        ("POST /v1/sessions/{session}/archive", &none, drivers(400)),
        ("GET /v1/sessions/{session}/diff", &none, viewers(200)),
        ("POST /v1/sessions/{session}/changes", &none, viewers(200)),
        ("GET /v1/sessions/{session}/logs", &none, viewers(200)),
        ("PUT /v1/sessions/{session}/credentials", &json!({ "git": "s" }), owners(204)),
        ("GET /v1/sessions/{session}/shares", &none, owners(200)),
        (
            "POST /v1/sessions/{session}/shares",
            &json!({ "subject": "x", "access": "view" }),
            owners(204),
        ),
        ("DELETE /v1/sessions/{session}/shares/{subject}", &none, owners(204)),
        ("DELETE /v1/sessions/{session}", &none, owners(204)),
        (
            "GET /v1/usage?tenant=acme&subject=ann",
            &none,
            [401, 403, 403, 403, 403, 403, 200, 200, 200],
        ),
        ("GET /v1/audit?tenant=acme", &none, managers(200)),
        ("GET /v1/tenants", &none, operators(200)),
        ("GET /v1/tenants/{tenant}", &none, managers(200)),
        ("PUT /v1/tenants/{tenant}", &json!({}), operators(200)),
        ("PUT /v1/tenants/{tenant}/model-keys/{agent}", &secret, managers(204)),
        ("DELETE /v1/tenants/{tenant}/model-keys/{agent}", &none, managers(204)),
        ("PUT /v1/tenants/{tenant}/credentials/{route}", &secret, managers(204)),
        ("DELETE /v1/tenants/{tenant}/credentials/{route}", &none, managers(204)),
        (
            "PUT /v1/tenants/{tenant}/webhook",
            &json!({ "url": "http://127.0.0.1:1" }),
            managers(200),
        ),
        ("DELETE /v1/tenants/{tenant}/webhook", &none, managers(204)),
        ("POST /v1/tenants/{tenant}/revocations", &json!({ "subject": "x" }), managers(201)),
        ("DELETE /v1/tenants/{tenant}/revocations/{revocation}", &none, managers(204)),
        ("DELETE /v1/tenants/{tenant}", &none, operators(204)),
    ];
    let gateway = Gateway::start(SETTINGS).await;
    let routes = run(&mut gateway.client("routes"));
    let tested = matrix.iter().map(|(route, ..)| route.split('?').next().unwrap());
    assert_eq!(
        BTreeSet::from_iter(tested),
        BTreeSet::from_iter(routes.lines()),
        "each route has its row"
    );

    let users = users(&gateway);
    let (owner, admin) = (&users[6], &users[7]);
    let mut session = shared_session(owner).await.1;
    for (route, body, expected) in matrix {
        for ((user, caller), expected) in users.iter().zip(CALLERS).zip(expected) {
            let connection = Plain::initialize(owner.endpoint.clone()).await.connection;
            let revocation = admin
                .must("POST /v1/tenants/acme/revocations", json!({ "subject": "y" }))
                .await["id"]
                .take();
            let own = RestSession { user: owner.clone(), id: session.clone() };
            let mut question = json!("");
            if route.ends_with("{question}") {
                own.must("POST /cancel", Value::Null).await;
                eventually("no question is open", async || own.get("").await["openQuestions"] == 0)
                    .await;
                own.turn("ask").await;
                question = own.get("/permissions").await["items"][0]["id"].take();
            } else if route.ends_with("{path}") {
                own.bytes("PUT /files/x", "").await;
            }
            let names = [
                ("turn", "x"),
                ("path", "x"),
                ("question", question.as_str().unwrap()),
                ("agent", "scripted"),
                ("session", &session),
                ("subject", "x"),
                ("tenant", "acme"),
                ("route", "git"),
                ("revocation", revocation.as_str().unwrap()),
            ];
            let line = names.iter().fold(route.to_owned(), |line, (name, value)| {
                line.replace(&format!("{{{name}}}"), value)
            });
            let request = user
                .request(&line)
                .header("acp-connection-id", connection)
                .header("accept", "text/event-stream");
            let status = if body.is_null() { request } else { request.json(body) }
                .send()
                .await
                .unwrap()
                .status();
            assert_eq!(status, expected, "{route} as {caller:?}");
            if route == "DELETE /v1/sessions/{session}" && status.is_success() {
                session = shared_session(owner).await.1;
            }
        }
    }
}

#[tokio::test]
async fn every_session_method_admits_only_whom_it_should() {
    const HIDDEN: &str = "session_not_found";
    // From the second column on: without a token there is no connection to send one on.
    let viewers = [HIDDEN, HIDDEN, HIDDEN, "ok", "ok", "ok", "ok", HIDDEN];
    let drivers = [HIDDEN, HIDDEN, HIDDEN, "forbidden", "ok", "ok", "ok", HIDDEN];
    let setup = json!({ "cwd": "/", "mcpServers": [] });
    let passed_on = drivers.map(|outcome| if outcome == "ok" { "the agent's" } else { outcome });
    let matrix = [
        ("session/new", setup.clone(), ["ok"; 8]),
        ("session/list", json!({}), [HIDDEN, HIDDEN, HIDDEN, "ok", "ok", "ok", HIDDEN, HIDDEN]),
        ("session/load", setup.clone(), viewers),
        ("session/resume", setup.clone(), viewers),
        ("session/prompt", json!({ "prompt": [{ "type": "text", "text": "" }] }), drivers),
        ("session/set_mode", json!({ "modeId": "plan" }), drivers),
        ("session/set_config_option", json!({ "configId": "model", "value": "large" }), drivers),
        ("session/set_model", json!({ "modelId": "large" }), passed_on),
        ("session/set_title", json!({ "title": "new" }), passed_on),
        ("_echo", json!({}), drivers),
        (
            "session/cancel",
            json!({}),
            drivers.map(|outcome| if outcome == "ok" { "ok" } else { "ignored" }),
        ),
        (
            "an answer",
            json!({}),
            drivers.map(|outcome| if outcome == "ok" { "ok" } else { "ignored" }),
        ),
        ("session/close", json!({}), drivers),
        (
            "session/delete",
            json!({}),
            [HIDDEN, HIDDEN, HIDDEN, "forbidden", "forbidden", "ok", "ok", HIDDEN],
        ),
        ("session/fork", setup.clone(), ["method_not_found"; 8]),
        ("session/archive", json!({}), ["method_not_found"; 8]),
        ("session/unarchive", json!({}), ["method_not_found"; 8]),
    ];
    if std::env::var_os("ACPGATE_TEST_NO_SCHEMA").is_none() {
        let tested = BTreeSet::from_iter(matrix.iter().map(|(method, ..)| *method));
        assert_eq!(
            Vec::from_iter(schema::session_methods().difference(&tested)),
            [&""; 0],
            "each method has its row"
        );
    }

    let gateway = Gateway::start(SETTINGS).await;
    let users = users(&gateway);
    assert_has(users[0].endpoint.websocket().await.unwrap_err(), "401");
    let (mut owner, mut session) = shared_session(&users[6]).await;
    for (method, mut params, expected) in matrix {
        for ((user, caller), expected) in users.iter().zip(CALLERS).skip(1).zip(expected) {
            let mut client = user.connect().await;
            params["sessionId"] = session.as_str().into();
            let outcome = match method {
                "session/cancel" | "an answer" => {
                    interfere(&mut owner, &mut client, &session, method).await.into()
                }
                "session/list"
                    if client.list().await.iter().all(|listed| listed["sessionId"] != session) =>
                {
                    HIDDEN.into()
                }
                _ => match client.call(method, params.clone()).await {
                    Ok(_) => "ok".into(),
                    Err(error) => {
                        error["data"]["reason"].as_str().unwrap_or("the agent's").to_owned()
                    }
                },
            };
            assert_eq!(outcome, expected, "{method} as {caller:?}");
            if method == "session/delete" && outcome == "ok" {
                (owner, session) = shared_session(&users[6]).await;
            }
        }
    }
}

/// Neither a cancel nor an answer gets a response, so it is judged by what becomes of a question.
async fn interfere(
    owner: &mut Client,
    other: &mut Client,
    session: &str,
    how: &str,
) -> &'static str {
    owner.inbox.clear();
    let turn = owner.start_prompt(session, "ask").await;
    let question = owner.question().await;
    match how {
        "session/cancel" => other.cancel(session).await,
        _ => other.answer(&question, "allow_once").await,
    }
    other.list().await;
    owner.answer(&question, "reject_once").await;
    owner.finish(turn).await.unwrap();
    if owner.said().concat().contains("reject_once") { "ignored" } else { "ok" }
}

#[tokio::test]
async fn a_viewer_follows_the_turn_unasked_and_changes_nothing_until_the_share_is_taken_away() {
    let mut gateway = Gateway::start("").await;
    let (mut owner, session) =
        shared_session(&User::new(&gateway, "acme", "ann", "sessions")).await;
    owner.run(&session, "say before").await;
    owner.call_on("session/close", &session).await.unwrap();
    gateway.restart(Signal::TERM).await;

    let (ann, mut viewer) = (
        User::new(&gateway, "acme", "ann", "sessions"),
        User::new(&gateway, "acme", "viewer", "sessions").connect().await,
    );
    let servers =
        json!([{ "type": "http", "name": "theirs", "url": "http://localhost", "headers": [] }]);
    viewer
        .call("session/load", json!({ "sessionId": session, "cwd": "/", "mcpServers": servers }))
        .await
        .unwrap();
    assert_eq!(viewer.load(&session).await.unwrap()["_meta"]["acpgate"]["state"], "asleep");
    let mut owner = ann.connect().await;
    owner.run_allowing(&session, "ask\nreceived session/load").await;
    assert_has(viewer.until_said("mcpServers").await, r#"mcpServers\":[]"#);
    assert!(viewer.inbox.drain(..).all(|message| message["method"] == "session/update"));

    ann.must(&format!("DELETE /v1/sessions/{session}/shares/viewer"), Value::Null).await;
    owner.run(&session, "say after").await;
    assert_eq!(reason(&viewer.load(&session).await), "session_not_found");
    assert_eq!(viewer.inbox, Vec::<Value>::new());
    let left = ann.must(&format!("GET /v1/sessions/{session}/shares"), Value::Null).await;
    assert_eq!(
        left["items"],
        json!([{ "issuer": "acpgate", "subject": "driver", "access": "drive" }])
    );
}
