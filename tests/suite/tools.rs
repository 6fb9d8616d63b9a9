//! The real npm and git, inside a sandbox, against servers of the test's own.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::{Response, StatusCode};

use crate::support::*;

fn installation(settings: &str) -> Installation {
    Installation::layered(&[&with_tools(), settings])
}

fn sh(folder: &tempfile::TempDir, script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]).current_dir(folder))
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

/// Git's own server, for whoever has the `authorization` that is current.
async fn git_host(
    root: PathBuf,
    current: Arc<Mutex<&'static str>>,
    request: Request,
) -> Result<Response<axum::body::Body>, StatusCode> {
    let (head, body) = request.into_parts();
    let header = |name| head.headers.get(name).map_or("", |value| value.to_str().unwrap());
    if header("authorization") != *current.lock().unwrap() {
        return Err(StatusCode::UNAUTHORIZED);
    }
    let input = root.join("input");
    std::fs::write(&input, axum::body::to_bytes(body, usize::MAX).await.unwrap()).unwrap();
    let variables = [
        ("REQUEST_METHOD", head.method.as_str()),
        ("PATH_INFO", head.uri.path()),
        ("QUERY_STRING", head.uri.query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_CONTENT_ENCODING", header("content-encoding")),
        ("GIT_PROTOCOL", header("git-protocol")),
        ("REMOTE_USER", "agent"),
        ("GIT_HTTP_EXPORT_ALL", "1"),
    ];
    let mut backend = Command::new("git");
    backend
        .arg("http-backend")
        .envs(variables)
        .env("GIT_PROJECT_ROOT", &root)
        .stdin(Stdio::from(std::fs::File::open(input).unwrap()));
    let output = backend.output().unwrap().stdout;
    let (fields, body) = output.split_at(memchr::memmem::find(&output, b"\r\n\r\n").unwrap() + 4);
    let fields = str::from_utf8(fields).unwrap().lines().filter_map(|line| line.split_once(": "));
    Ok(fields
        .fold(Response::builder(), |response, (name, value)| response.header(name, value))
        .body(body.to_vec().into())
        .unwrap())
}

#[tokio::test]
async fn git_clones_and_pushes_through_a_route_across_a_change_of_token_that_it_never_holds() {
    // `x-access-token:planted-one`, and then `-two`.
    const LOGINS: [&str; 2] = [
        "Basic eC1hY2Nlc3MtdG9rZW46cGxhbnRlZC1vbmU=",
        "Basic eC1hY2Nlc3MtdG9rZW46cGxhbnRlZC10d28=",
    ];
    const COMMIT: &str = "git -c user.name=a -c user.email=a@example.com commit -q";
    let (folder, current) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(LOGINS[0])));
    sh(
        &folder,
        &format!(
            "git init -q first; cd first; {COMMIT} --allow-empty -m first; git clone -q --bare . ../app.git"
        ),
    );
    let (root, wanted) = (folder.path().to_owned(), current.clone());
    let ca = PrivateCa::new();
    let url = ca
        .secure(
            "localhost",
            &serve(axum::Router::new().fallback(|request| git_host(root, wanted, request))).await,
        )
        .await;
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
    *current.lock().unwrap() = LOGINS[1];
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

    assert_eq!(
        sh(&folder, "git -C app.git log --format=%s"),
        "second\nfirst\n",
        "{:?}",
        client.said()
    );
    let shown =
        format!("{:?}{}{}", client.inbox, gateway.log(), session_log(&gateway, &session).await);
    for secret in ["planted", "eC1hY2Nlc3M"] {
        assert!(!shown.contains(secret) && !any_file_holds(&gateway.path("data"), secret));
    }
}
