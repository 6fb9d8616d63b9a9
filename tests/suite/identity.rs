//! Issuers' keys, revocation, tickets and origins.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use jsonwebtoken::jwk::Jwk;
use jsonwebtoken::{Algorithm, EncodingKey, Header};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_tungstenite::connect_async;

use crate::support::*;

const PROBE: &str = "GET /v1/usage";

/// An identity provider with one ES256 key, which counts the fetches of it.
pub(crate) struct Provider {
    pub(crate) url: String,
    key: EncodingKey,
    fetches: Arc<AtomicUsize>,
}

impl Provider {
    pub(crate) async fn start() -> Self {
        let pair = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap();
        let key = EncodingKey::from_ec_der(&pair.serialize_der());
        let mut jwk = json!(Jwk::from_encoding_key(&key, Algorithm::ES256).unwrap());
        jwk["kid"] = "known".into();
        let (fetches, set) =
            (Arc::new(AtomicUsize::new(0)), json!({ "keys": [{ "kty": "future" }, jwk] }));
        let count = fetches.clone();
        let answer = async move || (count.fetch_add(1, Ordering::Relaxed), set.to_string()).1;
        Self { url: serve(axum::Router::new().fallback(answer)).await, key, fetches }
    }

    pub(crate) fn settings(name: &str, url: &str, more: &str) -> String {
        format!(
            "[[auth.issuers]]\nissuer = '{name}'\naudience = 'gate'\njwks_url = '{url}'\n{more}\n"
        )
    }

    /// `changes` are laid over good claims, and a null removes one.
    pub(crate) fn token(&self, issuer: &str, kid: &str, changes: Value) -> String {
        let mut claims = json!({ "iss": issuer, "aud": ["other", "gate"], "sub": "ann", "tenant": "acme", "exp": 4_000_000_000u64 });
        let fields = claims.as_object_mut().unwrap();
        fields.extend(changes.as_object().unwrap().clone());
        fields.retain(|_, value| !value.is_null());
        jsonwebtoken::encode(
            &Header { kid: Some(kid.into()), ..Header::new(Algorithm::ES256) },
            &claims,
            &self.key,
        )
        .unwrap()
    }
}

#[tokio::test]
async fn an_issuer_speaks_only_for_itself_its_audience_and_its_tenants() {
    let (one, two) = (Provider::start().await, Provider::start().await);
    let settings = Provider::settings("one", &one.url, "tenants = ['acme']")
        + &Provider::settings("two", &two.url, "");
    let gateway = Gateway::start(
        &(settings + &Provider::settings("rsa", &two.url, "algorithms = ['RS256']")),
    )
    .await;
    let user = |provider: &Provider, issuer, changes| {
        User::with_token(&gateway, provider.token(issuer, "known", changes))
    };
    for (user, expected) in [
        (user(&one, "one", json!({})), 200),
        (user(&two, "two", json!({ "tenant": "globex" })), 200),
        (user(&one, "one", json!({ "tenant": "globex" })), 401),
        (user(&two, "one", json!({})), 401),
        (user(&two, "rsa", json!({})), 401),
        (user(&one, "acpgate", json!({})), 401),
        (user(&one, "one", json!({ "aud": "other" })), 401),
        (user(&one, "one", json!({ "aud": null })), 401),
        (user(&one, "one", json!({ "sub": null })), 401),
        (user(&one, "one", json!({ "exp": null })), 401),
        (user(&one, "one", json!({ "exp": 1 })), 401),
        (user(&one, "one", json!({ "nbf": 3_999_999_999u64 })), 401),
        (user(&two, "two", json!({ "tenant": null })), 401),
    ] {
        assert_eq!(user.status(PROBE).await, expected, "{}", user.endpoint.token);
    }
    assert_eq!(
        user(&two, "two", json!({ "scope": "operator" })).status("GET /v1/tenants").await,
        403
    );

    let (_client, session) = user(&one, "one", json!({})).session().await;
    for namesake in [user(&two, "two", json!({})), User::new(&gateway, "acme", "ann", "sessions")] {
        assert_eq!(reason(&namesake.connect().await.load(&session).await), "session_not_found");
    }
}

