//! What a session can be set up with.

use crate::support::*;

#[tokio::test]
async fn a_setup_holds_over_rest_and_acp_and_again_after_a_wake() {
    let settings = "agents.scripted.instructions = 'Of the agent.'\ntenants.acme = { instructions = 'Of the tenant.', max_policy = 'allow' }";
    let gateway = Installation::layered(&[&with_shell(), settings]).start().await;
    let server = json!({ "name": "docs", "url": "http://docs.example/mcp", "headers": { "x-key": "planted" } });
    let setup = json!({
        "setup": "echo $GREETING >> $HOME/ran", "env": { "GREETING": "hi" }, "instructions": "Of the session.",
        "model": "large", "mcpServers": [server], "policy": "allow", "metadata": { "job": "7" },
    });
    let over_rest = RestSession::create(&gateway, setup.clone()).await;
    let params = json!({ "cwd": "/", "mcpServers": [], "_meta": { "acpgate": setup } });
    let made = over_rest.user.connect().await.call("session/new", params).await.unwrap();
    let over_acp = RestSession {
        user: over_rest.user.clone(),
        id: made["sessionId"].as_str().unwrap().into(),
    };

    for session in [over_rest, over_acp] {
        for opening in ["session/new", "session/load"] {
            let script = format!(
                "received session/prompt\nreceived session/set_config_option\nreceived {opening}\nenv\nask"
            );
            let said = session.turn(&script).await["text"].to_string();
            for part in [
                r"Of the agent.\\n\\nOf the tenant.\\n\\nOf the session.",
                "large",
                "docs",
                "GREETING=hi",
                "allow_once-id",
            ] {
                assert_has(&said, part);
            }
            assert!(!said.contains("planted"));
            session.sleep().await;
        }
        assert_eq!(session.sh("cat $HOME/ran").await, "hi\n");
        assert_eq!(
            (session.text("GET /diff", "").await, &session.get("").await["metadata"]),
            ("200 ".into(), &json!({ "job": "7" }))
        );
    }
    let shown = User::operator(&gateway)
        .must("PUT /v1/tenants/acme", json!({ "mcp_servers": [server] }))
        .await;
    assert!(
        !shown.to_string().contains("planted") && !any_file_holds(&gateway.path("data"), "planted")
    );
}

#[tokio::test]
async fn a_wrong_setup_is_refused_with_its_cause_and_leaves_no_session() {
    let host = GitHost::start("").await;
    let gateway =
        Installation::layered(&[&with_shell(), &host.route_for("scripted")]).start().await;
    let (ann, url, token) = (
        User::with_token(&gateway, gateway.token.clone()),
        format!("{}/app.git", host.url),
        json!({ "git": "planted-one" }),
    );
    for (setup, status, cause) in [
        (json!({ "agent": "other" }), 404, "choose one of scripted"),
        (json!({ "enw": {} }), 400, "enw"),
        (json!({ "policy": "allow" }), 403, "max_policy"),
        (json!({ "env": { "LD_PRELOAD": "x" } }), 403, "LD_PRELOAD"),
        (json!({ "mcpServers": [{ "name": "a", "url": "wss://docs.example" }] }), 400, "https://"),
        (json!({ "model": "huge" }), 400, "huge"),
        (json!({ "git": { "url": "file:///etc" } }), 400, "https://"),
        (json!({ "git": { "url": url } }), 422, "cloning the repository"),
        (json!({ "git": { "url": url, "ref": "none" }, "credentials": token }), 422, "none"),
        (
            json!({ "git": { "url": url }, "credentials": token, "setup": "echo oops; exit 7" }),
            422,
            "code 7. oops",
        ),
        (
            json!({ "git": { "url": url }, "credentials": token, "setup": { "command": "sleep 99", "timeoutMs": 50 } }),
            422,
            "longer than 50ms",
        ),
    ] {
        let (got, problem) = ann.send("POST /v1/sessions", setup).await;
        assert_has(&problem["detail"], cause);
        assert_eq!(got, status, "{problem}");
    }
    assert_eq!(ann.all("/v1/sessions?").await, [Value::Null; 0]);
}

#[tokio::test]
async fn a_clone_at_any_ref_takes_the_warm_agent_and_is_the_start_of_the_diff() {
    let host = GitHost::start(&format!(
        "echo old >a; git add a; {COMMIT} -m old; git tag v1; git branch side; echo new >a"
    ))
    .await;
    let gateway = Installation::layered(&[
        &with_shell(),
        &host.route_for("scripted"),
        "agents.scripted.warm = 1",
    ])
    .start()
    .await;
    let old = host.git("rev-parse v1").trim().to_owned();
    eventually("an agent is warm", async || {
        gateway.processes().iter().any(|(_, name)| name == "agent")
    })
    .await;
    let warm = gateway.sandboxes();
    for revision in ["side", "v1", &old] {
        let git = json!({ "url": format!("{}/app.git", host.url), "ref": revision, "author": "Fixer <f@example.com>" });
        let session = RestSession::create(
            &gateway,
            json!({ "git": git, "credentials": { "git": "planted-one" } }),
        )
        .await;
        assert_eq!(session.get("").await["baseCommit"], *old);
        assert_eq!(
            session.sh("echo more >>a; git commit -qam more; git log -1 --format=%an").await,
            "Fixer\n"
        );
        assert_has(session.text("GET /diff", "").await, "@@ -1,1 +1,2 @@\n old\n+more\n");
        session.sleep().await;
        eventually("the warm agent has gone with it", async || {
            !gateway.sandboxes().contains(&warm[0])
        })
        .await;
    }
}

#[tokio::test]
async fn without_a_repository_the_setup_command_waits_for_the_upload_and_its_failure_fails_the_turn()
 {
    let gateway = Gateway::start(&with_shell()).await;
    let session = RestSession::create(&gateway, json!({ "setup": "cp list installed" })).await;
    assert_eq!(session.turn("say early").await["error"]["reason"], "setup_failed");
    assert_has(session.text("GET /logs", "").await, "list");
    session.bytes("PUT /files/list", "things").await;
    assert_eq!(session.turn("read installed").await["text"], "things");
}

#[tokio::test]
async fn a_session_stops_at_its_own_budget_of_tokens() {
    let usage = async || {
        axum::Json(json!({ "model": "m", "usage": { "input_tokens": 30, "output_tokens": 12 } }))
    };
    let model = serve(axum::Router::new().fallback(usage)).await;
    let mut installation = Installation::new(&format!(
        "agents.scripted = {{ api = 'anthropic', base_url = '{model}', api_key.env = 'KEY', env.MODEL_URL = '{{model_url}}' }}"
    ));
    installation.env.push(("KEY".into(), "key".into()));
    let gateway = installation.start().await;
    let session = RestSession::create(&gateway, json!({ "maxTokens": 40 })).await;
    let usage = session.turn(r#"model POST /v1/messages {"model":"m"}"#).await["usage"].take();
    assert_eq!((&usage["inputTokens"], &usage["outputTokens"]), (&json!(30), &json!(12)));
    session.sleep().await;
    assert_has(session.text("POST /prompts", r#"{"text":"more"}"#).await, "quota_exceeded");
}
