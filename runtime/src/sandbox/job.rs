//! A program that runs to its end in a sandbox of its own.

use std::sync::Arc;

use super::{Sandbox, Sandboxes};
use crate::id::SandboxId;
use crate::link::wire::Up;
use crate::settings::AgentSpec;
use crate::tail::{Tail, excerpt};
use crate::{Context, Reason, Result};

/// Every process has ended.
pub(crate) struct Finished {
    pub(crate) sandbox: Arc<Sandbox>,
    pub(crate) is_success: bool,
    /// The end of it.
    pub(crate) stdout: String,
}

impl Sandboxes {
    /// Runs the command of `spec`. Nothing limits its time.
    pub(crate) async fn run(
        self: &Arc<Self>,
        spec: &AgentSpec,
        mut stderr: impl FnMut(&[u8]),
    ) -> Result<Finished> {
        self.prepare(spec).await?;
        let (sandbox, mut link) = self.start(spec, None, (), SandboxId::random()).await?;
        let mut stdout: Tail = Tail::default();
        loop {
            link.receive().await.or_fail(Reason::AgentStartFailed, "the sandbox stopped")?;
            while let Some(frame) = link.next_frame() {
                match frame
                    .or_fail(Reason::AgentStartFailed, "the sandbox broke the link's rules")?
                {
                    Up::Stdout(lines) => stdout.push(lines),
                    Up::Stderr(text) => stderr(text),
                    Up::OutOfMemory => stderr(b"\nit ran out of memory\n"),
                    Up::Failed(why) => return Err(Reason::AgentStartFailed.because(excerpt(why))),
                    Up::Exited(status) => {
                        for mount in
                            spec.mounts.iter().filter(|mount| mount.writable && status == 0)
                        {
                            self.backend.collect(sandbox.occupancy.sandbox, mount).await?;
                        }
                        let stdout = String::from_utf8_lossy(&stdout.take()).into();
                        return Ok(Finished { sandbox, is_success: status == 0, stdout });
                    }
                    _ => {}
                }
            }
            link.acknowledge();
        }
    }
}