#[tokio::test]
async fn tokens_with_unknown_keys_bring_few_fetches_and_an_issuer_that_was_never_there_is_named() {
    let (provider, (_ours, port)) = (Provider::start().await, closed_port());
    let gateway = Gateway::start(
        &(Provider::settings("up", &provider.url, "")
            + &Provider::settings("down", &format!("http://127.0.0.1:{port}"), "")),
    )
    .await;
    let began = std::time::Instant::now();
    let tries = (0..100).map(async |kid: u32| {
        User::with_token(&gateway, provider.token("up", &kid.to_string(), json!({})))
            .status(PROBE)
            .await
    });
    assert_eq!(futures_util::future::join_all(tries).await, [401; 100]);
    assert!(provider.fetches.load(Ordering::Relaxed) as u64 <= 2 + began.elapsed().as_secs() / 2);

    let (status, problem) = User::with_token(&gateway, provider.token("down", "known", json!({})))
        .send(PROBE, Value::Null)
        .await;
    assert_eq!((status, &problem["reason"]), (502, &json!("unreachable")));
}

#[tokio::test]
async fn a_revocation_closes_streams_outlasts_a_restart_and_can_be_lifted() {
    let mut gateway = Gateway::start("").await;
    let tokens = ["ann", "bob", "cy", "ann"]
        .map(|subject| gateway.installation.token("acme", subject, "1h"));
    let jti =
        jsonwebtoken::dangerous::insecure_decode::<Value>(&tokens[1]).unwrap().claims["jti"].take();
    let mut ids = Vec::new();
    for ((token, body), transport) in tokens
        .iter()
        .zip([json!({ "token": tokens[0] }), json!({ "jti": jti }), json!({ "subject": "cy" })])
        .zip(TRANSPORTS)
    {
        let (mut client, _) =
            Client::with_session(&User::with_token(&gateway, token.clone()).endpoint, transport)
                .await;
        let admin = User::new(&gateway, "acme", "admin", "tenant:admin");
        ids.push(admin.must("POST /v1/tenants/acme/revocations", body).await["id"].take());
        assert!(!client.read().await);
    }

    gateway.restart(Signal::KILL).await;
    for (token, expected) in tokens.iter().zip([401, 401, 401, 200]) {
        assert_eq!(User::with_token(&gateway, token.clone()).status(PROBE).await, expected);
    }
    let again = |tenant| User::new(&gateway, tenant, "cy", "sessions");
    assert_eq!(
        (again("acme").status(PROBE).await, again("globex").status(PROBE).await),
        (401, 200)
    );
    User::operator(&gateway)
        .must(
            &format!("DELETE /v1/tenants/acme/revocations/{}", ids[2].as_str().unwrap()),
            Value::Null,
        )
        .await;
    assert_eq!(again("acme").status(PROBE).await, 200);
    assert!(!any_file_holds(&gateway.path("data"), &tokens[0]));
}

#[tokio::test]
async fn a_ticket_opens_one_websocket_and_is_good_for_nothing_else() {
    let mut installation = Installation::new("");
    installation.env.push(("ACPGATE_LOG".into(), "trace".into()));
    let gateway = installation.start().await;
    let ann = User::new(&gateway, "acme", "ann", "sessions");
    let (_client, session) = ann.session().await;
    let ticket =
        ann.must("POST /v1/tickets", Value::Null).await["ticket"].as_str().unwrap().to_owned();
    let socket = async |ticket: &str| {
        connect_async(format!("{}/acp?ticket={ticket}", gateway.url.replace("http", "ws"))).await
    };

    assert_eq!(User::with_token(&gateway, ticket.clone()).status(PROBE).await, 401);
    assert_eq!(
        User::with_token(&gateway, String::new())
            .status(&format!("GET /acp?ticket={ticket}"))
            .await,
        401
    );
    assert_has(socket(&ann.endpoint.token).await.unwrap_err(), "401");
    let wire = acpgate_tests::Wire::WebSocket(socket(&ticket).await.unwrap().0.into());
    assert_eq!(Client::on(wire).initialized(json!({})).await.run(&session, "say hi").await, "hi");
    assert_has(socket(&ticket).await.unwrap_err(), "401");
    assert!(!gateway.log().contains(&ticket) && !gateway.log().contains(&ann.endpoint.token));
}

