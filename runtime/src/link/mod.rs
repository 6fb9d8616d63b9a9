//! The gateway's end of the link to a shim. Nothing that arrives on it is trusted.

pub(crate) mod errand;
mod listener;
pub(crate) mod wire;

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::ops::RangeFrom;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::time::timeout;

pub(crate) use listener::{Arrival, Latest, Listener};
use wire::{Down, Timing, Up};

use crate::budget::{Budget, Share};
use crate::store::Recovery;

/// How much is asked of the stream at once.
const READ: usize = 120 * 1024;
/// Acknowledging less than this would wake the shim for little gain.
const ACK_EVERY: u64 = 32 * 1024;
/// Inputs are stored until the shim confirms them, which it does long before there are this many.
const MAX_UNCONFIRMED: u64 = 65_536;
/// How long a shim has to end its processes when told to.
const KILL_WAIT: Duration = Duration::from_secs(1);

pub(crate) trait Stream: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Stream for T {}

/// The control stream of one sandbox. It holds no buffer while it is quiet.
pub(crate) struct Link {
    stream: Box<dyn Stream>,
    received: BytesMut,
    /// How much of `received` has been handed out by [`Self::next_frame`].
    taken: usize,
    unsent: VecDeque<Bytes>,
    /// How much output has been handed out.
    offset: u64,
    acknowledged: u64,
    /// The number of the last input.
    inputs: u64,
    /// The shim has said that it took the inputs up to this one, and nobody has asked since.
    inputs_taken: Option<u64>,
    confirmed: u64,
    max_frame: usize,
    pub(crate) budget: Budget,
    share: Share,
}

impl Link {
    pub(crate) fn new(stream: impl Stream + 'static, max_line: usize, budget: Budget) -> Self {
        Self {
            stream: Box::new(stream),
            received: BytesMut::new(),
            taken: 0,
            unsent: VecDeque::new(),
            offset: 0,
            acknowledged: 0,
            inputs: 0,
            inputs_taken: None,
            confirmed: 0,
            max_frame: wire::HEADER + max_line + wire::READ_SIZE,
            budget,
            share: Share::default(),
        }
    }

    /// Goes on where an earlier gateway's link ended. `shim` is where the shim says that it stands:
    /// the number of its last input, and the offset that it last had acknowledged.
    pub(crate) fn resume(&mut self, stored: &Recovery, shim: (u64, u64), timing: Timing) {
        // Numbers that no honest shim reaches must not overflow.
        let (inputs, offset) = (shim.0.min(1 << 60), shim.1.min(1 << 60));
        // Output that changed nothing was acknowledged without being stored.
        self.offset = stored.link_offset.max(offset);
        (self.acknowledged, self.inputs, self.confirmed) = (self.offset, inputs, inputs);
        self.inputs_taken = Some(inputs);
        self.send(&Down::Resume { offset: self.offset, timing });
        for (number, line) in stored.inputs.iter().filter(|(number, _)| *number > inputs) {
            self.inputs = *number;
            self.send(&Down::Input { number: *number, line });
        }
    }

    /// Queues a frame. It is written during [`Self::receive`].
    pub(crate) fn send(&mut self, frame: &Down) {
        let mut bytes = Vec::new();
        frame.encode(&mut bytes);
        self.unsent.push_back(bytes.into());
    }

    pub(crate) fn send_input(&mut self, line: &[u8]) {
        self.inputs += 1;
        self.send(&Down::Input { number: self.inputs, line });
    }

    /// The numbers that the coming inputs will get.
    pub(crate) fn next_inputs(&self) -> RangeFrom<u64> {
        self.inputs + 1..
    }

    /// How far the shim has taken its inputs, if that has changed since the last call.
    pub(crate) fn inputs_taken(&mut self) -> Option<u64> {
        self.inputs_taken.take()
    }

    pub(crate) fn offset(&self) -> u64 {
        self.offset
    }

    /// Says that all output handed out so far is stored.
    pub(crate) fn acknowledge(&mut self) {
        self.discard_taken();
        if self.offset - self.acknowledged >= ACK_EVERY {
            self.acknowledged = self.offset;
            self.send(&Down::Ack(self.offset));
        }
    }

