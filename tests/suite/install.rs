//! The installer, `acpgate agents` and `acpgate doctor`, against a registry and a mirror of the test's.

use std::process::Stdio;

use acpgate_tests::real::{IMAGE, NodeMirror};
use tokio::process::Command;

use crate::support::*;

struct Site {
    installation: Installation,
    registry: Registry,
    settings: String,
}

impl Site {
    /// The scripted agent comes from a registry that has version 1.0.0, and its sandbox has Node.
    async fn new() -> Self {
        Self::with(&with_tools()).await
    }

    async fn with(sandbox: &str) -> Self {
        let registry = Registry::default();
        registry.publish("1.0.0");
        let url = serve(registry.routes("http")).await;
        let settings =
            format!("install.registry = '{url}'\n{sandbox}\nnpm = 'agent'\ncommand = ['agent']");
        Self { installation: Installation::new(&settings), registry, settings }
    }

    fn configure(&self, more: &str) {
        self.installation.configure_layered(&[&self.settings, more]);
    }

    fn command(&self, line: &str) -> Command {
        let (subcommand, arguments) = line.split_once(' ').unwrap_or((line, ""));
        let mut command = Command::from(self.installation.command(subcommand));
        command.args(arguments.split_whitespace());
        command
    }

    /// Returns what it printed, on both streams.
    async fn run(&self, line: &str) -> Result<String, String> {
        let output = self.command(line).output().await.unwrap();
        let printed = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        if output.status.success() { Ok(printed) } else { Err(printed) }
    }

    async fn listed(&self) -> Value {
        serde_json::from_str::<Value>(&self.run("agents list --json").await.unwrap()).unwrap()["items"][0].take()
    }

    /// The names of the installed folders, without their random ends.
    fn shelf(&self) -> Vec<String> {
        let entries = self.installation.path("data/tools/versions").read_dir().unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| {
            entry.unwrap().file_name().to_str().unwrap().rsplit_once('-').unwrap().0.to_owned()
        }));
        names.sort();
        names
    }

    async fn assert_serves(&self, version: &str) {
        let gateway = self.installation.start().await;
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
        assert_has(client.run(&session, "env").await, &format!("LARGEST_MODEL={version}\n"));
    }
}

fn summary(item: &Value) -> String {
    ["version", "source", "state"].map(|key| item[key].as_str().unwrap_or("-")).join(" ")
}

#[tokio::test]
async fn the_first_use_installs_node_and_the_agent_once_and_mounts_them_read_only() {
    let mirror = NodeMirror::start().await;
    let site =
        Site::with(&format!("{}[agents.scripted]\nimage = '{IMAGE}'", mirror.settings())).await;
    assert_eq!(summary(&site.listed().await), "- none missing");
    let gateway = site.installation.start().await;
    let endpoint = gateway.endpoint("scripted");
    let ((mut client, session), _) = tokio::join!(
        Client::with_session(&endpoint, WebSocket),
        Client::with_session(&endpoint, Http2)
    );
    assert_eq!(*site.registry.downloads.lock().unwrap(), ["1.0.0"]);
    assert_has(gateway.log(), "installing agent@latest");

    let said = client
        .run(
            &session,
            "sh bash -lc 'node --version'; touch /opt/acpgate/agent/x /opt/acpgate/node/x",
        )
        .await;
    assert!(
        said.contains(&mirror.version) && said.matches("Read-only file system").count() == 2,
        "{said}"
    );
    let wheel = r"mkdir -p w/p-1.dist-info; cd w; echo 'print(6*7)' >p.py; printf 'Name: p\nVersion: 1\n' >p-1.dist-info/METADATA; echo Wheel-Version: 1.0 >p-1.dist-info/WHEEL; touch p-1.dist-info/RECORD; python3 -m zipfile -c ../p-1-py3-none-any.whl *; cd ..";
    assert_has(
        client
            .run(&session, &format!("sh {wheel}; pip install -q --no-index *.whl && python3 -m p"))
            .await,
        "42",
    );
    let project = r#"echo '{"dependencies":{"d":"file:d"}}' >package.json; mkdir d; echo '{"name":"d","version":"1.0.0"}' >d/package.json"#;
    assert_has(client.run(&session, &format!("sh {project}; npm install --offline --package-lock-only >/dev/null; npm ci --offline")).await, "added 1 package");

    let listed =
        User::operator(&gateway).must("GET /v1/agents", Value::Null).await["items"][0].take();
    assert_eq!(summary(&listed), "1.0.0 local installed");
    assert_eq!(
        [0, 1].map(|at| summary(&listed["needs"][at])),
        [format!("{IMAGE} system installed"), format!("{} local installed", mirror.version)]
    );
}

