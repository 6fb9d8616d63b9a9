//! Runs inside a sandbox, in front of an agent that speaks WebSocket, and makes it a stdio one. So it
//! needs nothing more of the link, and its connection outlasts a gateway as any agent's pipes do.

use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::Command;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::connect_async_with_config;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::tungstenite::{Error, Message};

const REDIAL: Duration = Duration::from_millis(20);
/// A socket that closes is most often an agent that dies, whose status says more.
const EXIT_WAIT: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    url: String,
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub(crate) fn run(Arguments { url, command }: Arguments) -> Result<ExitCode> {
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let status = threads.block_on(async {
        let mut agent = Command::new(&command[0]);
        // Some servers end with their input.
        agent.args(&command[1..]).stdin(Stdio::piped()).stdout(std::io::stderr());
        let mut agent = agent.spawn().with_context(|| format!("cannot run {}", command[0]))?;
        let _input = agent.stdin.take();
        let relaying = relay(&url);
        tokio::pin!(relaying);
        tokio::select! {
            biased;
            ended = &mut relaying => match timeout(EXIT_WAIT, agent.wait()).await {
                Ok(status) => Ok(status?),
                Err(_) => ended.and_then(|()| bail!("the agent closed its WebSocket")),
            },
            status = agent.wait() => Ok(status?),
        }
    });
    threads.shutdown_background();
    status.map(exit_code)
}

/// As a shell would give it.
fn exit_code(status: ExitStatus) -> ExitCode {
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}

/// The gateway's `start_timeout` ends the wait, and the shim bounds the messages.
async fn relay(url: &str) -> Result<()> {
    let config = WebSocketConfig::default().max_frame_size(None).max_message_size(None);
    eprintln!("acpgate: waiting for the agent at {url}");
    let (mut to_agent, mut from_agent) = loop {
        match connect_async_with_config(url, Some(config), true).await {
            Ok((socket, _)) => break socket.split(),
            Err(Error::Http(refusal)) if refusal.status().is_client_error() => {
                bail!("the agent answered {} at {url}", refusal.status())
            }
            Err(_) => sleep(REDIAL).await,
        }
    };
    let down = async {
        let mut lines = BufReader::new(tokio::io::stdin()).lines();
        while let Some(line) = lines.next_line().await? {
            to_agent.send(Message::text(line)).await?;
        }
        Ok(())
    };
    let up = async {
        let mut stdout = tokio::io::stdout();
        while let Some(message) = from_agent.next().await {
            if let message @ (Message::Text(_) | Message::Binary(_)) = message? {
                // In JSON a raw line break can only be white space.
                let mut line = Vec::from(message.into_data());
                line.iter_mut().filter(|byte| **byte == b'\n').for_each(|byte| *byte = b' ');
                line.push(b'\n');
                stdout.write_all(&line).await?;
                stdout.flush().await?;
            }
        }
        Ok(())
    };
    tokio::select! {
        ended = down => ended,
        ended = up => ended,
    }
}