    /// Writes what is queued, and waits until [`Self::next_frame`] has something. It also returns
    /// each second that it waits for the budget, since that silence is not the shim's. Cancel-safe.
    pub(crate) async fn receive(&mut self) -> io::Result<()> {
        self.discard_taken();
        if self.unsent.iter().map(Bytes::len).sum::<usize>() > 4 * self.max_frame
            || self.inputs - self.confirmed > MAX_UNCONFIRMED
        {
            return Err(io::Error::other("the shim does not read its link"));
        }
        loop {
            let size = wire::frame_size(&self.received).unwrap_or(wire::HEADER);
            if size > self.max_frame {
                return Err(io::Error::other("the shim sent a frame past the limit"));
            } else if size <= self.received.len() {
                return Ok(());
            }
            if self.budget.grow(&mut self.share, size).is_err() {
                // A cancel or an answer must not wait for the budget too.
                poll_fn(|cx| Poll::Ready(_ = self.poll_flush(cx))).await;
                let wait = self.budget.wait_to_grow(&mut self.share, size);
                if timeout(Duration::from_secs(1), wait).await.is_err() {
                    return Ok(());
                }
            }
            poll_fn(|cx| self.poll_exchange(cx, size)).await?;
        }
    }

    fn poll_exchange(&mut self, cx: &mut Context, frame_size: usize) -> Poll<io::Result<()>> {
        // A failed write shows in the read too, after the shim's last words.
        let _ = self.poll_flush(cx);
        self.received.reserve(frame_size.max(READ).saturating_sub(self.received.len()));
        let read = pin!(self.stream.read_buf(&mut self.received)).poll(cx);
        if self.received.is_empty() {
            self.received = BytesMut::new();
        }
        Poll::Ready(match ready!(read)? {
            0 => Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the link closed")),
            _ => Ok(()),
        })
    }

    fn poll_flush(&mut self, cx: &mut Context) -> Poll<io::Result<()>> {
        while let Some(bytes) = self.unsent.front_mut() {
            let count = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
            bytes.advance(count);
            self.unsent.pop_front_if(|bytes| bytes.is_empty());
        }
        Poll::Ready(Ok(()))
    }

    /// The next whole frame that has been received.
    pub(crate) fn next_frame(&mut self) -> Option<io::Result<Up<'_>>> {
        let rest = &self.received[self.taken..];
        let bytes = rest.get(..wire::frame_size(rest)?)?;
        self.taken += bytes.len();
        let frame =
            Up::decode(bytes).ok_or_else(|| io::Error::other("the shim sent an unknown frame"));
        if frame.as_ref().is_ok_and(Up::is_output) {
            self.offset += bytes.len() as u64;
        }
        if let Ok(Up::Took(inputs)) = frame
            && inputs.min(self.inputs) > self.confirmed
        {
            self.confirmed = inputs.min(self.inputs);
            self.inputs_taken = Some(self.confirmed);
        }
        Some(frame)
    }

    fn discard_taken(&mut self) {
        if self.taken > 0 {
            self.received = BytesMut::from(&self.received[self.taken..]);
            self.taken = 0;
            self.share = Share::default();
        }
    }

    /// Has the shim do nothing but run errands, from this offset on.
    pub(crate) async fn hold(&mut self, offset: u64, timing: Timing) -> io::Result<()> {
        self.send(&Down::Resume { offset, timing });
        poll_fn(|cx| self.poll_flush(cx)).await
    }

    /// Has the shim end every process, and waits briefly for that. The backend makes sure of it.
    pub(crate) async fn kill(self) {
        self.end(Down::Kill).await;
    }

    pub(crate) async fn end(mut self, order: Down<'_>) {
        self.send(&order);
        let closed = async {
            while self.receive().await.is_ok() {
                while self.next_frame().is_some() {}
            }
        };
        timeout(KILL_WAIT, closed).await.ok();
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncWriteExt, duplex};

    use super::*;
    use crate::settings::Limits;

    #[tokio::test]
    async fn frames_come_out_whole_however_the_bytes_arrive() {
        let frames = [Up::Stdout(b"one\n"), Up::Heartbeat { busy: true }, Up::Failed("why")];
        let mut bytes = Vec::new();
        frames.iter().for_each(|frame| frame.encode(&mut bytes));
        let (near, mut far) = duplex(3);
        tokio::spawn(async move { far.write_all(&bytes).await });

        let mut link = Link::new(near, 100, Budget::new(&Limits::default()));
        for frame in frames {
            link.receive().await.unwrap();
            assert_eq!(link.next_frame().unwrap().unwrap(), frame);
        }
        assert_eq!(link.offset(), 9 + 16, "a heartbeat is not output");
        assert!(link.receive().await.is_err());
    }

    #[tokio::test]
    async fn a_frame_past_the_limit_is_refused_by_its_header() {
        let (near, mut far) = duplex(64);
        far.write_all(b"O\xff\xff\xff\xff").await.unwrap();
        let error =
            Link::new(near, 100, Budget::new(&Limits::default())).receive().await.unwrap_err();
        assert!(error.to_string().contains("past the limit"));
    }
}
