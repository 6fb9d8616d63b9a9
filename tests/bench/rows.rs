//! The trials, each of which gives one or more rows of the table.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::body::{Body, Bytes};
use futures_util::stream::{self, FuturesUnordered};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::json;
use tokio::time::sleep;

use crate::client::Client;
use crate::server::{Contender, Server, Setup, serve};
use crate::{flood, usage};

/// A chunk on the wire, with its envelope, is about this many bytes.
const CHUNK_BYTES: usize = 380;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Trial {
    FirstChunk,
    OneSession,
    /// Idle memory, paced streams and 32 streams flat out
    ManySessions,
    RoundTrip,
    Stall,
    Model,
    Cold,
    Flood,
    /// The four real agents, in a table of their own
    Real,
    /// Upload, diff and download, in a table of their own
    Workspace,
    /// Two nodes with PostgreSQL, in a table of their own
    Cluster,
}

pub(crate) type Figures = Vec<(&'static str, f64)>;

impl Trial {
    pub(crate) async fn run(self, contender: Contender) -> Result<Figures> {
        use Contender::{AcpgateWs, Nginx, Websocketd};
        let start = |setup| Server::start(contender, setup);
        match (self, contender) {
            (Self::FirstChunk, _) => {
                let server = start(Setup { start_ms: 700, warm: 2, ..Setup::default() }).await?;
                let pause = Duration::from_millis(if server.gateway.is_some() { 1500 } else { 0 });
                Ok(vec![(
                    "Connect to first chunk, agent starts in 700 ms, ms",
                    first_chunk(&server, pause).await?,
                )])
            }
            (Self::OneSession, _) => one_session(&start(Setup::default()).await?).await,
            (Self::ManySessions, _) => many_sessions(&start(Setup::default()).await?).await,
            (Self::RoundTrip, _) => round_trip(&start(Setup::default()).await?).await,
            (Self::Stall, _) => stall(&start(Setup::default()).await?).await,
            (Self::Model, Websocketd | Nginx | AcpgateWs) => model(contender).await,
            (Self::Cold, Websocketd | AcpgateWs) => {
                // A gateway's start makes the empty image that `docker run` uses too.
                drop(Server::start(AcpgateWs, Setup::default()).await?);
                let server = start(Setup { in_docker: true, ..Setup::default() }).await?;
                Ok(vec![(
                    "Connect to first chunk, new container, ms",
                    first_chunk(&server, Duration::ZERO).await?,
                )])
            }
            (Self::Flood, AcpgateWs) => flood::run(&start(Setup::default()).await?).await,
            (
                Self::Model
                | Self::Cold
                | Self::Flood
                | Self::Real
                | Self::Workspace
                | Self::Cluster,
                _,
            ) => Ok(Vec::new()),
        }
    }
}

/// `pause` lets a pool refill.
async fn first_chunk(server: &Server, pause: Duration) -> Result<f64> {
    let (mut times, mut clients) = (Vec::new(), Vec::new());
    for _ in 0..7 {
        sleep(pause).await;
        let start = Instant::now();
        let mut client = Client::open(server).await?;
        client.prompt("stream 1").await?;
        client.chunks(1).await?;
        times.push(start.elapsed().as_secs_f64() * 1e3);
        clients.push(client);
    }
    Ok(percentile(&mut times, 50))
}

async fn one_session(server: &Server) -> Result<Figures> {
    const CHUNKS: usize = 400_000;
    let mut clients = [Client::open(server).await?];
    let mut figures =
        vec![("One session, thousand chunks/s", flat_out(&mut clients, CHUNKS).await?)];
    if server.gateway.is_some() {
        let start = Instant::now();
        clients[0].load().await?;
        clients[0].chunks(CHUNKS).await?;
        figures.push((
            "Loading that session, thousand chunks/s",
            CHUNKS as f64 / start.elapsed().as_secs_f64() / 1e3,
        ));
    }
    Ok(figures)
}

pub(crate) async fn flat_out(clients: &mut [Client], each: usize) -> Result<f64> {
    let (start, total) = (Instant::now(), clients.len() * each);
    clients
        .iter_mut()
        .map(|client| client.stream(each, 0))
        .collect::<FuturesUnordered<_>>()
        .try_collect::<()>()
        .await?;
    Ok(total as f64 / start.elapsed().as_secs_f64() / 1e3)
}

/// Each streams 50 chunks a second.
pub(crate) async fn paced(clients: &mut [Client], each: usize) -> Result<()> {
    const GAP_MICROS: u64 = 20_000;
    let count = clients.len() as u64;
    let streams = clients.iter_mut().zip(0..).map(async |(client, index)| {
        // Real sessions do not stream in step.
        sleep(Duration::from_micros(GAP_MICROS * index / count)).await;
        client.stream(each, GAP_MICROS).await
    });
    streams.collect::<FuturesUnordered<_>>().try_collect().await
}

async fn many_sessions(server: &Server) -> Result<Figures> {
    const SESSIONS: usize = 100;
    const PACED_CHUNKS: usize = 250;
    let open = async |_| {
        let mut client = Client::open(server).await?;
        client.stream(20, 0).await.map(|()| client)
    };
    let open_many =
        |count| stream::iter(0..count).map(open).buffer_unordered(2).try_collect::<Vec<_>>();

    // What the first sessions load once is not a cost of each.
    let _first = open_many(4).await?;
    let before = usage::pss_kib(&server.pids);
    let mut clients = open_many(SESSIONS).await?;
    sleep(Duration::from_secs(1)).await;
    let shims = server.shims();
    let mut figures = vec![(
        "Server memory per idle session, KiB PSS",
        (usage::pss_kib(&server.pids) - before) / SESSIONS as f64,
    )];
    figures.extend(
        (!shims.is_empty())
            .then(|| ("A shim's memory, KiB PSS", usage::pss_kib(&shims) / shims.len() as f64)),
    );

    let before = [&server.pids, &shims].map(|pids| usage::cpu_micros(pids));
    paced(&mut clients, PACED_CHUNKS).await?;
    let per_chunk =
        |pids, before| (usage::cpu_micros(pids) - before) / (SESSIONS * PACED_CHUNKS) as f64;
    let (own, of_shims) = (per_chunk(&server.pids, before[0]), per_chunk(&shims, before[1]));
    figures.extend([
        ("Server CPU per paced chunk, µs", own),
        ("The same with the shims, µs", own + of_shims),
    ]);

    figures.push(("32 sessions, thousand chunks/s", flat_out(&mut clients[..32], 25_000).await?));
    Ok(figures)
}

async fn round_trip(server: &Server) -> Result<Figures> {
    let mut client = Client::open(server).await?;
    let mut figures = Vec::new();
    for (method, params, rows) in [
        (
            "session/prompt",
            json!({ "prompt": [{ "type": "text", "text": "" }] }),
            ["Empty turn, p50, µs", "Empty turn, p99, µs"],
        ),
        ("_echo", json!({}), ["Other request, p50, µs", "Other request, p99, µs"]),
    ] {
        let mut times = Vec::new();
        for _ in 0..5000 {
            let start = Instant::now();
            client.send(method, params.clone()).await?;
            client.response().await?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
        }
        figures
            .extend(rows.into_iter().zip([50, 99].map(|percent| percentile(&mut times, percent))));
    }
    Ok(figures)
}

/// The reader stops until the server has nothing more to do, and then reads everything.
async fn stall(server: &Server) -> Result<Figures> {
    const CHUNKS: usize = 200_000_000 / CHUNK_BYTES;
    let mut client = Client::open(server).await?;
    client.stream(20, 0).await?;
    let before = usage::rss_kib(&server.pids);

    client.prompt(&format!("stream {CHUNKS}")).await?;
    loop {
        let cpu = usage::cpu_micros(&server.pids);
        sleep(Duration::from_secs(1)).await;
        if usage::cpu_micros(&server.pids) - cpu < 20_000.0 {
            break;
        }
    }
    client.chunks(CHUNKS).await?;
    Ok(vec![(
        "Growth with a reader stalled through 200 MB, MiB",
        (usage::peak_kib(&server.pids) - before) / 1024.0,
    )])
}

/// Behind websocketd the agent calls the model directly, which is the floor.
async fn model(contender: Contender) -> Result<Figures> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
    let setup = Setup { model: Some(listener.local_addr()?.port()), ..Setup::default() };
    let answer = async |_: Bytes| {
        Body::from_stream(stream::iter(["data: one\n\n", "data: two\n\n"].map(anyhow::Ok)))
    };
    let model = tokio::spawn(serve(listener, axum::Router::new().fallback(answer)));

    let server = Server::start(contender, setup).await?;
    let mut client = Client::open(&server).await?;
    let mut figures = Vec::new();
    for (row, size) in [
        ("Model's first byte, 2 kB request, µs", 2_000),
        ("Model's first byte, 200 kB request, µs", 200_000),
    ] {
        client.prompt(&format!("time-model 1000 {size}")).await?;
        let said = client.message().await?["params"]["update"]["content"]["text"].take();
        figures.push((
            row,
            said.as_str()
                .and_then(|micros| micros.parse().ok())
                .with_context(|| format!("the agent said {said}"))?,
        ));
        client.response().await?;
    }
    model.abort();
    Ok(figures)
}

pub(crate) fn percentile(figures: &mut [f64], percent: usize) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[figures.len() * percent / 100]
}
