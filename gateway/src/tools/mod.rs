//! `acpgate agents` and `acpgate doctor`. They work on the data folder, with or without a gateway.

mod table;

use std::path::PathBuf;
use std::process::ExitCode;

use acpgate_runtime::install::{Installer, Item, Report, State, Wish};
use acpgate_runtime::settings::AgentSpec;
use anyhow::{Context, Result, anyhow, ensure};
use arc_swap::ArcSwap;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Live};
use crate::data_dir::DataDir;
use crate::{egress, logging, terminal};

#[derive(clap::Args)]
pub(crate) struct Common {
    /// The gateway's configuration, if it has one
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
pub(crate) enum Action {
    /// Show each agent's version and state
    List,
    /// Install agents, as the configuration asks for them
    Install {
        /// [default: each that the gateway would offer]
        agents: Vec<String>,
    },
    /// Install the newest version that the configuration allows. Live sessions keep the old one
    Update {
        /// [default: each that the gateway would offer]
        agents: Vec<String>,
        /// Install this version instead, until the configuration changes
        #[arg(long, value_name = "VERSION", requires = "agents")]
        to: Option<String>,
    },
    /// Remove agents. A gateway that still offers one installs it again
    Remove {
        #[arg(required = true)]
        agents: Vec<String>,
    },
}

/// With no `action`, it is the doctor.
pub(crate) fn run(common: Common, action: Option<Action>) -> Result<ExitCode> {
    let live =
        Live::new(ArcSwap::from_pointee(Config::load_without_keys(common.config.as_deref())?));
    logging::show_progress()?;
    let threads = tokio::runtime::Builder::new_multi_thread().enable_all().build()?;
    let is_well = threads.block_on(async {
        let config = live.load_full();
        let (data_dir, (sender, streams)) =
            (DataDir::open(config.data_dir.clone())?, mpsc::channel(egress::BACKLOG));
        config.program.install()?;
        tokio::spawn(egress::serve(streams, live, CancellationToken::new()));
        let (backend, limits, sources) =
            (config.backend.clone(), config.limits.clone(), config.offering.sources.clone());
        let installer =
            match Installer::open(data_dir.path(), backend, limits, sources, sender).await {
                Err(error) if action.is_none() => {
                    return Ok(show(
                        Report { backend: Item::backend_down(&error), agents: Vec::new() },
                        &config,
                        &common,
                        true,
                    ));
                }
                opened => opened?,
            };

        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let stopped = installer.clone();
        tokio::spawn(async move {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
            stopped.stop().await;
        });
        act(&installer, action, &config, &common).await
    });
    threads.shutdown_background();
    Ok(if is_well? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns whether all is well.
async fn act(
    installer: &Installer,
    action: Option<Action>,
    config: &Config,
    common: &Common,
) -> Result<bool> {
    let all = &config.offering.agents;
    let (names, to, is_update) = match action {
        None => return Ok(show(installer.diagnose(all).await?, config, common, true)),
        Some(Action::List) => {
            show(installer.report(all).await, config, common, false);
            return Ok(true);
        }
        Some(Action::Remove { agents }) => {
            for agent in agents {
                ensure!(installer.remove(&agent).await?, "{agent} is not installed");
                eprintln!("{agent}: removed");
            }
            return Ok(true);
        }
        Some(Action::Install { agents }) => (agents, None, false),
        Some(Action::Update { agents, to }) => (agents, to, true),
    };

    let (chosen, mut is_well) = (choose(config, &names)?, true);
    for spec in &chosen {
        let wish = match spec.npm.as_ref().zip(to.as_deref()) {
            Some((package, version)) => {
                Wish::Exactly(package.at(version).map_err(|problem| anyhow!(problem))?)
            }
            None if is_update => Wish::Newest,
            None => Wish::Configured,
        };
        let outcome = installer.install(spec, wish).await;
        is_well &= outcome.is_ok();
        let said = outcome.map_or_else(
            |error| error.to_string(),
            |version| format!("version {version} is installed"),
        );
        eprintln!("{}: {}", spec.name, terminal::inert(&said));
        if let Some(package) =
            spec.npm.as_ref().filter(|npm| is_update && to.is_none() && npm.is_pinned())
        {
            eprintln!(
                "{}: it is pinned to {package}; give --to VERSION, or set its npm key",
                spec.name
            );
        }
    }
    if common.json {
        show(installer.report(chosen).await, config, common, false);
    }
    Ok(is_well)
}

fn choose<'c>(config: &'c Config, names: &[String]) -> Result<Vec<&'c AgentSpec>> {
    let from_npm = || config.offering.agents.iter().filter(|spec| spec.npm.is_some());
    let known = || Vec::from_iter(from_npm().map(|spec| spec.name.as_str())).join(", ");
    ensure!(from_npm().next().is_some(), "no agent of this configuration comes from npm");
    if names.is_empty() {
        let offered = Vec::from_iter(
            from_npm().filter(|spec| config.skipped.iter().all(|(name, _)| *name != spec.name)),
        );
        ensure!(!offered.is_empty(), "no preset's key is set, so name one of {}", known());
        return Ok(offered);
    }
    let find = |name: &String| {
        from_npm().find(|spec| spec.name == *name).with_context(|| {
            format!("no agent from npm is named {name}; choose one of {}", known())
        })
    };
    names.iter().map(find).collect()
}

/// Returns whether nothing has failed.
fn show(mut report: Report, config: &Config, common: &Common, is_whole: bool) -> bool {
    for (name, key) in &config.skipped {
        let agent = report
            .agents
            .iter_mut()
            .map(|found| &mut found.agent)
            .find(|agent| agent.name == *name);
        if let Some(agent) =
            agent.filter(|agent| matches!(agent.state, State::Installed | State::Missing))
        {
            agent.remedy = Some(format!("set {key} to have it offered"));
        }
    }
    if let Some(path) = &common.config {
        let words =
            format!("acpgate agents --config {}", shell_words::quote(&path.to_string_lossy()));
        let items = report
            .agents
            .iter_mut()
            .flat_map(|found| found.needs.iter_mut().chain([&mut found.agent]));
        items
            .filter_map(|item| item.remedy.as_mut())
            .for_each(|remedy| *remedy = remedy.replace("acpgate agents", &words));
    }
    if common.json {
        println!("{}", terminal::inert_json(&serde_json::json!(report)));
    } else {
        print!("{}", table::of(&report, is_whole));
    }
    let agents = report.agents.iter().flat_map(|found| found.needs.iter().chain([&found.agent]));
    agents.chain([&report.backend]).all(|item| item.state != State::Failed)
}
