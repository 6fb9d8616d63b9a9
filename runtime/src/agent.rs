//! An agent in its sandbox: starting it, and saying why it died.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use crate::acp::schema::ErrorCode;
use agent_client_protocol::schema::ProtocolVersion;
use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};

use crate::acp::schema::InitializeResponse;
use crate::acp::{Frame, Kind, Method, capabilities, write};
use crate::id::SandboxId;
use crate::link::Link;
use crate::link::wire::Up;
use crate::sandbox::{Files, Sandbox, Sandboxes};
use crate::settings::AgentSpec;
use crate::tail::{Tail, excerpt};
use crate::{Error, Reason, Result};

/// How much of what an agent prints before it has a session is kept for that session's log.
const PRELUDE: usize = 16 * 1024;
/// A failure this soon after a kill for lack of memory is put down to that kill.
pub(crate) const OUT_OF_MEMORY_ECHO: Duration = Duration::from_secs(10);

/// An agent that has answered `initialize`. Dropping it removes its sandbox.
pub(crate) struct Agent {
    pub(crate) link: Link,
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) answer: Arc<InitializeResponse>,
    pub(crate) born: Instant,
    pub(crate) spec: Arc<AgentSpec>,
    /// Its stderr and its noise, while it has no session.
    pub(crate) prelude: Tail<PRELUDE>,
    ran_out_of_memory: Option<Instant>,
    last_heard: Instant,
}

/// What an agent's shim has to tell.
pub(crate) enum Report<'a> {
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    Heartbeat {
        busy: bool,
    },
    /// One of its processes was killed for lack of memory.
    OutOfMemory,
    /// The agent cannot go on.
    Gone(Error),
}

impl Agent {
    /// See [`Sandboxes::start`].
    pub(crate) async fn start(
        sandboxes: &Arc<Sandboxes>,
        spec: &Arc<AgentSpec>,
        files: Option<Files>,
        held: impl Send + Sync + 'static,
        id: SandboxId,
    ) -> Result<Self> {
        sandboxes.check_reserve()?;
        sandboxes.prepare(spec).await?;
        let (began, limit) = (Instant::now(), spec.lifecycle.start_timeout);
        // Scheduling a pod and fetching a snapshot have limits of their own.
        let is_timed = !sandboxes.are_remote() && !matches!(files, Some(Files::Saved(_)));
        let started = timeout(
            if is_timed { limit } else { Duration::MAX },
            sandboxes.start(spec, files, held, id),
        )
        .await;
        let born = if is_timed { began } else { Instant::now() };
        let mut agent = Self::new(started.map_err(|_| start_timed_out(limit))??, spec, born);
        let answer = timeout(limit.saturating_sub(born.elapsed()), agent.initialize()).await;
        let answer = answer.unwrap_or_else(|_| Err(start_timed_out(limit)));
        agent.answer =
            Arc::new(answer.map_err(|error| agent.prelude.explain(failed_to_start(error)))?);
        agent.last_heard = Instant::now();
        Ok(agent)
    }

    /// An agent that has yet to be initialized, or that an earlier gateway has set up.
    pub(crate) fn new(
        (sandbox, link): (Arc<Sandbox>, Link),
        spec: &Arc<AgentSpec>,
        born: Instant,
    ) -> Self {
        Self {
            link,
            sandbox,
            answer: Arc::new(InitializeResponse::new(ProtocolVersion::V1)),
            born,
            spec: spec.clone(),
            prelude: Tail::default(),
            ran_out_of_memory: None,
            last_heard: born,
        }
    }

    /// Sends a request to an agent that serves no session, and waits for the result.
    pub(crate) async fn call<T: DeserializeOwned>(
        &mut self,
        method: Method,
        params: &impl Serialize,
    ) -> Result<T> {
        self.link.send_input(&write::request(0, method, params));
        loop {
            self.receive().await?;
            if let Some(response) = self.read_alone()? {
                return response.result().map_err(|error| refusal(&self.spec, &error));
            }
        }
    }

    async fn initialize(&mut self) -> Result<InitializeResponse> {
        let answer: InitializeResponse =
            self.call(Method::Initialize, &capabilities::before_any_client()).await?;
        match answer.protocol_version {
            ProtocolVersion::V1 => Ok(answer),
            other => {
                Err(Reason::AgentStartFailed
                    .because(format!("the agent speaks ACP {other}, not 1")))
            }
        }
    }

