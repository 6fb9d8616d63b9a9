//! The log, on stderr. `ACPGATE_LOG` sets its level.

use std::io::{IsTerminal, stderr};

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt;
use tracing_subscriber::prelude::*;

/// JSON lines, or plain ones for a terminal.
pub(crate) fn start() -> Result<()> {
    let lines = fmt::layer().with_writer(stderr);
    let lines = if stderr().is_terminal() {
        lines.with_target(false).boxed()
    } else {
        lines.json().flatten_event(true).boxed()
    };
    Ok(tracing_subscriber::registry().with(targets()?).with(lines).try_init()?)
}

/// For a command that takes a while.
pub(crate) fn show_progress() -> Result<()> {
    let lines =
        fmt::layer().with_writer(stderr).without_time().with_level(false).with_target(false);
    Ok(tracing_subscriber::registry()
        .with(targets()?)
        .with(lines.with_ansi(stderr().is_terminal()))
        .try_init()?)
}

/// No level opens the libraries' own logs, which quote headers and messages.
fn targets() -> Result<Targets> {
    let level = std::env::var("ACPGATE_LOG")
        .map_or(Ok(LevelFilter::INFO), |level| level.parse())
        .context("ACPGATE_LOG")?;
    Ok(Targets::new()
        .with_target("acpgate", level)
        .with_target("pingora_core::services", level.min(LevelFilter::WARN)))
}
