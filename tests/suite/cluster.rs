//! Three nodes with the Docker backend, behind HAProxy, with PostgreSQL and S3.

use futures_util::future::join_all;

use crate::support::*;

#[tokio::test]
async fn the_official_clients_work_through_a_round_robin_balancer() {
    let cluster = Nodes::start(&[]).await;
    crate::interop::run_all(&cluster.ann.endpoint).await;
    assert!(
        cluster.nodes.iter().filter(|node| node.log().contains("a session got an agent")).count()
            > 1
    );
}

#[tokio::test]
async fn clients_at_other_nodes_follow_answer_and_cancel_a_session_until_it_is_taken_from_them() {
    let cluster = Nodes::start(&[]).await;
    let session = cluster.session_at(0).await;
    session
        .at(&cluster.url)
        .must("POST /shares", json!({ "subject": "bob", "access": "view" }))
        .await;
    let mut bob = User::new(&cluster.nodes[2], "acme", "bob", "sessions").connect().await;
    bob.load(&session.id).await.unwrap();
    assert_eq!(reason(&bob.prompt(&session.id, "say no").await), "forbidden");

    for transport in TRANSPORTS {
        let mut ann = Client::connect(&cluster.at(1).endpoint, transport).await;
        ann.call("session/resume", json!({ "sessionId": session.id, "cwd": "/" })).await.unwrap();
        ann.run_allowing(&session.id, "stream 20000\nask").await;
        let turn = ann.start_turn(&session.id, "wait").await;
        ann.cancel(&session.id).await;
        assert_eq!(ann.stop_reason(turn).await.unwrap(), "cancelled");
        bob.until_said("allow_once-id").await;
        bob.inbox.retain(|message| {
            message["params"]["update"]["content"]["text"]
                .as_str()
                .is_some_and(|text| text.len() == 200)
        });
        assert_eq!(bob.numbers(), Vec::from_iter(0..20000));
    }
    assert_eq!(cluster.at(2).all("/v1/sessions?").await[0]["state"], "idle");
    session.must("POST /shares", json!({ "subject": "bob", "access": "drive" })).await;
    eventually("bob may drive", async || bob.prompt(&session.id, "say yes").await.is_ok()).await;
    session.must("DELETE /shares/bob", Value::Null).await;
    session.turn("say after").await;
    assert_eq!(reason(&bob.load(&session.id).await), "session_not_found");
    assert!(!bob.said().concat().contains("after"));

    let mut ann = cluster.at(1).connect().await;
    assert_eq!(ann.run(&session.id, "big 30000000").await.len(), 30_000_000);
    ann.call_on("session/delete", &session.id).await.unwrap();
    assert_eq!((ann.list().await, session.bytes("GET", "").await.0), (vec![], 404));
    eventually("its lease and its snapshots are gone", async || {
        cluster.services.lease(&session.id, "1").is_empty()
            && cluster.services.snapshots_of(&session.id) == 0
    })
    .await;
}

