//! Allowed hosts, named routes, and the corporate proxy. Every target is a listener of the test's.

use crate::identity::Provider;
use crate::support::*;

fn get(target: &str) -> String {
    let host = target.strip_prefix("http://").and_then(|rest| rest.split('/').next());
    let host = host.unwrap_or("elsewhere");
    format!(
        "http GET {target} HTTP/1.1|host: {host}|authorization: Bearer mine|connection: close||"
    )
}

fn tunnel(place: &str) -> String {
    format!(
        "http CONNECT {place} HTTP/1.1|host: {place}||GET /inside HTTP/1.1|host: {place}|connection: close||"
    )
}

#[tokio::test]
async fn only_allowed_hosts_are_reached_and_a_private_address_must_be_named() {
    let (routes, heads) = echo();
    let mut places = Vec::new();
    for _ in 0..3 {
        places.push(serve(routes.clone()).await.replace("http://", ""));
    }
    let [allowed, tenants, other] = &places[..] else { unreachable!() };
    let by_name = other.replace("127.0.0.1", "localhost");
    let settings = format!(
        "agents.scripted.allow_hosts = ['{allowed}', '{by_name}']\ntenants.acme.allow_hosts = ['{tenants}']"
    );
    let (gateway, mut client, session) = session(&settings).await;

    for place in [allowed, tenants] {
        for script in [get(&format!("http://{place}/a?b")), tunnel(place)] {
            assert!(client.run(&session, &script).await.ends_with("pong"), "{script}");
        }
    }
    let first = std::mem::take(&mut *heads.lock().unwrap()).remove(0);
    assert!(
        first.starts_with("GET /a?b\n") && first.contains(&format!("host: {allowed}\n")),
        "{first}"
    );

    for (place, why) in [(other, "is not in allow_hosts"), (&by_name, "has a private address")] {
        for (script, what) in
            [(get(&format!("http://{place}/")), "request"), (tunnel(place), "connection")]
        {
            assert_has(client.run(&session, &script).await, "HTTP/1.1 403");
            until_logged(&gateway, &session, &format!("a {what} was refused: {place} {why}")).await;
        }
    }
    let (mut stranger, theirs) = User::new(&gateway, "globex", "gus", "sessions").session().await;
    assert_has(stranger.run(&theirs, &tunnel(tenants)).await, "HTTP/1.1 403");
    assert_eq!(heads.lock().unwrap().len(), 0);
}

#[tokio::test]
async fn a_route_adds_the_sessions_secret_or_else_the_tenants_or_else_the_operators() {
    let (routes, heads) = echo();
    let url = serve(routes).await;
    let settings = format!(
        "routes.docs = {{ base_url = '{url}/mcp', secret.env = 'DOCS' }}
         routes.unused.base_url = '{url}'
         agents.scripted = {{ routes = ['docs'], env.DOCS_URL = '{{route:docs}}' }}"
    );
    let mut installation = Installation::new(&settings);
    installation.env.push(("DOCS".into(), "planted-operator".into()));
    let mut gateway = installation.start().await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let server =
        json!({ "type": "http", "name": "docs", "url": format!("{url}/mcp"), "headers": [] });
    let new = |credentials| json!({ "cwd": "/", "mcpServers": [server], "_meta": { "acpgate": { "credentials": credentials } } });
    for wrong in [json!("planted"), json!({ "unused": "planted" })] {
        let refused = client.call("session/new", new(wrong)).await;
        assert!(
            reason(&refused) == "invalid_params" && !format!("{refused:?}").contains("planted")
        );
    }
    let session = client
        .call("session/new", new(json!({ "docs": "planted-session" })))
        .await
        .unwrap()["sessionId"]
        .as_str()
        .unwrap()
        .to_owned();
    let inside =
        client.run_json(&session, "received session/new").await["mcpServers"][0]["url"].take();
    assert_has(
        client.run(&session, "env").await,
        &format!("DOCS_URL={}\n", inside.as_str().unwrap()),
    );
    User::operator(&gateway)
        .must("PUT /v1/tenants/acme/credentials/docs", json!({ "secret": "planted-tenant" }))
        .await;

    gateway.restart(Signal::KILL).await;
    let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
    let mut client = admin.connect().await;
    for (change, expected) in [
        (None, "planted-session"),
        (
            Some((format!("PUT /v1/sessions/{session}/credentials"), json!({ "docs": null }))),
            "planted-tenant",
        ),
        (
            Some(("DELETE /v1/tenants/acme/credentials/docs".into(), Value::Null)),
            "planted-operator",
        ),
    ] {
        if let Some((line, body)) = change {
            admin.must(&line, body).await;
        }
        assert_has(client.run(&session, &get("/routes/docs/x?y")).await, "pong");
        let head = heads.lock().unwrap().pop().unwrap();
        assert!(
            head.starts_with("GET /mcp/x?y\n")
                && head.contains(&format!("Bearer {expected}\n"))
                && !head.contains("mine"),
            "{head}"
        );
    }
    for script in [
        get("/routes/docs/%2e%2e/admin"),
        get("/routes/unused/x"),
        get("/routes/docs").replace("GET", "TRACE"),
    ] {
        assert_has(client.run(&session, &script).await, "HTTP/1.1 403");
    }
    assert!(
        heads.lock().unwrap().is_empty()
            && !any_file_holds(&gateway.path("data"), "planted")
            && !gateway.log().contains("planted")
    );
}

