//! `acpgate run`: one turn in a terminal.

mod question;
mod screen;

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use url::Url;

use question::Questions;
use screen::Screen;

use super::bridge::{Bridge, Editor, parse};
use super::folder::{Folder, Way};
use super::remote::{Options, Remote};
use super::rest::Rest;

/// The ids of the three requests.
const INITIALIZE: u64 = 1;
const OPEN: u64 = 2;
const PROMPT: u64 = 3;
/// The agent stopped before it was done: it refused, met a limit, or someone else cancelled.
const STOPPED_EARLY: u8 = 3;
/// What a shell reports for a command that SIGINT ended.
const INTERRUPTED: u8 = 130;

#[derive(clap::Args)]
#[command(
    after_help = "Exit status: 0 if the turn ended well, 1 if it failed, 3 if the agent stopped early, 4 if a change could not be applied, 130 after Ctrl-C."
)]
pub(crate) struct Arguments {
    /// What to say to the agent; - reads it from stdin
    prompt: String,
    /// Go on with this session [default: a new one]
    #[arg(long, value_name = "ID")]
    session: Option<String>,
    /// Upload this folder, without what its .gitignore names
    #[arg(long, value_name = "FOLDER")]
    dir: Option<PathBuf>,
    /// Bring the agent's changes back into that folder, if the turn ends well
    #[arg(long, requires = "dir")]
    apply: bool,
    /// Start from a clone of this repository
    #[arg(long, value_name = "URL", conflicts_with_all = ["dir", "session"])]
    git: Option<String>,
    /// Its branch, tag or commit
    #[arg(long = "ref", value_name = "NAME", requires = "git")]
    revision: Option<String>,
    /// Approve, once each, all that would be asked
    #[arg(long)]
    yes: bool,
    /// Print one JSON object a line
    #[arg(long)]
    json: bool,
    /// The gateway [default: your own on this machine]
    #[arg(long, env = "ACPGATE_URL")]
    url: Option<Url>,
    #[command(flatten)]
    options: Options,
}

pub(crate) fn run(mut arguments: Arguments) -> Result<ExitCode> {
    if arguments.prompt == "-" {
        let text = io::read_to_string(io::stdin()).context("cannot read the prompt from stdin")?;
        arguments.prompt = text.trim_start_matches('\u{feff}').into();
    }
    ensure!(!arguments.prompt.trim().is_empty(), "the prompt is empty");
    let Options { agent, login, reconnect_for } = &arguments.options;
    let remote = Remote::find(arguments.url.take(), agent.as_deref(), login)?;
    let folder = arguments
        .dir
        .as_ref()
        .map(|dir| Folder::open(dir, Rest::new(remote.clone(), *reconnect_for)?));
    let (bridge, editor) = Bridge::new(remote.clone(), *reconnect_for);
    let turn = Turn {
        editor,
        folder: folder.transpose()?,
        due: VecDeque::new(),
        screen: Screen::new(arguments.json),
        questions: Questions::new(arguments.yes),
        turn_id: hex::encode(rand::random::<[u8; 16]>()),
        is_own_turn: false,
        is_prompted: false,
        sync_status: 0,
        is_interrupted: false,
        arguments,
    };
    super::block_on(async {
        // A bridge that gives up says why in its answer to the open request.
        let bridge = async { (bridge.run().await, std::future::pending().await).1 };
        tokio::select! {
            status = turn.run() => status.map(ExitCode::from),
            never = bridge => never,
        }
    })
}

struct Turn {
    arguments: Arguments,
    editor: Editor,
    folder: Option<Folder>,
    /// Messages for the gateway.
    due: VecDeque<Value>,
    screen: Screen,
    questions: Questions,
    turn_id: String,
    /// Until its own begins, what comes is of other people's turns, and theirs to answer.
    is_own_turn: bool,
    is_prompted: bool,
    /// That of the sync before the turn.
    sync_status: u8,
    is_interrupted: bool,
}

