//! `acpgate sessions`: the REST API in a terminal.

use std::io::{self, IsTerminal, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::Value;
use url::Url;

use super::folder::{self, Folder, Way};
use super::remote::{Login, Remote};
use super::rest::Rest;
use crate::terminal::{columns, inert, inert_json, inert_line};

#[derive(clap::Args)]
pub(crate) struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
    /// The gateway [default: your own on this machine]
    #[arg(long, env = "ACPGATE_URL", global = true)]
    url: Option<Url>,
    #[command(flatten)]
    login: Login,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List sessions, the last used first
    List {
        /// Only those of this agent
        #[arg(long, value_name = "NAME")]
        agent: Option<String>,
        /// Only those with this label; may be repeated
        #[arg(long, value_name = "KEY=VALUE")]
        metadata: Vec<String>,
    },
    /// Show one
    Show { id: String },
    /// Print the end of what its agents printed beside ACP
    Logs { id: String },
    /// Print what has changed since its start, as a patch for `git apply`
    Diff { id: String },
    /// Bring its changes into the folder that `run --dir` uploaded
    Apply {
        id: String,
        #[arg(long, value_name = "FOLDER", default_value = ".")]
        dir: PathBuf,
    },
    /// Save its workspace as a tar archive
    Download {
        id: String,
        /// Gzipped if it ends in gz; - is stdout [default: ID.tar.gz, unless stdout is piped]
        #[arg(long, short, value_name = "FILE")]
        output: Option<PathBuf>,
    },
    /// Erase sessions, with their history and files
    Delete {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

pub(crate) fn run(Arguments { action, json, url, login }: Arguments) -> Result<ExitCode> {
    let rest = Rest::new(Remote::find(url, None, &login)?, Duration::ZERO)?;
    match super::block_on(act(action, rest, json)) {
        // As when the output goes to `head`.
        Err(error)
            if error
                .downcast_ref()
                .is_some_and(|error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(ExitCode::SUCCESS)
        }
        status => status.map(ExitCode::from),
    }
}

async fn act(action: Action, rest: Rest, is_json: bool) -> Result<u8> {
    let mut out = io::stdout();
    match action {
        Action::List { agent, metadata } => {
            let sessions = list(&rest, agent, &metadata).await?;
            let fields = ["id", "agent", "state", "updatedAt", "title"];
            let rows = sessions.iter().map(|session| fields.map(|field| cell(&session[field])));
            let table = columns(
                [["ID", "AGENT", "STATE", "UPDATED", "TITLE"].map(String::from)]
                    .into_iter()
                    .chain(rows)
                    .collect(),
            );
            writeln!(
                out,
                "{}",
                if is_json {
                    inert_json(&serde_json::json!({ "items": sessions }))
                } else {
                    table.join("\n")
                }
            )?;
        }
        Action::Show { id } => {
            let session = rest.json(rest.url(&[&id])).await?;
            let fields =
                session.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
            let table =
                columns(fields.map(|(name, value)| [inert_line(name), cell(value)]).collect());
            writeln!(out, "{}", if is_json { inert_json(&session) } else { table.join("\n") })?;
        }
        Action::Logs { id } => print_text(&rest, &[&id, "logs"], "log", is_json).await?,
        Action::Diff { id } => print_text(&rest, &[&id, "diff"], "diff", is_json).await?,
        Action::Apply { id, dir } => {
            let report = Folder::open(&dir, rest)?.sync(&id, Way::Down).await?;
            let lines = if is_json { vec![report.to_json().to_string()] } else { report.lines() };
            lines.iter().try_for_each(|line| writeln!(out, "{}", inert_line(line)))?;
            return Ok(report.status());
        }
        Action::Download { id, output } => download(&rest, &id, output).await?,
        Action::Delete { ids } => {
            for id in ids {
                rest.send(Method::DELETE, rest.url(&[&id]), None)
                    .await
                    .with_context(|| id.clone())?;
                folder::forget(&id);
            }
        }
    }
    Ok(0)
}

async fn list(rest: &Rest, agent: Option<String>, labels: &[String]) -> Result<Vec<Value>> {
    let mut first = rest.url(&[]);
    first
        .query_pairs_mut()
        .append_pair("limit", "1000")
        .extend_pairs(agent.map(|agent| ("agent", agent)));
    for label in labels {
        let (key, value) = label.split_once('=').context("write a label as KEY=VALUE")?;
        first.query_pairs_mut().append_pair(&format!("metadata.{key}"), value);
    }
    let (mut all, mut url) = (Vec::new(), first.clone());
    loop {
        let mut page = rest.json(url).await?;
        all.append(page["items"].as_array_mut().context("the gateway's answer is not a list")?);
        let Some(cursor) = page["nextCursor"].as_str().filter(|_| page["hasMore"] == true) else {
            return Ok(all);
        };
        url = first.clone();
        url.query_pairs_mut().append_pair("cursor", cursor);
    }
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => inert_line(text),
        other => inert_json(other),
    }
}

/// A pipe gets the very bytes, which a patch needs. A terminal gets nothing that it would obey.
async fn print_text(rest: &Rest, steps: &[&str], name: &str, is_json: bool) -> Result<()> {
    if !is_json && !io::stdout().is_terminal() {
        return rest.copy(Method::GET, rest.url(steps), None, io::stdout()).await;
    }
    let mut bytes = Vec::new();
    rest.copy(Method::GET, rest.url(steps), None, &mut bytes).await?;
    let text = String::from_utf8_lossy(&bytes);
    Ok(write!(
        io::stdout(),
        "{}",
        if is_json { inert_json(&serde_json::json!({ name: text })) + "\n" } else { inert(&text) }
    )?)
}

async fn download(rest: &Rest, id: &str, output: Option<PathBuf>) -> Result<()> {
    let (mut url, is_terminal) = (rest.url(&[id, "archive"]), io::stdout().is_terminal());
    let path = output.or_else(|| is_terminal.then(|| format!("{id}.tar.gz").into()));
    let Some(path) = path.filter(|path| path != "-") else {
        ensure!(!is_terminal, "an archive is not for a terminal");
        return rest.copy(Method::GET, url, None, io::stdout()).await;
    };
    url.set_query(path.to_string_lossy().ends_with("gz").then_some("gzip=true"));
    let cannot = || format!("cannot write {}", path.display());
    let draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))
        .with_context(cannot)?;
    rest.copy(Method::GET, url, None, &draft).await?;
    draft.persist(&path).with_context(cannot)?;
    eprintln!("Saved {}", path.display());
    Ok(())
}
