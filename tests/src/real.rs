//! The real agents, installed once for all that run them, and a mock of their models.

use std::path::PathBuf;
use std::process::Stdio;

use axum::extract::Request;
use axum::http::StatusCode;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::Mutex;

use crate::{Installation, eventually, repository};

/// `scripts/test` provides it. It has git and pip, and no Node.
pub const IMAGE: &str = "localhost/acpgate-test:1";
/// The mock answers 401 to any other key, so every turn shows that the key was swapped.
pub const MODEL_KEY: &str = "the-real-model-key";

/// The Node archive that `scripts/test` has packed, and its checksum.
pub struct NodeMirror {
    pub url: String,
    pub version: String,
}

impl NodeMirror {
    pub async fn start() -> Self {
        let folder = repository().join(".cache/node-mirror");
        let version = folder
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .next()
            .expect("scripts/test packs Node");
        let answer = async move |request: Request| {
            tokio::fs::read(folder.join(&request.uri().path()[1..]))
                .await
                .map_err(|_| StatusCode::NOT_FOUND)
        };
        let listener = TcpListener::bind("127.0.0.1:0").await.expect("a port is free");
        let url = format!("http://{}", listener.local_addr().expect("it is bound"));
        tokio::spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self { url, version: version.file_name().display().to_string()[1..].into() }
    }

    pub fn settings(&self) -> String {
        format!("install.node_mirror = '{}'\ninstall.node_version = '{}'\n", self.url, self.version)
    }
}

pub struct MockModel {
    _process: tokio::process::Child,
    pub url: String,
}

impl MockModel {
    pub async fn start() -> Self {
        // It keeps the port from others until the mock has it.
        let reserved = TcpSocket::new_v4().expect("there is a socket");
        reserved
            .set_reuseaddr(true)
            .and_then(|()| reserved.bind(([127, 0, 0, 1], 0).into()))
            .expect("a port is free");
        let address = reserved.local_addr().expect("it is bound");
        let interop = repository().join("tests/interop");
        let mut mock = tokio::process::Command::new(interop.join("node_modules/.bin/llmock"));
        mock.args(["-p", &address.port().to_string(), "-f"])
            .arg(interop.join("model.json"))
            .env("AIMOCK_API_KEYS", MODEL_KEY);
        let _process = mock
            .stdout(Stdio::null())
            .kill_on_drop(true)
            .spawn()
            .expect("scripts/test installs the mock");
        eventually("the mock listens", async || TcpStream::connect(address).await.is_ok()).await;

        let (url, client) = (format!("http://{address}"), reqwest::Client::new());
        let refused = client
            .post(format!("{url}/v1/messages"))
            .header("x-api-key", "placeholder")
            .json(&json!({}))
            .send()
            .await;
        assert_eq!(refused.expect("the mock answers").status(), 401);
        Self { _process, url }
    }

    /// The largest request that it got with this text in it, which is not the one for a title.
    pub async fn request_with(&self, text: &str) -> Value {
        let request = reqwest::Client::new().get(format!("{}/__aimock/journal", self.url));
        let response =
            request.header("x-api-key", MODEL_KEY).send().await.expect("the mock answers");
        let journal: Vec<Value> = response.json().await.expect("its journal is a list");
        let found = journal.into_iter().filter(|request| request.to_string().contains(text));
        found.max_by_key(|request| request.to_string().len()).expect("it was sent")
    }
}

impl Installation {
    /// Offers that preset, already installed by the installer, and led to `model`.
    pub async fn with_real(agent: &str, model: &MockModel, settings: &str) -> Self {
        let mirror = NodeMirror::start().await;
        let own = format!(
            "{}agents.{agent} = {{ preset = '{agent}', image = '{IMAGE}', base_url = '{}', api_key.env = 'KEY' }}",
            mirror.settings(),
            model.url
        );
        let mut installation = Self::layered(&[&own, settings]);
        installation.env.push(("KEY".into(), MODEL_KEY.into()));

        let shared = install(agent, &own).await;
        let tools = installation.path("data/tools");
        std::fs::create_dir_all(&tools).expect("the folder is writable");
        for name in ["versions.json", "profile.sh"] {
            std::fs::copy(shared.join(name), tools.join(name)).expect("it is installed");
        }
        std::os::unix::fs::symlink(shared.join("versions"), tools.join("versions"))
            .expect("the folder is writable");
        installation
    }
}

/// Returns the folder of the shared installation's tools.
async fn install(agent: &str, settings: &str) -> PathBuf {
    static ALONE: Mutex<()> = Mutex::const_new(());
    let _alone = ALONE.lock().await;
    let data_dir =
        repository().join(".cache/agents").join(format!("{agent}-{}", Installation::backend()));
    let installation = Installation::layered(&[settings, &format!("data_dir = {data_dir:?}")]);
    let mut command = tokio::process::Command::from(installation.command("agents"));
    let output = command.args(["install", agent]).output().await.expect("acpgate runs");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    data_dir.join("tools")
}