#[tokio::test]
async fn an_update_reaches_new_sessions_and_the_models_while_an_old_turn_goes_on() {
    let site = Site::new().await;
    site.configure("agents.scripted.warm = 1");
    assert_has(site.run("agents install").await.unwrap(), "scripted: version 1.0.0 is installed");
    assert_eq!(site.listed().await["needs"][1]["source"], "system");
    let mut gateway = site.installation.start().await;
    let largest = async |gateway: &Gateway| {
        User::operator(gateway).must("GET /v1/agents/scripted/options", Value::Null).await["models"]
            [1]["id"]
            .take()
    };
    let (mut old, session) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    let turn = old.start_turn(&session, "ask\nsh cat /opt/acpgate/agent/bin/agent").await;
    assert_eq!(largest(&gateway).await, "1.0.0");

    site.registry.publish("2.0.0");
    site.run("agents install scripted").await.unwrap();
    assert_eq!(site.shelf(), ["scripted-1.0.0"]);
    site.run("agents update scripted").await.unwrap();
    let (mut new, theirs) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    assert_has(new.run(&theirs, "env").await, "LARGEST_MODEL=2.0.0");
    assert_eq!(largest(&gateway).await, "2.0.0");
    let question = old.question().await;
    old.answer(&question, "allow_once").await;
    old.finish(turn).await.unwrap();
    assert_has(old.said().concat(), "LARGEST_MODEL=1.0.0");

    // Sandboxes keep their versions with no gateway there to speak for them.
    gateway.end(Signal::TERM);
    site.run("agents remove scripted").await.unwrap();
    assert_eq!(site.shelf(), ["scripted-1.0.0", "scripted-2.0.0"]);
    site.configure("");
    gateway.restart(Signal::TERM).await;
    gateway.end(Signal::INT);
    assert_has(site.run("agents remove scripted").await.unwrap_err(), "is not installed");
    assert_eq!(site.shelf(), [""; 0]);
}

#[tokio::test]
async fn a_changed_version_in_the_configuration_is_installed_on_use_unless_that_fails() {
    let site = Site::new().await;
    ["2.0.0", "3.0.0"].into_iter().for_each(|version| site.registry.publish(version));
    site.run("agents update scripted --to 1.0.0").await.unwrap();
    site.assert_serves("1.0.0").await;

    site.configure("agents.scripted.npm = 'agent@^2'");
    assert_eq!(summary(&site.listed().await), "1.0.0 local needs_update");
    site.assert_serves("2.0.0").await;
    site.configure("agents.scripted.npm = 'agent@9'");
    site.assert_serves("2.0.0").await;
    assert_has(&site.listed().await["detail"], "No matching version found for agent@9");
    site.configure("agents.scripted.npm = 'agent@^2'");
    assert_eq!(summary(&site.listed().await), "2.0.0 local installed");

    // An update for the next configuration is not undone by the gateway that has the last.
    let gateway = site.installation.start().await;
    let (mut client, _) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    site.configure("agents.scripted.npm = 'agent@3'");
    site.run("agents update").await.unwrap();
    let session = client.new_session().await.unwrap();
    assert_has(client.run(&session, "env").await, "LARGEST_MODEL=3.0.0");
}

#[tokio::test]
async fn an_install_that_fails_says_why_and_leaves_the_old_version_working() {
    let (site, (_ours, port)) = (Site::new().await, closed_port());
    site.run("agents install").await.unwrap();
    site.registry.publish("2.0.0-broken");
    let sums = format!(
        "{}  node-v99.0.0-linux-x64.tar.gz\r\n{0}  node-v99.0.0-linux-arm64.tar.gz\r\n",
        "0".repeat(64)
    );
    let mirror = serve(axum::Router::new().fallback(async || sums)).await;
    for (settings, why) in [
        (
            String::new(),
            "version 2.0.0-broken does not start: the agent exited with code 3. Its stderr ended with: it is broken",
        ),
        (format!("install.registry = 'http://127.0.0.1:{port}'"), "502 Bad Gateway"),
        (
            format!(
                "install = {{ node_version = '99.0.0', node_mirror = 'http://127.0.0.1:{port}' }}"
            ),
            "Node 99.0.0 cannot be downloaded",
        ),
        (
            format!("install = {{ node_version = '99.0.0', node_mirror = '{mirror}' }}"),
            "tar.gz has the checksum",
        ),
    ] {
        site.configure(&settings);
        assert_has(site.run("agents update").await.unwrap_err(), why);
        let listed = site.listed().await;
        assert_eq!(
            (summary(&listed), site.shelf()),
            ("1.0.0 local failed".into(), vec!["scripted-1.0.0".into()])
        );
        assert_has(&listed["detail"], why);
    }
    assert_has(site.run("doctor").await.unwrap_err(), "acpgate.toml update scripted`");
    site.assert_serves("1.0.0").await;
}

