//! An agent in its sandbox: starting it, and saying why it died.

use std::collections::VecDeque;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use crate::acp::schema::ErrorCode;
use agent_client_protocol::schema::ProtocolVersion;
use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use crate::acp::schema::InitializeResponse;
use crate::acp::{Frame, Kind, Method, capabilities, write};
use crate::id::SandboxId;
use crate::link::Link;
use crate::link::wire::{Exit, Up};
use crate::sandbox::{Folder, Sandbox, Sandboxes};
use crate::settings::AgentSpec;
use crate::{Error, Reason, Result};

/// How much of the end of stderr an error quotes.
const STDERR_TAIL: usize = 2048;

/// An agent that has answered `initialize`. Dropping it removes its sandbox.
pub(crate) struct Agent {
    pub(crate) link: Link,
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) answer: Arc<InitializeResponse>,
    pub(crate) born: Instant,
    spec: Arc<AgentSpec>,
    stderr: VecDeque<u8>,
    last_heard: Instant,
}

/// What an agent's shim has to tell.
pub(crate) enum Report<'a> {
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Heartbeat {
        busy: bool,
    },
    /// The agent cannot go on.
    Gone(Error),
}

impl Agent {
    /// See [`Sandboxes::start`].
    pub(crate) async fn start(
        sandboxes: &Arc<Sandboxes>,
        spec: &Arc<AgentSpec>,
        folder: Option<Folder>,
        held: impl Send + Sync + 'static,
        id: SandboxId,
    ) -> Result<Self> {
        sandboxes.check_reserve()?;
        sandboxes.prepare(spec).await?;
        let born = Instant::now();
        let limit = spec.lifecycle.start_timeout;
        let started = timeout(limit, sandboxes.start(spec, folder, held, id)).await;
        let (sandbox, link) = started.map_err(|_| start_timed_out(limit))??;

        let answer = Arc::new(InitializeResponse::new(ProtocolVersion::V1));
        let mut agent = Self {
            link,
            sandbox,
            answer,
            born,
            spec: spec.clone(),
            stderr: VecDeque::new(),
            last_heard: born,
        };
        let answer = timeout(limit.saturating_sub(born.elapsed()), agent.initialize()).await;
        let answer =
            answer.unwrap_or_else(|_| Err(with_stderr(start_timed_out(limit), &agent.stderr)));
        agent.answer = Arc::new(answer.map_err(failed_to_start)?);
        agent.last_heard = Instant::now();
        Ok(agent)
    }

    async fn initialize(&mut self) -> Result<InitializeResponse> {
        self.link.send_input(&write::request(
            0,
            Method::Initialize,
            &capabilities::before_any_client(),
        ));
        let spec = self.spec.clone();
        loop {
            self.receive().await?;
            while let Some(report) = self.next_report() {
                let lines = match report {
                    Report::Stdout(lines) => lines,
                    Report::Gone(error) => return Err(error),
                    _ => continue,
                };
                let mut frames =
                    lines.split(|&byte| byte == b'\n').filter_map(|line| Frame::parse(line).ok());
                if let Some(frame) =
                    frames.find(|frame| frame.kind() == Kind::Response && frame.id() == "0")
                {
                    let answer: InitializeResponse =
                        frame.result().map_err(|error| refusal(&spec, &error))?;
                    return match answer.protocol_version {
                        ProtocolVersion::V1 => Ok(answer),
                        other => Err(Reason::AgentStartFailed
                            .because(format!("the agent speaks ACP {other}, not 1"))),
                    };
                }
            }
            self.link.acknowledge();
        }
    }

    /// Waits until [`Self::next_report`] may have something. Cancel-safe.
    pub(crate) async fn receive(&mut self) -> Result<()> {
        match self.link.receive().await {
            Ok(()) => Ok(()),
            Err(error) => Err(Box::pin(self.lost_link(error)).await),
        }
    }

    async fn lost_link(&self, error: io::Error) -> Error {
        let ending = self.sandbox.ending().await;
        let cause = match ending.out_of_memory {
            true => out_of_memory(&self.spec),
            false => Reason::AgentExited.because("the agent's sandbox stopped"),
        };
        with_stderr(cause, &self.stderr)
            .with_detail(format_args!("{error}; {}", ending.account.trim()))
    }