impl Turn {
    /// Returns the exit status.
    async fn run(mut self) -> Result<u8> {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let capabilities = json!({ "session": { "notices": {} }, "_meta": { "acpgate": {} } });
        let info = json!({ "name": "acpgate", "version": env!("CARGO_PKG_VERSION") });
        self.request(
            INITIALIZE,
            "initialize",
            json!({ "protocolVersion": 1, "clientCapabilities": capabilities, "clientInfo": info }),
        );
        let up = self.editor.up.clone();
        loop {
            tokio::select! {
                biased;
                _ = interrupt.recv() => {
                    if !self.is_prompted || std::mem::replace(&mut self.is_interrupted, true) {
                        return Ok(INTERRUPTED);
                    }
                    self.screen.remark("Cancelling. Press Ctrl-C again to leave at once.")?;
                    // This ends only its own prompt, where `session/cancel` would end everyone's.
                    self.due.push_back(json!({ "method": "$/cancel_request", "params": { "requestId": PROMPT } }));
                }
                Ok(room) = up.reserve(), if !self.due.is_empty() => {
                    let mut message = self.due.pop_front().unwrap_or_default();
                    message["jsonrpc"] = "2.0".into();
                    room.send(message.to_string());
                }
                lines = self.editor.down.recv() => {
                    for line in lines.context("the connection has ended")?.lines() {
                        let ended = tokio::select! {
                            biased;
                            ended = self.on_message(parse(line)) => ended?,
                            _ = interrupt.recv() => Some(INTERRUPTED),
                        };
                        if let Some(status) = ended {
                            return Ok(status);
                        }
                    }
                    self.screen.flush()?;
                }
                answer = self.questions.answer(&mut self.screen) => self.due.push_back(answer?),
            }
        }
    }

    async fn on_message(&mut self, message: Value) -> Result<Option<u8>> {
        let (id, params) = (&message["id"], &message["params"]);
        match message["method"].as_str() {
            Some("_acpgate/state") => self.is_own_turn |= params["turnId"] == *self.turn_id,
            Some(_) if !self.is_own_turn => {}
            Some("session/update") => self.screen.update(&params["update"])?,
            Some("session/request_permission") => self.questions.push(message),
            Some("$/cancel_request") => self.questions.withdraw(&params["requestId"]),
            Some("_acpgate/decision") => self.screen.decision(params)?,
            Some(_) if !id.is_null() => {
                self.due.push_back(
                    json!({ "id": id, "error": agent_client_protocol::Error::method_not_found() }),
                );
            }
            Some(_) => {}
            None => return self.on_response(&message).await,
        }
        Ok(None)
    }

    async fn on_response(&mut self, response: &Value) -> Result<Option<u8>> {
        let Arguments { session, prompt, git, revision, apply, dir, .. } = &mut self.arguments;
        match response["id"].as_u64() {
            _ if !response["error"].is_null() => {
                self.screen.end(session.as_deref(), response)?;
                return Ok(Some(1));
            }
            Some(INITIALIZE) => {
                let mut params =
                    json!({ "cwd": std::env::current_dir()?.to_string_lossy(), "mcpServers": [] });
                if let Some(session) = session {
                    params["sessionId"] = session.as_str().into();
                }
                if let Some(url) = git {
                    params["_meta"] =
                        json!({ "acpgate": { "git": { "url": url, "ref": revision } } });
                }
                let method = if session.is_some() { "session/resume" } else { "session/new" };
                self.request(OPEN, method, params);
            }
            Some(OPEN) => {
                let id = session.get_or_insert_with(|| {
                    response["result"]["sessionId"].as_str().unwrap_or_default().into()
                });
                self.screen.begin(id)?;
                if let Some(folder) = &self.folder {
                    let report = folder.sync(id, if *apply { Way::Both } else { Way::Up }).await?;
                    self.screen.synced(&report)?;
                    self.sync_status = report.status();
                }
                let meta = json!({ "acpgate": { "turnId": self.turn_id } });
                let params = json!({ "sessionId": id, "prompt": [{ "type": "text", "text": prompt }], "_meta": meta });
                self.request(PROMPT, "session/prompt", params);
                self.is_prompted = true;
            }
            Some(PROMPT) => {
                let mut status = match response["result"]["stopReason"].as_str() {
                    Some("end_turn") => 0,
                    _ if self.is_interrupted => INTERRUPTED,
                    _ => STOPPED_EARLY,
                };
                match self.folder.as_ref().zip(session.as_deref()) {
                    Some((folder, id)) if *apply && status == 0 => {
                        let report = folder.sync(id, Way::Down).await?;
                        self.screen.synced(&report)?;
                        status = report.status().max(self.sync_status);
                    }
                    Some((_, id)) => {
                        let dir = dir.as_deref().unwrap_or(".".as_ref()).to_string_lossy();
                        let dir = shell_words::quote(&dir);
                        self.screen.remark(&format!(
                            "Nothing was applied. To do so: acpgate sessions apply {id} --dir {dir}"
                        ))?
                    }
                    None => {}
                }
                self.screen.end(session.as_deref(), response)?;
                return Ok(Some(status));
            }
            _ => {}
        }
        Ok(None)
    }

    fn request(&mut self, id: u64, method: &str, params: Value) {
        self.due.push_back(json!({ "id": id, "method": method, "params": params }));
    }
}
