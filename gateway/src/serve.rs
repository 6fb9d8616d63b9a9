//! `acpgate serve`: starting the parts in order, and stopping them on a signal.

use std::fmt::Write;
use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Options, Runtime, Stop};
use anyhow::{Context, Result, bail};
use arc_swap::ArcSwap;
use rustix::process::{Resource, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::auth::{Issuer, Tokens};
use crate::config::{Config, Live};
use crate::data_dir::DataDir;
use crate::directory::Listing;
use crate::edge::Edge;
use crate::{egress, logging};

/// How long each stage of a shutdown may take. What is left is cleared away by the next start.
const STOP_STAGE: Duration = Duration::from_secs(5);

/// The stage in which a node makes its sessions' last snapshots, after SIGINT. A drain waits for them.
const SAVE_STAGE: Duration = Duration::from_secs(60);

pub(crate) fn run(path: Option<PathBuf>) -> Result<()> {
    let config = Config::load(path.as_deref())?;
    logging::start()?;
    // Every sandbox and every client takes descriptors.
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).ok();

    let threads = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let result = threads.block_on(async { tokio::spawn(serve(config, path)).await? });
    threads.shutdown_background();
    result
}

async fn serve(config: Config, path: Option<PathBuf>) -> Result<()> {
    let hangup = signal(SignalKind::hangup())?;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let mut stop = std::pin::pin!(async move {
        tokio::select! {
            _ = terminate.recv() => Stop::HandOver,
            _ = interrupt.recv() => Stop::EndAll,
        }
    });

    let listener = TcpListener::bind(config.listen)
        .with_context(|| format!("cannot listen on {}", config.listen))?;
    let (scheme, address) =
        (if config.tls.is_some() { "https" } else { "http" }, listener.local_addr()?);
    let url = format!("{scheme}://{address}");
    let data_dir = DataDir::open(config.data_dir.clone())?;
    config.program.install()?;
    let [token_key, store_key] = config.keys(&data_dir)?;
    let tokens = Tokens::new(&token_key)?;

    let (egress, streams) = mpsc::channel(egress::BACKLOG);
    let (passed_on, from_nodes) = mpsc::channel(egress::BACKLOG);
    let starting = Runtime::start(Options {
        data_dir: data_dir.path().into(),
        store_key,
        cluster: config.cluster.as_ref().map(|cluster| (cluster.settings.clone(), passed_on)),
        backend: config.backend.clone(),
        limits: config.limits.clone(),
        offering: config.offering.clone(),
        egress,
    });
    let runtime = tokio::select! {
        runtime = starting => Arc::new(runtime?),
        _ = &mut stop => return Ok(()),
    };
    // A cluster's key is not in the data folder, so no command could make itself a token.
    let listing = config.cluster.is_none().then(|| Listing::new(scheme, address, data_dir.path())).transpose().inspect_err(
        |error| tracing::info!(%error, "client commands will need this gateway's URL and a token"),
    );
    let greeting = greeting(&config, &url, &runtime)?;
    Issuer::replace(&[], &config.issuers);
    let live = Live::new(ArcSwap::from_pointee(config));
    let cut = CancellationToken::new();
    let egress = tokio::spawn(egress::serve(streams, live.clone(), cut.clone()));
    tokio::spawn(reload_forever(hangup, path, live.clone(), runtime.clone()));
    tokio::spawn(
        cut.clone().run_until_cancelled_owned(egress::webhooks::send_forever(
            runtime.clone(),
            live.clone(),
        )),
    );
    let edge = Edge::start(listener, from_nodes, live.clone(), tokens, runtime.clone())?;
    tracing::info!(url, backend = %runtime.backend(), "listening");
    print!("{greeting}");

    let serving = async {
        let stop = stop.await;
        tracing::info!(?stop, "stopping");
        let config = live.load_full();
        if let Some(cluster) = config.cluster.as_ref().filter(|_| stop == Stop::HandOver) {
            runtime.drain(cluster.drain_delay, cluster.drain_timeout).await;
        }
        // Once the port is free anyone can take it, and must then get no token.
        drop(listing);
        let patience = match (&config.cluster, stop) {
            (None, _) => STOP_STAGE,
            (Some(_), Stop::EndAll) => SAVE_STAGE,
            (Some(_), Stop::HandOver) => Duration::MAX,
        };
        timeout(patience, runtime.stop_sessions(stop)).await.ok();
    };
    tokio::select! {
        () = serving => {}
        () = runtime.until_deposed() => bail!(
            "the cluster has removed this node, and its sessions go on elsewhere; it was silent for longer than cluster.lease, or another node has its address"
        ),
    }
    // Model calls are counted as they are cut.
    cut.cancel();
    timeout(STOP_STAGE, egress).await.ok();
    timeout(STOP_STAGE, async { tokio::join!(edge.stop(), runtime.settle()) }).await.ok();
    timeout(STOP_STAGE, runtime.leave()).await.ok();
    Ok(())
}

/// A configuration that is wrong leaves the old one in force.
async fn reload_forever(
    mut hangup: Signal,
    path: Option<PathBuf>,
    live: Live,
    runtime: Arc<Runtime>,
) {
    while hangup.recv().await.is_some() {
        let old = live.load_full();
        let loaded =
            tokio::task::block_in_place(|| Config::load(path.as_deref())).and_then(|new| match old
                .needs_restart(&new)
            {
                Some(key) => bail!("a change of {key} needs a restart"),
                None => Ok(new),
            });
        match loaded {
            Ok(mut new) => {
                Issuer::replace(&old.issuers, &new.issuers);
                Arc::get_mut(&mut new.egress).expect("nothing shares it yet").inherit(&old.egress);
                let offering = new.offering.clone();
                live.store(new.into());
                runtime.reconfigure(offering).await;
                tracing::info!("the configuration was reloaded");
            }
            Err(error) => {
                tracing::error!(error = format!("{error:#}"), "the old configuration is kept")
            }
        }
    }
}

fn greeting(config: &Config, url: &str, runtime: &Runtime) -> Result<String> {
    let mut text =
        format!("acpgate is listening on {url}, with the {} backend.\n\n", runtime.backend());
    for agent in &config.offering.agents {
        writeln!(text, "  {}: {url}/agents/{}/acp", agent.name, agent.name)?;
    }
    for (preset, secret) in &config.skipped {
        writeln!(text, "  {preset}: skipped, because {secret} is not set")?;
    }

    let program = std::env::current_exe()?;
    let agent = config.default_agent.as_ref().unwrap_or(&config.offering.agents[0].name);
    let program = shell_words::quote(&program.to_string_lossy()).into_owned();
    writeln!(text, "\nTry:\n\n  {program} run --agent {agent} 'Say hello'\n")?;
    Ok(text)
}
