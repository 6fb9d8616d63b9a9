//! Two nodes with PostgreSQL: the cost of the hop, what the database writes, and a failover.

use std::process::Command;
use std::time::{Duration, Instant};

use acpgate_tests::{Gateway, Installation, Postgres, Transport, Wire};
use anyhow::{Context, Result};
use futures_util::FutureExt;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::client::Client;
use crate::rows::{Figures, flat_out, paced, percentile};
use crate::usage;

const SESSIONS: usize = 30;
/// Long enough for the snapshots that follow a turn.
const SETTLE: Duration = Duration::from_secs(3);

pub(crate) async fn print_table(rounds: usize) -> Result<()> {
    let mut all = Vec::new();
    for _ in 0..rounds {
        all.push(round().await?);
    }
    println!("\n| In a cluster | |\n|---|--:|");
    for (at, (row, _)) in all[0].iter().enumerate() {
        let figure = percentile(&mut Vec::from_iter(all.iter().map(|round| round[at].1)), 50);
        println!("| {row} | {figure:.*} |", usize::from(figure < 20.0));
    }
    Ok(())
}

async fn round() -> Result<Figures> {
    let mut postgres = Postgres::new("127.0.0.1");
    postgres.start(&[]).await;
    let snapshots = tempfile::tempdir()?;
    let cluster = format!(
        "sandbox.backend = 'docker'
         [cluster]
         database_url.env = 'DATABASE_URL'
         secret.env = 'DATABASE_URL'
         snapshots = 'file://{}'
         listen = '127.0.0.1:0'",
        snapshots.path().display()
    );
    let start = async || {
        let mut node = Installation::new(&cluster);
        node.env.push(("DATABASE_URL".into(), postgres.url()));
        node.start().await
    };
    let (mut owner, other) = (start().await, start().await);
    let mut figures = writes(&owner, &postgres).await?;
    figures.extend(hop(&owner, &other).await?);
    figures.push(failover(&mut owner, &other).await?);
    Ok(figures)
}

async fn connect(node: &Gateway, session: Option<String>) -> Result<Client> {
    Client::on(Wire::open(&node.endpoint("scripted"), Transport::WebSocket).await?, session).await
}

/// What the database has written during some work.
struct Written {
    commits: f64,
    bytes: f64,
    seconds: f64,
}

async fn written(postgres: &Postgres, work: impl Future<Output = Result<()>>) -> Result<Written> {
    let totals = || {
        let said = postgres.ask(
            "SELECT pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn() - '0/0'",
        );
        let (commits, bytes) = said.split_once('|').context("PostgreSQL gave no figures")?;
        anyhow::Ok((commits.parse::<f64>()?, bytes.parse::<f64>()?))
    };
    let (before, start) = (totals()?, Instant::now());
    work.await?;
    let (seconds, after) = (start.elapsed().as_secs_f64(), totals()?);
    Ok(Written { commits: after.0 - before.0, bytes: after.1 - before.1, seconds })
}

async fn writes(node: &Gateway, postgres: &Postgres) -> Result<Figures> {
    const TURNS: usize = 200;
    const CHUNKS: usize = 250;
    let rest = |time| sleep(time).map(Ok);
    let mut clients = vec![connect(node, None).await?];
    paced(&mut clients, 20).await?;
    sleep(SETTLE).await;
    let (beats, memory) =
        (written(postgres, rest(3 * SETTLE)).await?, usage::pss_kib(&[node.pid()]));
    let own = |all: &Written| all.commits - all.seconds * beats.commits / beats.seconds;

    for _ in 0..SESSIONS {
        clients.push(connect(node, None).await?);
    }
    sleep(SETTLE).await;
    let idle = written(postgres, rest(3 * SETTLE)).await?;
    let memory = usage::pss_kib(&[node.pid()]) - memory;

    let (alone, many) = clients.split_at_mut(1);
    let empty = written(postgres, async {
        for _ in 0..TURNS {
            alone[0].stream(0, 0).await?;
        }
        Ok(())
    })
    .await?;
    let streamed = written(postgres, paced(alone, CHUNKS)).await?;

    let pids = [vec![node.pid()], usage::children(postgres.pid())];
    let before = pids.each_ref().map(|pids| usage::cpu_micros(pids));
    let together = written(postgres, paced(many, CHUNKS)).await?;
    let chunks = (SESSIONS * CHUNKS) as f64;
    let cpu = |at: usize| (usage::cpu_micros(&pids[at]) - before[at]) / chunks;
    Ok(vec![
        ("Commits a second, 2 nodes and 1 idle session", beats.commits / beats.seconds),
        ("The same with 30 more idle sessions", idle.commits / idle.seconds),
        ("Node's memory per idle session, KiB PSS", memory / SESSIONS as f64),
        ("Commits per empty turn", own(&empty) / TURNS as f64),
        ("WAL per empty turn, bytes", empty.bytes / TURNS as f64),
        ("Commits per turn of 250 paced chunks, alone", own(&streamed)),
        ("The same among 30 sessions", own(&together) / SESSIONS as f64),
        ("WAL per paced chunk, bytes", together.bytes / chunks),
        ("Node's CPU per paced chunk, µs", cpu(0)),
        ("PostgreSQL's CPU per paced chunk, µs", cpu(1)),
    ])
}

async fn hop(owner: &Gateway, other: &Gateway) -> Result<Figures> {
    let (session, mut figures) =
        (connect(owner, None).await?.session.context("it has none")?, Vec::new());
    for (node, rows) in [
        (
            owner,
            [
                "Empty turn at the owner, p50, µs",
                "REST call at the owner, p50, µs",
                "One session at the owner, thousand chunks/s",
            ],
        ),
        (
            other,
            [
                "Empty turn over a hop, p50, µs",
                "REST call over a hop, p50, µs",
                "One session over a hop, thousand chunks/s",
            ],
        ),
    ] {
        let mut client = [connect(node, Some(session.clone())).await?];
        let (http, url) = (
            node.endpoint("").http(Transport::Http1),
            format!("{}/v1/sessions/{session}", node.url),
        );
        let turn = median_micros(async || client[0].stream(0, 0).await).await?;
        let call = median_micros(async || {
            let response = http.get(&url).bearer_auth(&node.token).send().await?;
            Ok(response.error_for_status()?.bytes().await.map(drop)?)
        })
        .await?;
        figures.extend(rows.into_iter().zip([turn, call, flat_out(&mut client, 200_000).await?]));
    }
    Ok(figures)
}

async fn median_micros(mut call: impl AsyncFnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..1000 {
        let start = Instant::now();
        call().await?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
    }
    Ok(percentile(&mut times, 50))
}

/// The owner has all the sessions of the other trials too.
async fn failover(owner: &mut Gateway, other: &Gateway) -> Result<(&'static str, f64)> {
    let session = connect(owner, None).await?.session;
    sleep(SETTLE).await;
    owner.end(Signal::KILL);
    let start = Instant::now();
    // Containers die with their machine.
    let containers = owner.sandboxes().into_iter().map(|id| format!("acpgate-{id}"));
    Command::new("docker").args(["rm", "--force"]).args(containers).output()?;

    let mut client = connect(other, session).await?;
    client.prompt("stream 1").await?;
    while !client.message().await?.to_string().contains("000000000") {}
    Ok(("From the owner's SIGKILL to a prompt's first chunk, s", start.elapsed().as_secs_f64()))
}