#[tokio::test]
async fn any_node_serves_files_commands_events_and_previews() {
    let cluster = Nodes::start(&[&with_shell()]).await;
    let create = async |node| {
        cluster.at(node).must("POST /v1/sessions", json!({ "idempotencyKey": "k" })).await["id"]
            .take()
    };
    let ids = join_all([0, 1, 2].map(create)).await;
    assert_eq!(ids, [ids[0].clone(), ids[0].clone(), ids[0].clone()]);
    let session = RestSession { user: cluster.ann.clone(), id: ids[0].as_str().unwrap().into() };
    session.bytes("PUT /files/server.py", crate::previews::SERVER).await;
    session.sh("python3 server.py & until [ -e ready ]; do sleep 0.05; done").await;
    let link: reqwest::Url = session.must("POST /previews", json!({ "port": 3000 })).await["url"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();

    for (node, transport) in cluster.nodes.iter().flat_map(|node| [(node, Http1), (node, Http2)]) {
        let (there, large, http) =
            (session.at(&node.url), vec![7; 5_000_000], node.endpoint("").http(transport));
        let file = format!("{}/v1/sessions/{}/files/a%20b", node.url, session.id);
        http.put(file)
            .bearer_auth(&node.token)
            .body(large.clone())
            .send()
            .await
            .unwrap()
            .error_for_status()
            .unwrap();
        assert_eq!(there.bytes("GET /files/a%20b", "").await, (200, large));
        let mut events = there.user.request(&there.line("GET /events")).send().await.unwrap();
        there.turn(&format!("say {transport:?} {}", node.url)).await;
        while !String::from_utf8_lossy(&events.chunk().await.unwrap().unwrap()).contains("turn_end")
        {
        }
        let previewed = node
            .endpoint("")
            .http(Http1)
            .post(format!("{}/?{}", node.url, link.query().unwrap()))
            .header("host", link.host_str().unwrap());
        assert_has(previewed.body("sent").send().await.unwrap().text().await.unwrap(), "sent");
    }
}

#[tokio::test]
async fn tickets_revocations_settings_and_quotas_hold_on_every_node() {
    let cluster = Nodes::start(&["tenants.acme = { max_active_sessions = 2, max_sessions = 3 }\ntenants.noisy.requests_per_minute = 6"]).await;
    let ticket = cluster.at(0).must("POST /v1/tickets", Value::Null).await["ticket"].take();
    let open = async |node: usize| {
        tokio_tungstenite::connect_async(format!(
            "{}/acp?ticket={}",
            cluster.nodes[node].url.replace("http", "ws"),
            ticket.as_str().unwrap()
        ))
        .await
    };
    assert_eq!((open(1).await.is_ok(), open(2).await.is_ok()), (true, false));

    let (first, _) = (cluster.session_at(0).await, cluster.session_at(1).await);
    assert_has(cluster.at(2).send("POST /v1/sessions", json!({})).await.1, "2 active sessions");
    first.sleep().await;
    eventually("its place is free", async || {
        cluster.services.lease(&first.id, "sandbox").is_empty()
    })
    .await;
    cluster.session_at(2).await;
    assert_has(cluster.at(0).send("POST /v1/sessions", json!({})).await.1, "3 stored sessions");

    let noisy = cluster
        .nodes
        .iter()
        .map(|node| User::new(node, "noisy", "ned", "sessions"))
        .collect::<Vec<_>>();
    noisy[1].must("GET /v1/agents", Value::Null).await;
    while noisy[0].status("GET /v1/agents").await == 200 {}
    tokio::time::sleep(std::time::Duration::from_secs(4)).await;
    let more = [noisy[1].status("GET /v1/agents").await, noisy[1].status("GET /v1/agents").await];
    assert_eq!(more[1], 429, "what one node has let in counts on the others after a few beats");

    let (mut client, operators) =
        (cluster.at(2).connect().await, Vec::from_iter(cluster.nodes.iter().map(User::operator)));
    let revoke = async |(at, subject): (usize, &str)| {
        operators[at % 3]
            .must("POST /v1/tenants/acme/revocations", json!({ "subject": subject }))
            .await
    };
    join_all(["ann", "b", "c", "d", "e", "f"].into_iter().enumerate().map(revoke)).await;
    while client.read().await {}
    assert_eq!(
        operators[1].must("GET /v1/tenants/acme", Value::Null).await["revocations"]
            .as_object()
            .unwrap()
            .len(),
        6
    );
    operators[2].must("DELETE /v1/tenants/acme", Value::Null).await;
    assert_eq!(cluster.services.postgres.ask("SELECT count(*) FROM sessions"), "0");
}

#[tokio::test]
async fn a_session_that_slept_or_was_killed_by_a_cancel_wakes_on_another_node_with_its_files_and_memory()
 {
    let mut cluster = Nodes::start(&[&with_shell()]).await;
    let session = cluster.session_at(0).await;
    session.turn("remember blue\nsh echo one >a; mkdir closed; echo 1 >closed/é; ln -s a link; chmod 0 closed/é closed; head -c 20M /dev/urandom >big; cksum big >sum").await;
    session.sleep().await;
    cluster.nodes[0].end(Signal::TERM);

    let session = session.at(&cluster.nodes[1].url);
    let turn =
        session.must("POST /prompts", json!({ "text": "remember red\nwrite a two\nhang" })).await;
    eventually("it has written", async || session.text("GET /files/a", "").await.contains("two"))
        .await;
    session.must("POST /cancel", Value::Null).await;
    assert_eq!(session.until_rest(&turn).await["stopReason"], "cancelled");
    cluster.nodes[1].end(Signal::TERM);

    let session = session.at(&cluster.url);
    assert_eq!(
        session.turn("recall\nsh cat link closed/é; cksum big | cmp - sum").await["text"],
        "blue\nred\none\ntwo1\n"
    );
    assert_has(session.text("GET /diff", "").await, "+one");
    cluster.services.save_turn(&session, "write a three").await;
    eventually("only its last snapshot is kept", async || {
        cluster.services.snapshots_of(&session.id) == 1
    })
    .await;
    assert!(cluster.nodes[..2].iter().all(|node| node.folders().is_empty()));
}

#[tokio::test]
async fn a_restart_of_postgresql_that_outlasts_the_leases_delays_a_turn_and_loses_nothing() {
    let mut cluster = Nodes::start(&["cluster.lease = '4s'"]).await;
    let session = cluster.session_at(0).await;
    let mut client = cluster.at(1).connect().await;
    let turn = client.start_turn(&session.id, "stream 3000 1000").await;
    cluster.services.postgres.stop();
    eventually("it is not ready", async || cluster.at(0).status("GET /readyz").await == 503).await;
    tokio::time::sleep(std::time::Duration::from_secs(2)).await;
    cluster.services.postgres.start(&[]).await;

    assert_eq!(client.stop_reason(turn).await.unwrap(), "end_turn");
    assert_eq!(client.numbers(), Vec::from_iter(0..3000));
    client.load(&session.id).await.unwrap();
    assert_eq!(client.said().len(), 3001);
    assert!(cluster.nodes.iter_mut().all(|node| node.exit_status().is_none()));
}

#[tokio::test]
async fn while_s3_is_down_no_sandbox_is_given_up() {
    let cluster = Nodes::start(&["lifecycle.idle_ttl = '1s'"]).await;
    let (idle, closed) = (cluster.session_at(0).await, cluster.session_at(0).await);
    cluster.services.set_s3(false).await;
    for session in [&idle, &closed] {
        session.turn("write a kept").await;
    }
    closed.sleep().await;
    until_logged(&cluster.nodes[0], &idle.id, "the sandbox is kept until its files are saved")
        .await;
    eventually("it has tried for longer than idle_ttl", async || {
        cluster.nodes[0].log().matches("could not be saved").count() > 2
    })
    .await;
    assert_eq!(
        (&idle.get("").await["state"], cluster.nodes[0].sandboxes().len()),
        (&json!("idle"), 2)
    );

    cluster.services.set_s3(true).await;
    until_asleep(&cluster.nodes[0]).await;
    cluster.services.set_s3(false).await;
    assert_has(&idle.turn("read a").await["error"], "snapshot cannot be read");
    cluster.services.set_s3(true).await;
    for session in [idle, closed] {
        assert_eq!(session.turn("read a").await["text"], "kept");
    }
}

#[tokio::test]
async fn when_a_machine_dies_its_sessions_go_on_from_their_snapshots_and_say_what_was_lost() {
    let mut cluster = Nodes::start(&["cluster.lease = '4s'"]).await;
    let session = cluster.session_at(0).await;
    cluster.services.save_turn(&session, "write a saved").await;
    let turn = session.must("POST /prompts", json!({ "text": "write a lost\nwait" })).await;
    eventually("it has written", async || session.text("GET /files/a", "").await.contains("lost"))
        .await;
    cluster.nodes[0].end(Signal::KILL);
    // Here the other nodes share its Docker, as they would not on machines of their own.
    docker(&["rm", "--force", &format!("acpgate-{}", cluster.nodes[0].sandboxes()[0])]);

    let session = session.at(&cluster.url);
    assert_eq!(session.until_rest(&turn).await["error"]["reason"], "agent_exited");
    assert_eq!(session.turn("read a").await["text"], "saved");
    let mut client = cluster.ann.connect().await;
    client.load(&session.id).await.unwrap();
    client.until_said("what came after is lost").await;
}

#[tokio::test]
async fn a_node_that_is_back_at_once_goes_on_with_its_turns_and_one_that_drains_lets_them_end() {
    let mut cluster = Nodes::start(&[]).await;
    let session = cluster.session_at(0).await;
    let turn = session.turn("write a 1\nask\nsleep 2000\nread a").await;
    cluster.nodes[0].restart(Signal::KILL).await;
    let session = session.at(&cluster.url);
    let question = session.get("/permissions").await["items"][0]["id"].take();
    cluster.nodes[0].signal(Signal::TERM);
    eventually("it is not ready", async || cluster.at(0).status("GET /readyz").await == 503).await;
    session
        .must(
            &format!("POST /permissions/{}", question.as_str().unwrap()),
            json!({ "allow": true }),
        )
        .await;
    eventually("it has ended", async || {
        cluster.nodes[0].exit_status().is_some_and(|status| status.success())
    })
    .await;

    assert_eq!(session.until_rest(&turn).await["stopReason"], "end_turn");
    assert_eq!(session.turn("read a").await["text"], "1");
}

#[tokio::test]
async fn the_database_is_reached_over_tls_whose_certificate_is_checked() {
    let (mut services, ca) = (Services::start().await, PrivateCa::new());
    let (certificate, key) = ca.issue("127.0.0.1");
    services.postgres.stop();
    std::fs::write(services.postgres.path("data/server.crt"), certificate.pem()).unwrap();
    std::fs::write(services.postgres.path("data/server.key"), key.serialize_pem()).unwrap();
    sh(services.postgres.path("data"), "chmod 600 server.key");
    services.postgres.start(&["-c", "ssl=on"]).await;
    let mut node = services.node(&[]);
    node.env[0].1 = node.env[0].1.replace("disable", "verify-full");
    assert_has(node.try_start(node.command("serve")).await.err().unwrap(), "UnknownIssuer");

    ca.install(&node);
    let config = std::fs::read_to_string(node.path("acpgate.toml")).unwrap();
    std::fs::write(
        node.path("acpgate.toml"),
        config.replace("[cluster]", "[cluster]\ndatabase_ca_file = 'ca.pem'"),
    )
    .unwrap();
    let _gateway = node.start().await;
    assert_eq!(services.postgres.ask("SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name LIKE 'acpgate%'"), "t");
}

#[tokio::test]
async fn a_snapshot_leaves_mounts_alone_and_survives_a_killed_container_and_an_older_database() {
    let (services, shared) = (Services::start().await, tempfile::tempdir().unwrap());
    sh(shared.path(), "chmod 777 .; echo old >note; chmod 666 note");
    let mounts = format!(
        "agents.scripted.mounts = [{{ source = {:?}, target = '/agent' }}, {{ source = {1:?}, target = '/home/agent/own/skills' }},
            {{ source = {1:?}, target = '/workspace/shared', writable = true }}]",
        acpgate_tests::scripted_agent(),
        shared.path(),
    );
    let gateway = services.node(&[&mounts]).start().await;
    let session = RestSession::create(&gateway, json!({})).await;
    services.save_turn(&session, "write a 1").await;
    let older = services.lease(&session.id, "snapshot");

    let turn = session.must("POST /prompts", json!({ "text": "write a 2\nwait" })).await;
    eventually("it has written", async || session.text("GET /files/a", "").await == "200 12").await;
    docker(&["kill", &format!("acpgate-{}", gateway.sandboxes()[0])]);
    assert_eq!(session.until_rest(&turn).await["error"]["reason"], "agent_exited");
    until_asleep(&gateway).await;

    sh(shared.path(), "printf new >note");
    services.postgres.ask(&format!("UPDATE leases SET snapshot = '{older}'"));
    assert_eq!(session.turn("read a\nread shared/note").await["text"], "12new");
}

