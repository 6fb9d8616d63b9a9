//! The `acpgate` command.

mod auth;
mod client;
mod config;
mod data_dir;
mod demo;
mod directory;
mod edge;
mod egress;
mod logging;
mod relay;
mod serve;
mod terminal;
mod tools;
mod workspace;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::builder::NonEmptyStringValueParser;
use clap::{Parser, Subcommand};

use auth::{Scope, Tokens};
use config::Config;

/// Puts ACP coding agents behind one HTTPS endpoint.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the gateway
    Serve {
        /// The configuration [default: loopback, with the demo agent and each preset whose key is set]
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Run one turn in this terminal
    Run(client::run::Arguments),
    /// Be a stdio ACP agent for an editor, bridged to a gateway
    Connect(client::connect::Arguments),
    /// List sessions, look into one, and get its changes
    Sessions(client::sessions::Arguments),
    /// List, install, update and remove agents
    Agents {
        #[command(flatten)]
        common: tools::Common,
        #[command(subcommand)]
        action: tools::Action,
    },
    /// Try the backend and each agent, and say what to do about what is wrong
    Doctor(tools::Common),
    /// Print a token, signed with this installation's key
    Token {
        /// The organisation that the token speaks for
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        tenant: String,
        /// The person or program within it
        #[arg(long, value_parser = NonEmptyStringValueParser::new())]
        subject: String,
        /// What the token allows; may be repeated
        #[arg(long, default_value = "sessions")]
        scope: Vec<Scope>,
        /// How long the token is good for
        #[arg(long, default_value = "1h", value_parser = humantime::parse_duration)]
        ttl: Duration,
        /// The gateway's configuration, if it has one
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Validate a configuration, with the secrets and files that it names
    Check {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Print the method and path of each route
    #[command(hide = true)]
    Routes,
    /// The built-in agent, which the gateway runs in a sandbox
    #[command(hide = true)]
    DemoAgent,
    /// Stands before an agent that speaks WebSocket, in its sandbox
    #[command(hide = true)]
    RelayAgent(relay::Arguments),
    /// Carries a pod's link, beside its agent
    #[command(hide = true)]
    Porter,
    /// Works on the files of a workspace, in its sandbox
    #[command(hide = true, subcommand)]
    Workspace(workspace::Job),
}

fn main() -> ExitCode {
    // Pingora, jsonwebtoken and tungstenite then use the same cryptography.
    rustls::crypto::aws_lc_rs::default_provider().install_default().ok();
    run(Cli::parse().command).unwrap_or_else(|error| {
        eprintln!("acpgate: {}", terminal::inert(&format!("{error:#}")));
        ExitCode::FAILURE
    })
}

fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Serve { config } => serve::run(config)?,
        Command::Run(arguments) => return client::run::run(arguments),
        Command::Connect(arguments) => client::connect::run(arguments)?,
        Command::Token { tenant, subject, scope, ttl, config } => {
            println!(
                "{}",
                Tokens::new(&Config::token_key(config.as_deref())?)?
                    .mint(&tenant, &subject, &scope, ttl)?
            );
        }
        Command::Check { config } => {
            Config::load(Some(&config))?;
            println!("{} is valid", config.display());
        }
        Command::Routes => edge::routes().for_each(|route| println!("{route}")),
        Command::DemoAgent => demo::run()?,
        Command::Porter => {
            let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            let ended = threads.block_on(acpgate_runtime::porter::run());
            threads.shutdown_background();
            ended?
        }
        Command::Workspace(job) => return Ok(workspace::run(job)),
        Command::Sessions(arguments) => return client::sessions::run(arguments),
        Command::RelayAgent(arguments) => return relay::run(arguments),
        Command::Agents { common, action } => return tools::run(common, Some(action)),
        Command::Doctor(common) => return tools::run(common, None),
    }
    Ok(ExitCode::SUCCESS)
}
