//! The real npm and git, inside a sandbox, against servers of the test's own.

use crate::support::*;

fn installation(settings: &str) -> Installation {
    Installation::layered(&[&with_tools(), settings])
}

#[tokio::test]
async fn npm_installs_from_an_allowed_host_and_is_refused_another() {
    let registry = Registry::default();
    registry.publish("1.0.0");
    // A sandbox takes 127.0.0.1 for itself.
    let plain = serve_at("127.0.0.2", registry.routes("https")).await;
    let ca = PrivateCa::new();
    let (allowed, other) =
        (ca.secure("127.0.0.2", &plain).await, ca.secure("127.0.0.2", &plain).await);
    let installation = installation(&format!(
        "egress.ca_file = 'ca.pem'\nagents.scripted.allow_hosts = ['{}']",
        &allowed[8..]
    ));
    ca.install(&installation);
    let gateway = installation.start().await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;

    let install = |registry| {
        format!(
            "sh npm install agent --registry {registry} --no-audit --no-update-notifier --fetch-retries 0 --ignore-scripts && ls node_modules/agent"
        )
    };
    assert_has(client.run(&session, &install(&other)).await, "403");
    until_logged(&gateway, &session, &format!("refused: {} is not in allow_hosts", &other[8..]))
        .await;
    assert_has(client.run(&session, &install(&allowed)).await, "package.json");
}

#[tokio::test]
async fn git_clones_and_pushes_through_a_route_across_a_change_of_token_that_it_never_holds() {
    let host = GitHost::start("").await;
    let ca = PrivateCa::new();
    let url = ca.secure("localhost", &host.url).await;
    let installation = installation(&format!(
        "egress.ca_file = 'ca.pem'\nroutes.git = {{ base_url = '{url}', git = true }}\nagents.scripted.routes = ['git']"
    ));
    ca.install(&installation);
    let gateway = installation.start().await;
    let ann = User::new(&gateway, "acme", "ann", "sessions");
    let (mut client, session) = ann.session().await;
    let credentials = format!("PUT /v1/sessions/{session}/credentials");

    ann.must(&credentials, json!({ "git": "planted-one" })).await;
    assert_has(
        client
            .run(&session, &format!("sh git clone -q {url}/app.git . && git log --oneline"))
            .await,
        "first",
    );
    host.change_token();
    // It is large enough for git to send it in chunks.
    let change = format!("sh head -c 3000000 /dev/urandom >big; git add big; {COMMIT} -m second");
    let turn = client
        .start_prompt(
            &session,
            &format!("{change}\nsh git push\nask\nsh git push -q; env; cat .git/config"),
        )
        .await;
    let question = client.question().await;
    until_logged(&gateway, &session, "localhost answered 401").await;
    ann.must(&credentials, json!({ "git": "planted-two" })).await;
    client.answer(&question, "allow_once").await;
    client.finish(turn).await.unwrap();

    assert_eq!(host.git("log --format=%s"), "second\nfirst\n", "{:?}", client.said());
    let shown =
        format!("{:?}{}{}", client.inbox, gateway.log(), session_log(&gateway, &session).await);
    for secret in ["planted", "eC1hY2Nlc3M"] {
        assert!(!shown.contains(secret) && !any_file_holds(&gateway.path("data"), secret));
    }
}
