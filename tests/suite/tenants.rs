//! Tenants' terms, the operator's API, the audit, and erasure.

use crate::support::*;

#[tokio::test]
async fn terms_come_from_the_default_the_configuration_and_the_operator_in_that_order() {
    let settings = "tenants.default = { agents = ['scripted'], max_sessions = 5 }\ntenants.acme = { policy = 'read-only', max_sessions = 7 }\n";
    let (mut gateway, mut client, session) =
        session(&(Installation::scripted("other") + settings)).await;
    assert_has(refusal_of(&gateway.endpoint("other")).await, "choose one of scripted\"");
    assert_has(client.run(&session, "ask").await, "reject_once");

    let operator = User::operator(&gateway);
    for (wrong, expected) in [
        (json!({ "max_sesions": 1 }), "unknown field"),
        (json!({ "allow_hosts": ["a b"] }), "allow_hosts: "),
        (json!({ "agents": ["scrpted"] }), "no agent is named"),
    ] {
        let (status, problem) = operator.send("PUT /v1/tenants/acme", wrong).await;
        assert_eq!(status, 400);
        assert_has(&problem["detail"], expected);
    }
    let overrides = json!({ "policy": "allow", "rules": [{ "action": "deny", "title": "bad" }], "agents": null });
    operator.must("PUT /v1/tenants/acme", overrides.clone()).await;
    operator.must("PUT /v1/tenants/new%20one", json!({})).await;
    assert_has(client.run(&session, "ask").await, "allow_once");
    assert_has(
        client.run(&session, "question bad allow_once,reject_once\nhear").await,
        "reject_once",
    );

    gateway.restart(Signal::KILL).await;
    let operator = User::operator(&gateway);
    let acme = operator.must("GET /v1/tenants/acme", Value::Null).await;
    assert_eq!(
        (&acme["overrides"], &acme["settings"]["max_sessions"], &acme["inUse"]["sessions"]),
        (&overrides, &json!(7), &json!(1))
    );
    assert_eq!(
        operator.all("/v1/tenants?").await,
        [json!({ "name": "acme" }), json!({ "name": "new one" })]
    );
    gateway.endpoint("other").websocket().await.unwrap();
}

#[tokio::test]
async fn the_audit_says_who_did_what_and_nothing_of_what_was_said() {
    let (gateway, mut ann, session) = session("").await;
    let (owner, mut bob) = (
        User::new(&gateway, "acme", "ann", "sessions"),
        User::new(&gateway, "acme", "bob", "sessions").connect().await,
    );
    owner
        .must(
            &format!("POST /v1/sessions/{session}/shares"),
            json!({ "subject": "bob", "access": "drive" }),
        )
        .await;
    bob.load(&session).await.unwrap();
    let turn = ann.start_prompt(&session, "ask\nsay private\nwait").await;
    let question = bob.question().await;
    bob.answer(&question, "allow_once").await;
    bob.take(|message| message["params"]["update"]["content"]["text"] == "private").await;
    for _ in 0..3 {
        bob.cancel(&session).await;
    }
    ann.finish(turn).await.unwrap();
    bob.call_on("session/close", &session).await.unwrap();
    ann.call_on("session/delete", &session).await.unwrap();
    User::operator(&gateway).must("PUT /v1/tenants/acme", json!({})).await;
    User::new(&gateway, "globex", "gus", "sessions").session().await;

    let lines = User::new(&gateway, "acme", "admin", "tenant:admin").all("/v1/audit?").await;
    let acts = lines.iter().map(|line| {
        format!("{} {}", line["subject"].as_str().unwrap(), line["action"].as_str().unwrap())
    });
    assert_eq!(
        Vec::from_iter(acts).join(", "),
        "ann session.create, ann session.share, bob session.load, ann turn.prompt, bob question.answer, \
         bob turn.cancel, bob session.close, ann session.delete, olga tenant.update"
    );
    assert!(
        lines[..8].iter().all(|line| line["session"] == session)
            && lines[8]["actorTenant"] == "ops"
    );
    assert!(!any_file_holds(&gateway.path("data"), "private"));
}

#[tokio::test]
async fn deleting_a_session_or_a_tenant_erases_its_content_and_keeps_its_usage() {
    let (gateway, mut client, first) = session("").await;
    let (second, operator) = (client.new_session().await.unwrap(), User::operator(&gateway));
    let (mut bystander, theirs) = User::new(&gateway, "globex", "gus", "sessions").session().await;
    let plant =
        |word: &str| format!("say {word}\nstderr {word}\nwrite file {word}\nremember {word}");
    let is_kept = |word| any_file_holds(&gateway.path("data"), word);
    client.run(&first, &plant("aardvark")).await;
    client.run(&second, &plant("buffalo")).await;
    bystander.run(&theirs, &plant("chamois")).await;

    client.call_on("session/delete", &first).await.unwrap();
    assert_eq!(["aardvark", "buffalo"].map(is_kept), [false, true]);
    client.start_turn(&second, "hang").await;
    operator.must("DELETE /v1/tenants/acme", Value::Null).await;
    assert_eq!(["buffalo", "chamois"].map(is_kept), [false, true]);
    while client.read().await {}

    let ann = User::new(&gateway, "acme", "ann", "sessions");
    assert_eq!(ann.status("GET /v1/usage").await, 403);
    operator.must("PUT /v1/tenants/acme", json!({})).await;
    assert_eq!(ann.connect().await.list().await, Vec::<Value>::new());
    assert_eq!(
        ann.all("/v1/usage?").await.iter().map(|line| line["turns"].as_u64().unwrap()).sum::<u64>(),
        3
    );
    assert_eq!(bystander.run(&theirs, "recall").await, "chamois\n");
}

#[tokio::test]
async fn retention_deletes_only_sessions_that_are_asleep() {
    let (gateway, mut client, awake) = session("lifecycle.retention = '100ms'").await;
    let asleep = client.new_session().await.unwrap();
    client.run(&asleep, "write file aardvark").await;
    client.call_on("session/close", &asleep).await.unwrap();
    let operator = User::operator(&gateway);
    eventually("it is deleted", async || {
        operator
            .all(&format!("/v1/audit?session={asleep}"))
            .await
            .iter()
            .any(|line| line["cause"] == "retention")
    })
    .await;
    assert!(!any_file_holds(&gateway.path("data"), "aardvark"));
    assert_eq!(
        Value::from_iter(client.list().await.iter().map(|listed| listed["sessionId"].clone())),
        json!([awake])
    );
}

#[tokio::test]
async fn a_tenants_rules_add_to_the_default_ones() {
    let (_gateway, mut client, session) = session(
        "tenants.default.rules = [{ action = 'deny', title = 'bad' }]\ntenants.acme.rules = [{ action = 'allow', title = '*' }]",
    )
    .await;
    for (title, expected) in [("bad", "reject_once"), ("good", "allow_once")] {
        assert_has(
            client.run(&session, &format!("question {title} allow_once,reject_once\nhear")).await,
            expected,
        );
    }
}

#[tokio::test]
async fn retention_also_ends_the_sessions_of_an_agent_that_is_no_longer_offered() {
    let mut gateway = Gateway::start(&Installation::scripted("old")).await;
    Client::with_session(&gateway.endpoint("old"), WebSocket).await;
    gateway.configure("lifecycle.retention = '1s'");
    gateway.restart(Signal::INT).await;
    assert_eq!(gateway.folders().len(), 1);
    eventually("it is deleted", async || gateway.folders().is_empty()).await;
}