#[tokio::test]
async fn only_listed_origins_get_in() {
    let gateway = Gateway::start("auth.allowed_origins = ['https://app.example.com/']").await;
    let (ann, nobody) =
        (User::new(&gateway, "acme", "ann", "sessions"), User::with_token(&gateway, String::new()));
    for (user, line, origin, status, is_opened) in [
        (&nobody, "OPTIONS /acp", "https://app.example.com", 204, true),
        (&nobody, PROBE, "https://app.example.com", 401, true),
        (&ann, PROBE, "https://app.example.com", 200, true),
        (&ann, PROBE, &gateway.url, 200, false),
        (&nobody, "OPTIONS /acp", "https://app.example.com.evil.test", 403, false),
        (&ann, "GET /acp", "http://app.example.com", 403, false),
        (&ann, PROBE, "null", 403, false),
    ] {
        let response = user.request(line).header("origin", origin).send().await.unwrap();
        let allowed = response
            .headers()
            .get("access-control-allow-origin")
            .map(|origin| origin.to_str().unwrap());
        assert_eq!(
            (response.status().as_u16(), allowed),
            (status, is_opened.then_some(origin)),
            "{line} from {origin}"
        );
    }
}

#[tokio::test]
async fn a_revocation_holds_against_a_slow_body_and_an_admin_has_none_over_an_operator() {
    let gateway = Gateway::start("").await;
    let [admin, operator] = [("adam", "tenant:admin"), ("olga", "operator")]
        .map(|(name, scope)| User::new(&gateway, "acme", name, scope));
    const REVOKE: &str = "POST /v1/tenants/acme/revocations";
    admin.must(REVOKE, json!({ "subject": "olga" })).await;
    let id = operator.must(REVOKE, json!({ "subject": "bob" })).await["id"].take();
    assert_eq!(
        admin
            .status(&format!("DELETE /v1/tenants/acme/revocations/{}", id.as_str().unwrap()))
            .await,
        403
    );

    let mut slow = tokio::net::TcpStream::connect(&gateway.url[7..]).await.unwrap();
    let head = format!(
        "POST /v1/sessions HTTP/1.1\r\nhost: g\r\nauthorization: Bearer {}\r\nexpect: 100-continue\r\ncontent-length: 1\r\nconnection: close\r\n\r\n",
        admin.endpoint.token
    );
    slow.write_all(head.as_bytes()).await.unwrap();
    slow.read_u8().await.unwrap();
    operator.must(REVOKE, json!({ "subject": "adam" })).await;
    slow.write_u8(b' ').await.unwrap();
    let mut answer = String::new();
    slow.read_to_string(&mut answer).await.unwrap();
    assert_has(answer, "HTTP/1.1 401");
}

#[tokio::test]
async fn a_subject_can_be_another_claim_and_streams_last_only_as_long_as_their_issuer() {
    let provider = Provider::start().await;
    let gateway =
        Gateway::start(&Provider::settings("id", &provider.url, "subject_claim = 'uid'")).await;
    let user = |login| {
        User::with_token(
            &gateway,
            provider.token("id", "known", json!({ "sub": login, "uid": "u1" })),
        )
    };
    let (_first, session) = user("ann").session().await;
    let mut renamed = user("anne").connect().await;
    gateway.reload().await;
    assert_eq!(renamed.run(&session, "say mine").await, "mine");
    let (_, problem) = User::operator(&gateway)
        .send("POST /v1/tenants/acme/revocations", json!({ "subject": "u1" }))
        .await;
    assert_has(&problem["detail"], "several issuers, so name one");

    gateway.configure("");
    gateway.reload().await;
    assert!(!renamed.read().await);
}