    /// Reads what has come from an agent that has no session, and refuses whatever it asks. Returns
    /// its response, if any.
    fn read_alone(&mut self) -> Result<Option<Frame>> {
        let (mut prelude, mut response) = (std::mem::take(&mut self.prelude), None);
        let (mut outcome, mut refusals) = (Ok(()), Vec::new());
        while outcome.is_ok()
            && let Some(report) = self.next_report()
        {
            match report {
                Report::Stdout(lines) => {
                    for line in lines.split_inclusive(|&byte| byte == b'\n') {
                        match Frame::parse(line) {
                            Ok(frame) if frame.kind() == Kind::Response && frame.id() == "0" => {
                                response = Some(frame.into_owned());
                            }
                            Ok(frame) if matches!(frame.kind(), Kind::Request(_)) => {
                                let refusal = Reason::Forbidden.because("nobody is there to ask");
                                refusals.push(write::error_response(frame.id(), &refusal));
                            }
                            Ok(_) => {}
                            Err(_) => prelude.push(line),
                        }
                    }
                }
                Report::Stderr(text) => prelude.push(text),
                Report::Gone(error) => outcome = Err(error),
                Report::Heartbeat { .. } | Report::OutOfMemory => {}
            }
        }
        self.prelude = prelude;
        refusals.iter().for_each(|line| self.link.send_input(line));
        self.link.acknowledge();
        outcome.map(|()| response)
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
            false => ending.clone().into_error(),
        };
        cause.with_detail(format_args!("{error}; {}", ending.account.trim()))
    }

    pub(crate) fn next_report(&mut self) -> Option<Report<'_>> {
        Some(match self.link.next_frame()? {
            Ok(Up::Stdout(lines)) => Report::Stdout(lines),
            Ok(Up::Stderr(text)) => Report::Stderr(text),
            Ok(Up::Heartbeat { busy }) => Report::Heartbeat { busy },
            Ok(Up::Took(_)) => Report::Heartbeat { busy: false },
            Ok(Up::OutOfMemory) => {
                self.ran_out_of_memory = Some(Instant::now());
                Report::OutOfMemory
            }
            // It may have been an answer or a question, so the conversation cannot go on.
            Ok(Up::Oversize) => Report::Gone(
                Reason::MessageTooLarge.because("the agent sent a message past the size limit"),
            ),
            Ok(Up::Exited(status)) => {
                let lacked_memory =
                    self.ran_out_of_memory.is_some_and(|at| at.elapsed() < OUT_OF_MEMORY_ECHO);
                Report::Gone(exited(&self.spec, ExitStatus::from_raw(status), lacked_memory))
            }
            Ok(Up::Failed(why)) => Report::Gone(Reason::AgentStartFailed.because(excerpt(why))),
            Ok(Up::Hello { .. } | Up::Connected) | Err(_) => Report::Gone(
                Reason::AgentExited.because("the agent's sandbox broke the link's rules"),
            ),
        })
    }

    /// Whether [`Self::next_report`] has something, without waiting.
    pub(crate) fn has_news(&mut self) -> bool {
        matches!(self.link.receive().now_or_never(), Some(Ok(())))
    }

    /// Reads what a spare agent has said, and fails if it is no longer fit for a session.
    pub(crate) fn check(&mut self) -> Result<()> {
        if let Some(received) = self.link.receive().now_or_never() {
            received.map_err(|error| {
                Reason::AgentExited.because("the agent's sandbox stopped").with_detail(error)
            })?;
            self.last_heard = Instant::now();
        }
        self.read_alone().map_err(|error| self.prelude.explain(error))?;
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

fn exited(spec: &AgentSpec, status: ExitStatus, lacked_memory: bool) -> Error {
    let ending = match status.code() {
        Some(code) => format!("exited with code {code}"),
        None => format!("was ended by {status}"),
    };
    if lacked_memory && !status.success() {
        let error = out_of_memory(spec);
        return error.reason.because(format!("{}. It {ending}", error.message));
    }
    Reason::AgentExited.because(format!("the agent {ending}"))
}

pub(crate) fn out_of_memory(spec: &AgentSpec) -> Error {
    Reason::AgentOutOfMemory
        .because(format!("the agent ran out of memory; its limit is {}", spec.resources.memory))
}
