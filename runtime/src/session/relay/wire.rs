//! What a relay and an owner say to each other. A message is a line of JSON, and then a body.

use std::io;
use std::sync::Arc;

use bytes::BufMut;
use futures_util::{SinkExt, StreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{ReadHalf, WriteHalf};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use crate::acp::{Frame, write};
use crate::journal::{Head, Span};
use crate::ledger::Line;
use crate::session::{Errand, Grant, Request, Snapshot, Ticket};
use crate::{Bearer, NodeStream, Owner, Result};

/// The relay first says which session it means.
#[derive(Deserialize, Serialize)]
pub(super) enum Ask {
    Request {
        bearer: Bearer,
        origin: u64,
        ticket: Ticket,
        request: Request,
    },
    /// With whose doing it is.
    Nudge(Owner, Nudge),
    Look,
    Errand(Errand, Option<Line>),
}

#[derive(Deserialize, Serialize)]
pub(super) enum Nudge {
    Cancel,
    Withdraw(Ticket),
    Notify(Frame),
    Answer { question: u64, frame: Frame, subject: Arc<str> },
}

#[derive(Deserialize, Serialize)]
pub(super) enum Tell {
    /// This node owns the session.
    Welcome,
    /// The body has its entries.
    Page {
        first: u64,
        head: Head,
    },
    Span(Span),
    /// The body is the response.
    Response(Ticket),
    Seen(Option<Box<Snapshot>>),
    Done(Result<()>),
    Grants(Vec<Grant>),
    Expelled,
    Erased,
}

/// The owner reads while it writes, or two large messages could wait for each other.
pub(super) struct Wire {
    pub(super) reader: Reader,
    pub(super) writer: Writer,
}

pub(super) struct Reader(FramedRead<ReadHalf<NodeStream>, LengthDelimitedCodec>);

pub(super) struct Writer(FramedWrite<WriteHalf<NodeStream>, LengthDelimitedCodec>);

impl Wire {
    pub(super) fn new(stream: NodeStream) -> Self {
        let ((reading, writing), mut frames) =
            (tokio::io::split(stream), LengthDelimitedCodec::builder());
        frames.max_frame_length(u32::MAX as usize);
        Self { reader: Reader(frames.new_read(reading)), writer: Writer(frames.new_write(writing)) }
    }

    /// Closing over unread input would reset the connection, and lose what was sent last.
    pub(super) async fn close(&mut self) {
        SinkExt::<bytes::Bytes>::close(&mut self.writer.0).await.ok();
        while let Some(Ok(_)) = self.reader.0.next().await {}
    }
}

impl Writer {
    /// Queues a message, for the next [`Self::flush`].
    pub(super) async fn feed(&mut self, message: &impl Serialize, body: &[u8]) -> io::Result<()> {
        let mut frame = write::json(message);
        frame.put_u8(b'\n');
        frame.put_slice(body);
        self.0.feed(bytes::Bytes::from(frame)).await
    }

    pub(super) async fn flush(&mut self) -> io::Result<()> {
        SinkExt::<bytes::Bytes>::flush(&mut self.0).await
    }

    pub(super) async fn send(&mut self, message: &impl Serialize, body: &[u8]) -> io::Result<()> {
        self.feed(message, body).await?;
        self.flush().await
    }
}

impl Reader {
    /// Cancel-safe.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<(T, Vec<u8>)> {
        let frame = self.0.next().await.ok_or(io::ErrorKind::UnexpectedEof)??;
        let end = memchr::memchr(b'\n', &frame).ok_or(io::ErrorKind::InvalidData)?;
        Ok((serde_json::from_slice(&frame[..end])?, frame[end + 1..].into()))
    }
}