/// The names end in `.test`, so only the proxy can find them.
#[tokio::test]
async fn all_outbound_traffic_goes_through_the_corporate_proxy_and_trusts_its_ca() {
    let ((routes, _), ca, provider, (proxy, asked)) =
        (echo(), PrivateCa::new(), Provider::start().await, forward_proxy().await);
    let plain = serve(routes).await;
    let (model, service, keys) = (
        ca.secure("model.test", &plain).await,
        ca.secure("service.test", &plain).await,
        ca.secure("id.test", &provider.url).await,
    );
    let (direct, host) =
        (plain.replace("http://", ""), plain.replace("http://127.0.0.1", "127.0.0.2"));
    let settings = |ca_file: &str| {
        format!(
            "egress = {{ proxy = 'http://me:p%40ss@{proxy}', no_proxy = ['{direct}'] {ca_file} }}
         routes.service.base_url = '{service}'
         [agents.scripted]
         routes = ['service']
         allow_hosts = ['{host}', '{direct}']
         api = 'anthropic'
         api_key.env = 'PATH'
         base_url = '{model}'
         env.MODEL_URL = '{{model_url}}'
         {}",
            Provider::settings("id", &keys, "")
        )
    };
    let installation = Installation::new(&settings(""));
    ca.install(&installation);
    let gateway = installation.start().await;
    let (mut client, session) =
        Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    assert_has(client.run(&session, "model POST /v1/messages {}").await, "HTTP/1.1 502");

    gateway.configure(&settings(", ca_file = 'ca.pem'"));
    gateway.reload().await;
    assert_eq!(
        User::with_token(&gateway, provider.token("id", "known", json!({})))
            .status("GET /v1/usage")
            .await,
        200
    );
    for script in [
        "model POST /v1/messages {}",
        &get("/routes/service"),
        &tunnel(&host),
        &get(&format!("http://{host}/")),
        &tunnel(&direct),
    ] {
        assert_has(client.run(&session, script).await, "pong");
    }
    let asked = asked.lock().unwrap();
    let hosts = std::collections::BTreeSet::from_iter(
        asked.iter().map(|head| head.split([' ', ':']).nth(1).unwrap()),
    );
    assert_eq!(Vec::from_iter(hosts), ["127.0.0.2", "id.test", "model.test", "service.test"]);
    assert!(
        asked.iter().all(|head| head.contains("proxy-authorization: basic bwu6cebzcw==")),
        "{asked:?}"
    );
}

#[tokio::test]
async fn an_mcp_servers_headers_stay_at_the_gateway_and_open_no_host() {
    let (routes, heads) = echo();
    let [allowed, routed, other] =
        [serve(routes.clone()).await, serve(routes.clone()).await, serve(routes).await];
    let gateway = Gateway::start(&format!(
        "routes.docs.base_url = '{routed}'\nagents.scripted = {{ routes = ['docs'], allow_hosts = ['{}'] }}",
        &allowed[7..]
    ))
    .await;
    let headers = json!([{ "name": "Authorization", "value": "Bearer planted" }]);
    let server = |kind, url| json!({ "type": kind, "name": kind, "url": format!("{url}/mcp?v=1"), "headers": headers });
    let servers = [
        server("http", &allowed),
        server("http", &routed),
        server("http", &other),
        server("sse", &allowed),
    ];
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let made =
        client.call("session/new", json!({ "cwd": "/", "mcpServers": servers })).await.unwrap();
    let session = made["sessionId"].as_str().unwrap();
    client.until_said("with headers: sse").await;
    client.inbox.clear();

    let seen = client.run_json(session, "received session/new").await;
    assert!(!seen.to_string().contains("planted"), "{seen}");
    for (at, expected) in ["pong", "pong", "is not in allow_hosts"].into_iter().enumerate() {
        let url: reqwest::Url = seen["mcpServers"][at]["url"].as_str().unwrap().parse().unwrap();
        assert_has(client.run(session, &get(url.path())).await, expected);
    }
    let is_right = |head: &String| {
        head.starts_with("GET /mcp?v=1\n")
            && head.contains("Bearer planted")
            && !head.contains("mine")
    };
    assert_eq!(Vec::from_iter(heads.lock().unwrap().iter().map(is_right)), [true; 2]);
}

#[tokio::test]
async fn behind_a_proxy_a_name_that_a_pattern_allows_is_dialled_at_its_checked_address() {
    let ((routes, _), (proxy, asked)) = (echo(), forward_proxy().await);
    let place = serve(routes).await.replace("http://", "");
    let (port, name) = (place.rsplit(':').next().unwrap(), place.replace("127.0.0.1", "localhost"));
    let settings = |more| {
        format!(
            "egress.proxy = 'http://{proxy}'\nagents.scripted.allow_hosts = ['*:{port}', {more}]"
        )
    };
    let (gateway, mut client, session) = session(&settings("")).await;
    assert_has(client.run(&session, &tunnel(&name)).await, "has a private address");

    gateway.configure(&settings("'127.0.0.1:*', '[::1]:*'"));
    gateway.reload().await;
    assert_has(client.run(&session, &tunnel(&name)).await, "pong");
    assert_has(&asked.lock().unwrap()[0], &format!("connect {place} "));
}
