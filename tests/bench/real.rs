//! The time to each real agent's first chunk, against a mock model that answers at once.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use acpgate_tests::real::{MODEL_KEY, MockModel};
use acpgate_tests::{Gateway, Installation, Transport, Wire, eventually, repository};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::rows::percentile;

const AGENTS: [&str; 4] = ["claude", "codex", "gemini", "opencode"];
/// For the last agent's end, and the next one's start, to be out of the way.
const PAUSE: Duration = Duration::from_secs(3);

pub(crate) async fn print_table(rounds: usize) -> Result<()> {
    println!(
        "\n| Connect to first chunk, ms | Spawned directly | Warm | Cold | On a wake |\n|---|--:|--:|--:|--:|"
    );
    let model = MockModel::start().await;
    for agent in AGENTS {
        let mut columns: [Vec<f64>; 4] = Default::default();
        for _ in 0..rounds {
            let times = round(agent, &model).await.with_context(|| agent)?;
            columns.iter_mut().zip(times).for_each(|(column, time)| column.push(time));
        }
        println!(
            "| {agent} |{}",
            String::from_iter(
                columns.map(|mut times| format!(" {:.0} |", percentile(&mut times, 50)))
            )
        );
    }
    Ok(())
}

async fn round(agent: &str, model: &MockModel) -> Result<[f64; 4]> {
    let mut installation =
        Installation::with_real(agent, model, &format!("agents.{agent}.warm = 1")).await;
    installation.env.push(("ACPGATE_LOG".into(), "debug".into()));
    let gateway = installation.start().await;
    let open = async || Wire::open(&gateway.endpoint(agent), Transport::WebSocket).await;
    eventually("an agent is warm", async || gateway.log().contains("started an agent")).await;
    sleep(PAUSE).await;
    let (warm, session) = first_chunk(open(), "/", None).await?;

    // With none kept warm, a start has the machine to itself.
    let config = std::fs::read_to_string(gateway.path("acpgate.toml"))?;
    std::fs::write(gateway.path("acpgate.toml"), config.replace("warm = 1", "warm = 0"))?;
    let mut gateway = gateway;
    gateway.restart(rustix::process::Signal::INT).await;
    let open = async || Wire::open(&gateway.endpoint(agent), Transport::WebSocket).await;
    let (cold, _) = first_chunk(open(), "/", None).await?;
    sleep(PAUSE).await;
    let (wake, _) = first_chunk(open(), "/", Some(session)).await?;

    let home = tempfile::tempdir()?;
    let command = direct(agent, &gateway, model, home.path())?;
    gateway.end(rustix::process::Signal::INT);
    let (directly, _) =
        first_chunk(async { Wire::launch(command) }, &home.path().display().to_string(), None)
            .await?;
    Ok([directly, warm, cold, wake])
}

/// The same installed files and the same preset, on the host and with no gateway.
fn direct(agent: &str, gateway: &Gateway, model: &MockModel, home: &Path) -> Result<Command> {
    let preset: Value = toml::from_str(&std::fs::read_to_string(
        repository().join(format!("conf/presets/{agent}.toml")),
    )?)?;
    let fill = |text: &str| {
        let text = text
            .replace("{model_url}", &model.url)
            .replace("{api}", preset["api"].as_str().unwrap_or_default());
        text.replace("placeholder", MODEL_KEY).replace("/home/agent", &home.display().to_string())
    };
    let texts = |table: &str| {
        Vec::from_iter(
            preset[table]
                .as_object()
                .into_iter()
                .flatten()
                .filter_map(|(key, text)| Some((key.clone(), fill(text.as_str()?)))),
        )
    };
    for (path, text) in texts("files") {
        std::fs::create_dir_all(home.join(&path).parent().context("it lies in the home folder")?)?;
        std::fs::write(home.join(&path), text)?;
        rustix::fs::chmod(home.join(path), rustix::fs::Mode::RWXU)?;
    }
    let versions: Value =
        serde_json::from_slice(&std::fs::read(gateway.path("data/tools/versions.json"))?)?;
    let folders = [&versions["agents"][agent]["folder"], &versions["node"]];
    let folders = folders.map(|name| {
        gateway.path("data/tools/versions").join(name.as_str().unwrap_or_default()).join("bin")
    });
    let words = Vec::from_iter(
        preset["command"].as_array().into_iter().flatten().filter_map(Value::as_str),
    );

    // As in a sandbox, whatever else it tries to reach refuses it.
    let mut command = Command::new(words[0]);
    command
        .args(&words[1..])
        .env_clear()
        .envs(texts("env"))
        .env("HOME", home)
        .current_dir(home)
        .stderr(Stdio::null());
    command.envs([
        ("HTTPS_PROXY", &*model.url),
        ("NO_PROXY", "127.0.0.1"),
        ("NODE_USE_ENV_PROXY", "1"),
        ("SHELL", "/bin/bash"),
    ]);
    command.env(
        "PATH",
        std::env::join_paths(folders.into_iter().chain(["/usr/bin".into(), "/bin".into()]))?,
    );
    Ok(command)
}

/// Prompts `session`, or else a new one, which it returns.
async fn first_chunk(
    open: impl Future<Output = Result<Wire>>,
    cwd: &str,
    session: Option<Value>,
) -> Result<(f64, Value)> {
    let (start, mut wire) = (Instant::now(), open.await?);
    let mut call = async |method: &str, params: Value| {
        wire.send(
            json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }).to_string(),
            None,
        )
        .await?;
        let mut first = None;
        loop {
            let mut message: Value =
                serde_json::from_slice(&wire.receive().await.context("the connection ended")?)?;
            ensure!(message["error"].is_null(), "{message}");
            if message["params"]["update"]["sessionUpdate"] == "agent_message_chunk" {
                first.get_or_insert(start.elapsed().as_secs_f64() * 1e3);
            } else if message["method"].is_null() {
                return Ok((first, message["result"].take()));
            }
        }
    };
    call("initialize", json!({ "protocolVersion": 1 })).await?;
    let session = match session {
        Some(session) => session,
        None => call("session/new", json!({ "cwd": cwd, "mcpServers": [] })).await?.1["sessionId"]
            .take(),
    };
    let (first, _) = call(
        "session/prompt",
        json!({ "sessionId": session, "prompt": [{ "type": "text", "text": "what-now" }] }),
    )
    .await?;
    Ok((first.context("it said nothing")?, session))
}
