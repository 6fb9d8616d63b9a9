//! Work inside a session's sandbox, beside its agent: commands, files and ports.

use std::sync::Arc;
use std::time::Duration;

use serde_json::Value;
use tokio_util::task::AbortOnDropHandle;

use super::Runtime;
use super::sessions::audit;
use crate::link::errand::{Port, Process};
use crate::link::wire::EGRESS_PORT;
use crate::sandbox::{Signal, porter};
use crate::session::{Access, Errand, Handle, Request};
use crate::settings::AgentSpec;
use crate::{Caller, Error, Occupancy, Reason, Result};

const REMIND_EVERY: Duration = Duration::from_millis(500);

/// While it lasts, the sandbox does not count as idle.
pub struct Visit {
    caller: Caller,
    session: Handle,
    sandbox: Arc<Occupancy>,
    spec: Arc<AgentSpec>,
    /// What is in the workspace now is what the session starts from.
    pub is_at_start: bool,
    _reminding: AbortOnDropHandle<()>,
}

impl Runtime {
    /// Wakes the session if it is asleep.
    pub async fn visit(&self, caller: &Caller, session: &str, needed: Access) -> Result<Visit> {
        let session = self.find(caller, session, needed).await?;
        self.call(caller, &session, Request::Visit).await?;
        let seen = session.look().await?;
        let spec = seen.spec()?.clone();
        let sandbox = seen
            .sandbox
            .ok_or_else(|| Error::at_capacity("the session's agent is being replaced"))?;
        if needed > Access::View {
            spec.check_writable()?;
        }
        sandbox.until_leased().await;
        let reminded = sandbox.clone();
        let reminding = tokio::spawn(async move {
            loop {
                tokio::time::sleep(REMIND_EVERY).await;
                reminded.signal(Signal::Visit);
            }
        });
        let is_at_start =
            !seen.has_had_turn && seen.base_commit.is_none() && spec.workspace.is_none();
        Ok(Visit {
            caller: caller.clone(),
            session,
            sandbox,
            spec,
            is_at_start,
            _reminding: AbortOnDropHandle::new(reminding),
        })
    }

    /// Succeeds if the caller may open that port of the session's sandbox. Notes that they do.
    pub async fn admit_preview(&self, caller: &Caller, session: &str, port: u16) -> Result<()> {
        let session = self.find(caller, session, Access::Drive).await?;
        check_port(port, session.look().await?.spec()?)?;
        let line = audit(caller, &session, "session.preview", serde_json::json!({ "port": port }));
        session.run(Errand::Note { has_filled: false }, Some(line)).await
    }

    /// It wakes nobody, since the server would not come back with the agent.
    pub async fn dial(
        &self,
        caller: &Caller,
        session: &str,
        port: u16,
    ) -> Result<(Port, Arc<Occupancy>)> {
        caller.check()?;
        let seen = self.find(caller, session, Access::Drive).await?.look().await?;
        check_port(port, seen.spec()?)?;
        let sandbox = seen.sandbox.ok_or_else(|| {
            Reason::Unreachable.because("the session is asleep, so its server has stopped")
        })?;
        sandbox.until_leased().await;
        Ok((sandbox.standby.dial(port).await?, sandbox))
    }
}

fn check_port(port: u16, spec: &AgentSpec) -> Result<()> {
    match [0, EGRESS_PORT, porter::PORT, porter::READY_PORT].contains(&port)
        || spec.ports.contains(&port)
    {
        true => Err(Reason::Forbidden.because("that port is the gateway's or the agent's own")),
        false => Ok(()),
    }
}

impl Visit {
    /// In the workspace, with the agent's variables.
    pub async fn run(&self, command: Vec<&str>) -> Result<Process> {
        self.sandbox.standby.run(command, false).await
    }

    /// The gateway's own program, with these arguments.
    pub async fn run_own(&self, arguments: &[&str]) -> Result<Process> {
        self.sandbox.standby.run(self.spec.own_command(arguments), true).await
    }

    /// Whether the workspace is a folder of the host.
    pub fn is_mounted(&self) -> bool {
        self.spec.workspace.is_some()
    }

    /// Refuses if the tenant has used up its disk.
    pub fn check_room(&self) -> Result<()> {
        self.caller.tenant.check_disk(0)
    }

    /// Notes in the audit what has been done, which may have changed the files.
    pub async fn note(&self, action: &str) -> Result<()> {
        let line = audit(&self.caller, &self.session, action, Value::Null);
        self.session.run(Errand::Note { has_filled: true }, Some(line)).await
    }
}
