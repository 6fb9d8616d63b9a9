//! Tokens from a real OpenID provider, npm's `oidc-provider`.

use std::process::Stdio;

use crate::support::*;

/// Starts the provider with a new key, and returns it with a token of its.
async fn issue(port: u16, algorithm: &str) -> (tokio::process::Child, String) {
    let mut node = tokio::process::Command::new("node");
    node.arg(acpgate_tests::repository().join("tests/interop/issuer.mjs"))
        .args([&port.to_string(), algorithm]);
    let provider =
        node.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true).spawn().unwrap();
    eventually("the provider listens", async || {
        tokio::net::TcpStream::connect(("127.0.0.1", port)).await.is_ok()
    })
    .await;
    let request = reqwest::Client::new()
        .post(format!("http://127.0.0.1:{port}/token"))
        .basic_auth("backend", Some("secret"));
    let request = request
        .header("content-type", "application/x-www-form-urlencoded")
        .body("grant_type=client_credentials&scope=tenant:admin");
    let answer: Value = request.send().await.unwrap().json().await.unwrap();
    (provider, answer["access_token"].as_str().unwrap_or_else(|| panic!("{answer}")).into())
}

#[tokio::test]
async fn its_tokens_work_across_key_rotations_an_outage_and_a_reload() {
    let (_ours, port) = closed_port();
    let gateway = Gateway::start(&format!("[[auth.issuers]]\nissuer = 'http://127.0.0.1:{port}'\naudience = 'acpgate'\ntenant_claim = 'org'")).await;
    let (mut session, mut before) = (None, None::<User>);
    for algorithm in ["RS256", "ES256", "EdDSA"] {
        let (mut provider, token) = issue(port, algorithm).await;
        let user = User::with_token(&gateway, token);
        let mut client = user.connect().await;
        if session.is_none() {
            session = client.new_session().await.ok();
        }
        assert_eq!(client.run(session.as_ref().unwrap(), "say mine").await, "mine");

        provider.kill().await.unwrap();
        gateway.reload().await;
        if let Some(withdrawn) = before.replace(user.clone()) {
            assert_eq!(withdrawn.status("GET /v1/usage").await, 401);
        }
        assert_eq!(user.must("GET /v1/tenants/acme", Value::Null).await["inUse"]["sessions"], 1);
    }
}
