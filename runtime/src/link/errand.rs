//! Commands and ports inside a sandbox, each on a stream of its own.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use super::listener::read_short_frame;
use super::wire::{HEADER, Order, READ_SIZE, Up};
use super::{Arrival, Latest};
use crate::tail::{Tail, excerpt};
use crate::{Context, Error, Reason, Result};

const OPEN_TIMEOUT: Duration = Duration::from_secs(10);
const LOST: &str = "the sandbox stopped, or has too many processes";

/// The stream that a shim keeps ready for the next order.
#[derive(Default)]
pub(crate) struct Standby(pub(crate) Latest);

/// A command that runs. Dropping it kills the command, unless that has ended.
pub struct Process {
    pub input: Input,
    pub output: Output,
    _place: OwnedSemaphorePermit,
}

pub struct Input(OwnedWriteHalf);

pub struct Output(FramedRead<OwnedReadHalf, LengthDelimitedCodec>);

pub enum Printed {
    Stdout(Bytes),
    Stderr(Bytes),
    /// As a shell would give it.
    Exited(i32),
}

/// The ends of what a command has printed.
#[derive(Default)]
pub struct Transcript {
    pub(crate) stdout: Tail<MAX_KEPT>,
    pub(crate) stderr: Tail<MAX_KEPT>,
}

const MAX_KEPT: usize = 1024 * 1024;

/// A connection to a port inside a sandbox.
pub struct Port {
    pub stream: UnixStream,
    /// Hold this as long as the stream.
    pub place: OwnedSemaphorePermit,
}

impl Standby {
    async fn order(&self, order: &Order<'_>) -> Result<Arrival> {
        let taken = timeout(OPEN_TIMEOUT, self.0.take()).await;
        let mut arrival = taken
            .map_err(|_| Error::at_capacity("the sandbox has too many connections and commands"))?;
        send(&mut arrival.stream, order).await.map(|()| arrival)
    }

    pub(crate) async fn run(&self, command: Vec<&str>, is_bare: bool) -> Result<Process> {
        let Arrival { stream, place, .. } = self.order(&Order::Run { command, is_bare }).await?;
        let (reading, writing) = stream.into_split();
        let mut frames = LengthDelimitedCodec::builder();
        frames
            .little_endian()
            .length_field_offset(1)
            .num_skip(0)
            .length_adjustment(HEADER as isize)
            .max_frame_length(2 * READ_SIZE);
        Ok(Process {
            input: Input(writing),
            output: Output(frames.new_read(reading)),
            _place: place,
        })
    }

    pub(crate) async fn dial(&self, port: u16) -> Result<Port> {
        let Arrival { mut stream, place, .. } = self.order(&Order::Dial(port)).await?;
        let answer =
            timeout(OPEN_TIMEOUT, read_short_frame(&mut stream)).await.ok().and_then(Result::ok);
        match answer.as_deref().and_then(Up::decode) {
            Some(Up::Connected) => Ok(Port { stream, place }),
            _ => Err(Reason::Unreachable
                .because(format!("nothing listens on port {port} of the sandbox"))),
        }
    }
}

impl Input {
    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(READ_SIZE) {
            send(&mut self.0, &Order::Input(piece)).await?;
        }
        Ok(())
    }

    /// A command that has ended already needs no telling.
    pub async fn end(&mut self) {
        send(&mut self.0, &Order::Input(&[])).await.ok();
    }
}

impl Output {
    /// Cancel-safe.
    pub async fn next(&mut self) -> Result<Printed> {
        loop {
            let frame = self.0.next().await.and_then(Result::ok);
            let frame = frame.ok_or_else(|| Reason::AgentExited.because(LOST))?.freeze();
            return match Up::decode(&frame) {
                Some(Up::Stdout([]) | Up::Stderr([])) => continue,
                Some(Up::Stdout(_)) => Ok(Printed::Stdout(frame.slice(HEADER..))),
                Some(Up::Stderr(_)) => Ok(Printed::Stderr(frame.slice(HEADER..))),
                Some(Up::Exited(status)) => {
                    let status = ExitStatus::from_raw(status);
                    Ok(Printed::Exited(status.code().unwrap_or(128 + status.signal().unwrap_or(0))))
                }
                Some(Up::Failed(why)) => Err(Reason::InvalidParams.because(excerpt(why))),
                _ => Err(Reason::AgentExited.because("the sandbox broke the link's rules")),
            };
        }
    }

    /// Reads to the end, and returns the status.
    pub async fn finish(&mut self, transcript: &mut Transcript) -> Result<i32> {
        loop {
            match self.next().await? {
                Printed::Stdout(bytes) => transcript.stdout.push(&bytes),
                Printed::Stderr(bytes) => transcript.stderr.push(&bytes),
                Printed::Exited(status) => return Ok(status),
            }
        }
    }
}

impl Transcript {
    pub const MAX_SIZE: usize = 2 * MAX_KEPT;

    /// Its stdout, its stderr, and whether the start of one is missing.
    pub fn into_texts(mut self) -> (String, String, bool) {
        let [stdout, stderr] = [self.stdout.take(), self.stderr.take()];
        let is_cut = stdout.len().max(stderr.len()) == MAX_KEPT;
        (String::from_utf8_lossy(&stdout).into(), String::from_utf8_lossy(&stderr).into(), is_cut)
    }
}

async fn send(stream: &mut (impl AsyncWriteExt + Unpin), order: &Order<'_>) -> Result<()> {
    let mut frame = Vec::new();
    order.encode(&mut frame);
    stream.write_all(&frame).await.or_fail(Reason::AgentExited, LOST)
}
