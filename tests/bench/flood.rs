//! One tenant presses on every limit, as fast as it is answered, while another takes turns.

use std::time::{Duration, Instant};

use acpgate_tests::{Endpoint, Transport, Wire};
use anyhow::{Context, Result, ensure};
use futures_util::future::{join_all, try_join_all};
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::sleep;

use crate::client::Client;
use crate::rows::{Figures, percentile};
use crate::server::Server;
use crate::usage;

pub(crate) const QUOTAS: &str = "[tenants.noisy]
    max_active_sessions = 2
    max_sessions = 4
    max_connections = 8
    requests_per_minute = 600
    prompts_per_minute = 60";
const CONNECTIONS: usize = 8;
/// How many requests each connection keeps unanswered: more than `limits.requests`.
const DEPTH: usize = 300;
const TURNS: usize = 4000;

pub(crate) async fn run(server: &Server) -> Result<Figures> {
    let gateway = server.gateway.as_ref().context("only the gateway has tenants")?;
    let noisy =
        Endpoint { token: gateway.token("noisy", "ned", "1h"), ..gateway.endpoint("scripted") };
    let mut client = Client::open(server).await?;
    let (quiet, before) = (slowest(&mut client).await?, usage::rss_kib(&server.pids));

    // It has a thread of its own, so that the driver does not delay the turns that it times.
    let (stop, stopped) = oneshot::channel::<()>();
    let flooder = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
            tokio::select! {
                ended = flood(&noisy) => ended,
                _ = stopped => Ok(()),
            }
        })
    });
    sleep(Duration::from_secs(3)).await;
    let flooded = slowest(&mut client).await?;
    drop(stop);
    flooder.join().ok().context("the flood panicked")??;
    Ok(vec![
        ("Spaced turns, p99, µs", quiet),
        ("The same while another tenant floods, µs", flooded),
        ("Growth in that flood, MiB", (usage::peak_kib(&server.pids) - before) / 1024.0),
    ])
}

async fn slowest(client: &mut Client) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..TURNS {
        sleep(Duration::from_millis(1)).await;
        let start = Instant::now();
        client.prompt("").await?;
        client.response().await?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(percentile(&mut times, 99))
}

/// Ends only if something fails.
async fn flood(endpoint: &Endpoint) -> Result<()> {
    let mut wires = Vec::new();
    for _ in 0..CONNECTIONS {
        let mut wire = Wire::open(endpoint, Transport::WebSocket).await?;
        call(&mut wire, "initialize", json!({ "protocolVersion": 1 })).await?;
        let made = call(&mut wire, "session/new", json!({ "cwd": "/", "mcpServers": [] })).await?;
        wires.push((wire, made["result"]["sessionId"].clone()));
    }
    let over_acp = try_join_all(wires.iter_mut().map(|(wire, session)| press(wire, session)));
    let over_http = try_join_all((0..CONNECTIONS).map(|kind| knock(endpoint, kind)));
    let sockets =
        join_all((0..CONNECTIONS).map(async |_| while endpoint.websocket().await.is_err() {}));
    tokio::select! {
        ended = over_acp => ended.map(drop),
        ended = over_http => ended.map(drop),
        _ = sockets => anyhow::bail!("max_connections did not hold"),
    }
}

fn request(method: &str, params: Value) -> String {
    json!({ "jsonrpc": "2.0", "id": rand::random::<u32>(), "method": method, "params": params })
        .to_string()
}

async fn call(wire: &mut Wire, method: &str, params: Value) -> Result<Value> {
    wire.send(request(method, params), None).await?;
    Ok(serde_json::from_slice(&wire.receive().await.context("the connection ended")?)?)
}

/// Prompts that stream as a model does, if the connection got a session, and else new sessions.
async fn press(wire: &mut Wire, session: &Value) -> Result<()> {
    let prompt =
        json!({ "sessionId": session, "prompt": [{ "type": "text", "text": "stream 50 20000" }] });
    let (method, params) = match session {
        Value::Null => ("session/new", json!({ "cwd": "/", "mcpServers": [] })),
        _ => ("session/prompt", prompt),
    };
    let mut open = 0;
    loop {
        while open < DEPTH {
            wire.send(request(method, params.clone()), None).await?;
            open += 1;
        }
        let message: Value =
            serde_json::from_slice(&wire.receive().await.context("the connection ended")?)?;
        open -= usize::from(message["method"].is_null());
    }
}

/// Requests for usage, empty ones, and ones with a large body.
async fn knock(endpoint: &Endpoint, kind: usize) -> Result<()> {
    let (http, body) =
        (endpoint.http(Transport::Http1), bytes::Bytes::from(vec![b'['; (kind % 2) << 20]));
    loop {
        let request = match kind % 4 {
            0 => http.get(endpoint.url.replace("/agents/scripted/acp", "/v1/usage")),
            _ => http
                .post(&endpoint.url)
                .header("content-type", "application/json")
                .body(body.clone()),
        };
        // A refusal can close the connection before all of the body has gone.
        if let Ok(response) = request.bearer_auth(&endpoint.token).send().await {
            ensure!(!response.status().is_server_error(), "it answered {}", response.status());
        }
    }
}