#[tokio::test]
async fn a_tenants_idle_session_gives_way_once_it_is_saved() {
    let cluster =
        Nodes::start(&["tenants.acme.max_active_sessions = 2\nlifecycle.reuse_grace = '10ms'"])
            .await;
    let (first, _) = (cluster.session_at(0).await, cluster.session_at(1).await);
    first.turn("write a kept").await;
    let pause = async || tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    pause().await;
    cluster.session_at(0).await;
    pause().await;
    assert_eq!(first.turn("read a").await["text"], "kept");
}

#[tokio::test]
async fn a_node_that_cannot_renew_its_lease_lets_no_model_call_out_until_it_can() {
    let (mut services, (calls, mut called)) =
        (Services::start().await, tokio::sync::mpsc::channel(8));
    let model = serve(
        axum::Router::new().fallback(async move || calls.try_send(()).map(|()| "answer").unwrap()),
    )
    .await;
    let settings = format!(
        "cluster.lease = '2s'\n[agents.scripted]\nenv.MODEL_URL = '{{model_url}}'\napi = 'anthropic'\napi_key.env = 'PATH'\nbase_url = '{model}'"
    );
    let gateway = services.node(&[&settings]).start().await;
    let session = RestSession::create(&gateway, json!({})).await;
    let turn = session
        .must(
            "POST /prompts",
            json!({ "text": "await go\nmodel POST /v1/messages {\"model\":\"m\"}" }),
        )
        .await;
    services.postgres.stop();
    let http = gateway.endpoint("").http(Http1);
    eventually("it is not ready", async || {
        http.get(format!("{}/readyz", gateway.url)).send().await.unwrap().status() == 503
    })
    .await;

    std::fs::write(
        gateway.path("data/folders").join(&gateway.sandboxes()[0]).join("workspace/go"),
        "",
    )
    .unwrap();
    assert!(tokio::time::timeout(std::time::Duration::from_secs(2), called.recv()).await.is_err());
    services.postgres.start(&[]).await;
    assert_eq!(session.until_rest(&turn).await["stopReason"], "end_turn");
    called.try_recv().unwrap();
}
