//! One run of `acpgate workspace` in a sandbox, between a request's body and its response.

use std::time::Duration;

use acpgate_runtime::{Access, Error, Output, Printed, Process, Reason, Result, Visit};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::Call;
use super::input::{Client, Upload};
use super::output::{Media, Streamed};
use crate::terminal::inert_line;
use crate::workspace::{INVALID, IS_FOLDER, MISSING, TOO_LARGE};

const PATIENCE: Duration = Duration::from_secs(10 * 60);
/// The kernel takes little more in one word.
const MAX_COMMAND: usize = 100 * 1024;
const MAX_COMPLAINT: usize = 4 * 1024;

pub(super) fn check_words(words: &[&str]) -> Result<()> {
    let is_passable = !words.is_empty()
        && words.iter().map(|word| word.len() + 1).sum::<usize>() <= MAX_COMMAND
        && !words.concat().contains('\0');
    is_passable.then_some(()).ok_or_else(|| {
        Reason::InvalidParams.because("a command or a path takes 1 byte to 100 KiB, with no NUL")
    })
}

pub(super) struct Job {
    pub(super) visit: Visit,
    process: Process,
    ending: Ending,
}

#[derive(Default)]
struct Ending {
    complaint: Vec<u8>,
    status: Option<u8>,
}

impl Job {
    pub(super) async fn start(visit: Visit, words: &[&str]) -> Result<Self> {
        check_words(words)?;
        let process = visit.run_own(&[&["workspace"], words].concat()).await?;
        Ok(Self { visit, process, ending: Ending::default() })
    }

    /// The next piece of its output, or nothing once it has ended well.
    pub(super) async fn next(&mut self) -> Result<Option<Bytes>> {
        timeout(PATIENCE, self.ending.next_piece(&mut self.process.output))
            .await
            .map_err(|_| silent())?
    }

    pub(super) fn found_a_folder(&self) -> bool {
        self.ending.status == Some(IS_FOLDER)
    }

    /// Passes `body` to it, and returns the first piece of its output.
    pub(super) async fn feed(
        &mut self,
        call: Call<'_>,
        mut body: Option<Upload<'_>>,
    ) -> Result<Option<Bytes>> {
        let Process { input, output, .. } = &mut self.process;
        let feeding = async {
            // If it takes no more, its output says why.
            while let Some(Upload(body)) = &mut body
                && let Some(piece) = body.next().await?
                && input.write(&piece).await.is_ok()
            {}
            input.end().await;
            sleep(PATIENCE).await;
            Err(silent())
        };
        tokio::select! {
            first = self.ending.next_piece(output) => first,
            failed = feeding => failed,
            cut = call.until_cut() => Err(cut),
        }
    }

    /// A failure that comes before any output still gets its status.
    pub(super) async fn stream<M: Media>(
        mut self,
        call: Call<'_>,
        client: Client<'_>,
    ) -> Result<Streamed<M>> {
        let first = client.wait_for(call, Access::View, self.next()).await?;
        Ok(self.stream_after(first))
    }

    pub(super) fn stream_after<M: Media>(self, first: Option<Bytes>) -> Streamed<M> {
        let rest = stream::try_unfold(self, async |mut job| {
            Ok(job.next().await?.map(|piece| (piece, job)))
        });
        Streamed::new(stream::iter(first.map(Ok)).chain(rest).boxed())
    }
}

impl Ending {
    async fn next_piece(&mut self, output: &mut Output) -> Result<Option<Bytes>> {
        loop {
            match self.status {
                Some(0) => return Ok(None),
                Some(code) => return Err(failure(code, &self.complaint)),
                None => {}
            }
            match output.next().await? {
                Printed::Stdout(piece) => return Ok(Some(piece)),
                Printed::Stderr(text) => {
                    self.complaint.extend(text.iter().take(MAX_COMPLAINT - self.complaint.len()))
                }
                Printed::Exited(code) => self.status = Some(code as u8),
            }
        }
    }
}

fn silent() -> Error {
    Reason::AgentUnresponsive.because("the work in the sandbox gave no answer in 10 minutes")
}

fn failure(code: u8, complaint: &[u8]) -> Error {
    let said = inert_line(String::from_utf8_lossy(complaint).trim());
    match code {
        INVALID | IS_FOLDER => Reason::InvalidParams.because(said),
        MISSING => Reason::NotFound.because(said),
        TOO_LARGE => Reason::MessageTooLarge.because(said),
        _ => Reason::AgentExited
            .because(format!("the work in the sandbox ended with code {code}. {said}").trim_end()),
    }
}
