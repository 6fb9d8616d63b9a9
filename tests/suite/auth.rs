//! Tokens, and who can reach a session.

use std::os::unix::fs::PermissionsExt;

use jsonwebtoken::{Algorithm, EncodingKey, Header};

use crate::support::*;

#[tokio::test]
async fn a_bad_token_gets_401_and_starts_nothing() {
    let gateway = Gateway::start("").await;
    let key = std::fs::read_to_string(gateway.path("data/token.key")).unwrap();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let sign = |algorithm, key: &str, field: &str, value: Value| {
        let mut claims = json!({ "iss": "acpgate", "aud": "acpgate", "sub": "ann", "tenant": "acme", "exp": now + 600 });
        claims[field] = value;
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        jsonwebtoken::encode(
            &Header::new(algorithm),
            &claims,
            &EncodingKey::from_secret(key.trim().as_bytes()).unwrap(),
        )
        .unwrap()
    };
    let with = |field, value| sign(Algorithm::HS256, &key, field, value);
    let good = with("scope", json!("sessions"));
    let payload = good.split('.').nth(1).unwrap();

    let mut tokens = vec![
        ("missing", String::new()),
        ("not a JWT", "hello".into()),
        ("unsigned", format!("eyJhbGciOiJub25lIn0.{payload}.")),
        ("without its signature", format!("{}.", good.rsplit_once('.').unwrap().0)),
        ("wrongly signed", sign(Algorithm::HS256, &"k".repeat(64), "", Value::Null)),
        ("of another algorithm", sign(Algorithm::HS512, &key, "", Value::Null)),
        ("expired", with("exp", json!(now - 1))),
        ("not valid yet", with("nbf", json!(now + 600))),
        ("for another audience", with("aud", json!("other"))),
        ("from another issuer", with("iss", json!("other"))),
        ("with an empty tenant", with("tenant", json!(""))),
    ];
    tokens.extend(
        ["iss", "aud", "sub", "exp", "tenant"].map(|claim| (claim, with(claim, Value::Null))),
    );

    let (endpoint, http) = (gateway.endpoint("scripted"), gateway.endpoint("").http(Http1));
    let initialize = json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": { "protocolVersion": 1 } });
    for (what, token) in &tokens {
        for request in [
            http.post(&endpoint.url).json(&initialize),
            http.get(&endpoint.url),
            http.delete(&endpoint.url),
        ] {
            let response = if token.is_empty() { request } else { request.bearer_auth(token) }
                .send()
                .await
                .unwrap();
            assert_eq!(
                (response.status().as_u16(), response.headers()["www-authenticate"].as_bytes()),
                (401, &b"Bearer"[..]),
                "{what}"
            );
            assert_eq!(response.json::<Value>().await.unwrap()["reason"], "unauthorized");
        }
        assert_has(
            Endpoint { token: token.clone(), ..endpoint.clone() }.websocket().await.unwrap_err(),
            "401",
        );
    }
    until_asleep(&gateway).await;
    assert!(!gateway.log().contains(payload));

    // The same signer's good token works, and only now is there an agent.
    Client::connect(&Endpoint { token: good, ..endpoint }, Http1).await;
    assert_eq!(gateway.sandboxes().len(), 1);
}

#[tokio::test]
async fn the_first_start_makes_keys_that_only_their_owner_can_read() {
    let gateway = Gateway::start("").await;
    for (path, mode) in [("data", 0o700), ("data/token.key", 0o600), ("data/store.key", 0o600)] {
        assert_eq!(
            gateway.path(path).metadata().unwrap().permissions().mode() & 0o777,
            mode,
            "{path}"
        );
    }
}

#[tokio::test]
async fn someone_elses_session_looks_like_one_that_does_not_exist() {
    let (gateway, mut owner, live) = session(&Installation::scripted("other")).await;
    let turn = owner.start_prompt(&live, "ask").await;
    let question = owner.question().await;

    let as_someone = |tenant, subject| Endpoint {
        token: gateway.installation.token(tenant, subject, "1h"),
        ..gateway.endpoint("scripted")
    };
    for endpoint in
        [as_someone("acme", "bob"), as_someone("globex", "ann"), gateway.endpoint("other")]
    {
        let mut stranger = Client::connect(&endpoint, Http1).await;
        stranger.answer(&question, "allow_once").await;
        stranger.cancel(&live).await;
        for method in [
            "session/load",
            "session/resume",
            "session/prompt",
            "session/set_mode",
            "session/close",
            "session/delete",
            "_echo",
        ] {
            let params =
                |id: &str| json!({ "sessionId": id, "cwd": "/", "prompt": [], "modeId": "plan" });
            let real = stranger.call(method, params(&live)).await;
            assert_eq!(reason(&real), "session_not_found", "{method}");
            assert_eq!(real, stranger.call(method, params(&"0".repeat(32))).await);
        }
        assert_eq!((stranger.list().await.len(), stranger.inbox.len()), (0, 0));
    }
    let logs =
        gateway.endpoint("").http(Http1).get(format!("{}/v1/sessions/{live}/logs", gateway.url));
    assert_eq!(
        logs.bearer_auth(as_someone("acme", "bob").token).send().await.unwrap().status(),
        404
    );

    owner.answer(&question, "reject_once").await;
    assert_eq!(owner.stop_reason(turn).await.unwrap(), "end_turn");
    assert_has(owner.said().concat(), "reject_once-id");

    // The same holds when the session has to be looked up in the store.
    let installation = gateway.installation.clone();
    drop(gateway);
    let gateway = installation.start().await;
    let endpoint =
        Endpoint { token: installation.token("acme", "bob", "1h"), ..gateway.endpoint("scripted") };
    assert_eq!(
        reason(&Client::connect(&endpoint, WebSocket).await.load(&live).await),
        "session_not_found"
    );
}

#[tokio::test]
async fn a_stream_closes_when_its_token_expires_and_the_turn_goes_on() {
    let (gateway, mut lasting, session) = session("").await;
    for transport in [WebSocket, Http2] {
        let endpoint = Endpoint {
            token: gateway.installation.token("acme", "ann", "4s"),
            ..gateway.endpoint("scripted")
        };
        let mut brief = Client::connect(&endpoint, transport).await;
        brief.start_prompt(&session, "ask\nsay done").await;
        while brief.read().await {}

        let question = lasting.question().await;
        lasting.answer(&question, "allow_once").await;
        lasting.take(|message| message["params"]["update"]["content"]["text"] == "done").await;
    }
}