    pub(crate) fn next_report(&mut self) -> Option<Report<'_>> {
        Some(match self.link.next_frame()? {
            Ok(Up::Stdout(lines)) => Report::Stdout(lines),
            Ok(Up::Stderr(text)) => {
                self.stderr.extend(&text[text.len().saturating_sub(STDERR_TAIL)..]);
                self.stderr.drain(..self.stderr.len().saturating_sub(STDERR_TAIL));
                Report::Stderr(text)
            }
            Ok(Up::Heartbeat { busy }) => Report::Heartbeat { busy },
            // It may have been an answer or a question, so the conversation cannot go on.
            Ok(Up::Oversize) => Report::Gone(
                Reason::MessageTooLarge.because("the agent sent a message past the size limit"),
            ),
            Ok(Up::Exited(exit)) => {
                Report::Gone(with_stderr(exited(&self.spec, exit), &self.stderr))
            }
            Ok(Up::Failed(why)) => Report::Gone(Reason::AgentStartFailed.because(excerpt(why))),
            Ok(Up::Hello { .. }) | Err(_) => Report::Gone(
                Reason::AgentExited.because("the agent's sandbox broke the link's rules"),
            ),
        })
    }

    /// Whether [`Self::next_report`] has something, without waiting.
    pub(crate) fn has_news(&mut self) -> bool {
        matches!(self.link.receive().now_or_never(), Some(Ok(())))
    }

    /// Drops what a spare agent has said, and fails if it is no longer fit for a session.
    pub(crate) fn check(&mut self) -> Result<()> {
        if let Some(received) = self.link.receive().now_or_never() {
            received.map_err(|error| {
                Reason::AgentExited.because("the agent's sandbox stopped").with_detail(error)
            })?;
            self.last_heard = Instant::now();
        }
        while let Some(report) = self.next_report() {
            if let Report::Gone(error) = report {
                return Err(error);
            }
        }
        self.link.acknowledge();
        let limit = self.spec.lifecycle.heartbeat_timeout;
        if self.last_heard.elapsed() > limit { Err(unresponsive(limit)) } else { Ok(()) }
    }

    /// Ends its processes, and leaves the rest of the removal to the background.
    pub(crate) async fn kill(self) {
        self.link.kill().await;
    }
}

pub(crate) fn start_timed_out(limit: Duration) -> Error {
    Reason::AgentStartFailed
        .because(format!("the agent was not ready within {}", humantime::format_duration(limit)))
}

pub(crate) fn unresponsive(limit: Duration) -> Error {
    let limit = humantime::format_duration(limit);
    Reason::AgentUnresponsive.because(format!("the agent's sandbox sent no heartbeat for {limit}"))
}

/// The error for an agent that answered a step of its start with `error`.
pub(crate) fn refusal(spec: &AgentSpec, error: &crate::acp::schema::Error) -> Error {
    let said = excerpt(
        &error
            .data
            .as_ref()
            .map_or_else(|| error.message.clone(), |data| format!("{} {data}", error.message)),
    );
    Reason::AgentStartFailed.because(match error.code {
        ErrorCode::AuthRequired => format!(
            "the agent wants a login, which nobody can do in a sandbox; {}. It said: {said}",
            spec.login_remedy
        ),
        _ => format!("the agent refused to start: {said}"),
    })
}

/// An exit before an agent is ready is a failed start. Other causes keep their own reason.
pub(crate) fn failed_to_start(error: Error) -> Error {
    match error.reason {
        Reason::AgentExited => Error { reason: Reason::AgentStartFailed, ..error },
        _ => error,
    }
}

fn exited(spec: &AgentSpec, exit: Exit) -> Error {
    const SIGKILL: i32 = 9;
    let status = ExitStatus::from_raw(exit.wait_status);
    match (status.code(), status.signal()) {
        // A wrapper script passes a signal on as a code.
        (Some(137), _) | (_, Some(SIGKILL)) if exit.out_of_memory => out_of_memory(spec),
        (Some(code), _) => {
            Reason::AgentExited.because(format!("the agent exited with code {code}"))
        }
        _ => Reason::AgentExited.because(format!("the agent was ended by {status}")),
    }
}

fn out_of_memory(spec: &AgentSpec) -> Error {
    Reason::AgentOutOfMemory
        .because(format!("the agent ran out of memory; its limit is {}", spec.resources.memory))
}

fn with_stderr(mut error: Error, stderr: &VecDeque<u8>) -> Error {
    let stderr = Vec::from(stderr.clone());
    if let text @ [_, ..] = stderr.trim_ascii() {
        error.message =
            format!("{}. Its stderr ended with: {}", error.message, String::from_utf8_lossy(text));
    }
    error
}

/// As much of an agent's text as an error quotes.
pub(crate) fn excerpt(text: &str) -> String {
    text.chars().take(STDERR_TAIL).collect()
}
