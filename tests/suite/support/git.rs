//! A private git host.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};

use axum::extract::Request;
use axum::http::{Response, StatusCode};

use super::{serve, sh};

pub(crate) const COMMIT: &str = "git -c user.name=a -c user.email=a@example.com commit -q";
/// `x-access-token:planted-one`, and then `-two`.
const LOGINS: [&str; 2] =
    ["Basic eC1hY2Nlc3MtdG9rZW46cGxhbnRlZC1vbmU=", "Basic eC1hY2Nlc3MtdG9rZW46cGxhbnRlZC10d28="];

/// It has `app.git`, for the token `planted-one`.
pub(crate) struct GitHost {
    pub(crate) url: String,
    folder: tempfile::TempDir,
    login: Arc<Mutex<&'static str>>,
}

impl GitHost {
    /// `script` makes the files of the first commit.
    pub(crate) async fn start(script: &str) -> Self {
        let (folder, login) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(LOGINS[0])));
        sh(
            &folder,
            &format!(
                "git init -q -b main first; cd first\n{script}\ngit add -A; {COMMIT} --allow-empty -m first; git clone -q --bare . ../app.git"
            ),
        );
        let (root, wanted) = (folder.path().to_owned(), login.clone());
        let url =
            serve(axum::Router::new().fallback(|request| git_host(root, wanted, request))).await;
        Self { url, folder, login }
    }

    /// Settings that lead `agent` to it.
    pub(crate) fn route_for(&self, agent: &str) -> String {
        format!(
            "routes.git = {{ base_url = '{}', git = true }}\nagents.{agent}.routes = ['git']\n",
            self.url
        )
    }

    pub(crate) fn change_token(&self) {
        *self.login.lock().unwrap() = LOGINS[1];
    }

    pub(crate) fn git(&self, arguments: &str) -> String {
        sh(&self.folder, &format!("git -C app.git {arguments}"))
    }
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