#[tokio::test]
async fn an_install_that_is_killed_is_reported_and_cleared_away_and_two_at_once_take_turns() {
    let site = Site::new().await;
    site.run("agents install").await.unwrap();
    site.registry.publish("2.0.0-slow");
    let mut doomed = site.command("agents update").stderr(Stdio::null()).spawn().unwrap();
    let shelf = site.installation.path("data/tools/versions");
    let has_begun = async || {
        shelf
            .read_dir()
            .unwrap()
            .any(|entry| entry.unwrap().path().join("lib/node_modules/agent/begun").exists())
    };
    eventually("the package's script runs", has_begun).await;
    assert_eq!(summary(&site.listed().await), "1.0.0 local installing");
    doomed.kill().await.unwrap();
    assert_has(&site.listed().await["detail"], "was cut off while installing agent@latest");
    site.assert_serves("1.0.0").await;

    site.registry.publish("3.0.0");
    let (one, two) = tokio::join!(site.run("agents update"), site.run("agents update"));
    assert_eq!((one.unwrap() + &two.unwrap()).matches("version 3.0.0 is installed").count(), 2);
    assert_eq!(
        (summary(&site.listed().await), site.shelf()),
        ("3.0.0 local installed".into(), vec!["scripted-3.0.0".into()])
    );
    assert_eq!(site.installation.path("data/tools/work/links").read_dir().unwrap().count(), 0);
}

#[tokio::test]
async fn an_install_reaches_its_registry_through_the_proxy_and_no_other_host() {
    let (site, ca, (proxy, asked)) = (Site::new().await, PrivateCa::new(), forward_proxy().await);
    ca.install(&site.installation);
    let files = ca.secure("localhost", &serve(site.registry.routes("https")).await).await;
    let elsewhere = files.clone();
    let redirect = async move |uri: axum::http::Uri| {
        axum::response::Redirect::temporary(&format!("{elsewhere}{uri}"))
    };
    let registry =
        ca.secure("npm.test", &serve(axum::Router::new().fallback(redirect)).await).await;
    let settings = |hosts| {
        format!(
            "egress = {{ proxy = 'http://{proxy}', ca_file = 'ca.pem' }}\ninstall = {{ registry = '{registry}', allow_hosts = [{hosts}] }}"
        )
    };

    site.configure(&settings(String::new()));
    assert_has(site.run("agents install").await.unwrap_err(), "403");
    assert!(asked.lock().unwrap().iter().all(|head| head.starts_with("connect npm.test:")));
    site.configure(&settings(format!("'{}'", &files[8..])));
    site.run("agents install").await.unwrap();
}

#[tokio::test]
async fn the_doctor_tries_each_agent_needs_no_key_and_installs_nothing() {
    let site = Site::new().await;
    let more = format!(
        "{}{}agents.absent = {{ preset = 'claude', image = 'localhost/absent', api_key.env = 'NOT_SET' }}",
        Installation::scripted("sound"),
        Installation::scripted("wrong").replace("['/agent']", "['/nothing']"),
    );
    site.configure(&more);
    let printed = site.run("doctor").await.unwrap_err();
    let rows = Vec::from_iter(
        printed.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")),
    )
    .join("\n");
    for row in [
        "image localhost/absent none missing run `docker pull localhost/absent`",
        "scripted none missing run `acpgate agents --config /",
        "system installed\nnpm 1",
        "sound 1 system installed\n",
        "wrong system failed check the image, the command and the memory of agents.wrong\ncannot run /nothing",
    ] {
        assert_has(&rows, row);
    }
    assert_eq!(site.shelf(), [""; 0]);

    let mut down = site.command("doctor --json");
    let output = down
        .env("DOCKER_HOST", format!("unix://{}", site.installation.path("no.sock").display()))
        .output()
        .await
        .unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!((output.status.code(), &report["backend"]["state"]), (Some(1), &json!("failed")));
}
