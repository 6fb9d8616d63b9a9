//! Reading a request's body, within a size, a time and the tenant's budget.

use std::time::Duration;

use acpgate_runtime::{Caller, Context, Error, Reason, Share};
use bytes::Bytes;
use bytesize::ByteSize;
use http::header;
use pingora::protocols::http::ServerSession;
use tokio::time::{Instant, timeout};

use super::Edge;

/// How long one message may take to arrive, while it holds a share of the budget.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(300);
/// A body has `headers_timeout`, and a second more for each this many bytes of it that have come.
const SLOWEST_RATE: u32 = 16 * 1024;
const MAX_SMALL: ByteSize = ByteSize::kib(256);
const TOO_SLOW: &str = "the body came too slowly";

/// A body, piece by piece.
pub(super) struct Reader<'a> {
    http: &'a mut ServerSession,
    limit: ByteSize,
    received: u64,
    /// Only time that is spent waiting for the client counts against it.
    patience: Duration,
    /// The client waits to be told to send it.
    is_held_back: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(
        edge: &Edge,
        http: &'a mut ServerSession,
        limit: ByteSize,
    ) -> Result<Self, Error> {
        let declared = str::from_utf8(http.get_header_bytes(header::CONTENT_LENGTH))
            .ok()
            .and_then(|length| length.parse().ok());
        let is_held_back =
            http.get_header_bytes(header::EXPECT).eq_ignore_ascii_case(b"100-continue");
        let reader = Self {
            http,
            limit,
            received: 0,
            patience: edge.runtime.limits().headers_timeout,
            is_held_back,
        };
        reader.check(declared.unwrap_or(0)).map(|()| reader)
    }

    pub(super) async fn next(&mut self) -> Result<Option<Bytes>, Error> {
        let cut = "the body was cut short";
        if std::mem::take(&mut self.is_held_back) {
            self.http.write_continue_response().await.or_fail(Reason::InvalidRequest, cut)?;
        }
        let began = Instant::now();
        let piece = timeout(self.patience, self.http.read_request_body()).await;
        let piece = piece
            .or_fail(Reason::InvalidRequest, TOO_SLOW)?
            .or_fail(Reason::InvalidRequest, cut)?;
        let size = piece.as_ref().map_or(0, Bytes::len) as u64;
        self.patience = self.patience.saturating_sub(began.elapsed())
            + Duration::from_secs(size) / SLOWEST_RATE;
        self.received += size;
        self.check(self.received).map(|()| piece)
    }

    fn check(&self, size: u64) -> Result<(), Error> {
        let too_large = || {
            Reason::MessageTooLarge
                .because(format!("this request's body may take up to {}", self.limit))
        };
        if size > self.limit.as_u64() { Err(too_large()) } else { Ok(()) }
    }
}

pub(super) async fn read_message(
    edge: &Edge,
    http: &mut ServerSession,
    caller: &Caller,
) -> Result<(Vec<u8>, Share), Error> {
    let limits = edge.runtime.limits();
    read_whole(edge, http, caller, ByteSize(limits.max_read() as u64)).await.map_err(|error| {
        match error.reason {
            Reason::MessageTooLarge => limits.message_too_large(),
            _ => error,
        }
    })
}

pub(super) async fn read_small(
    edge: &Edge,
    http: &mut ServerSession,
    caller: &Caller,
) -> Result<(Vec<u8>, Share), Error> {
    let (body, share) = read_whole(edge, http, caller, MAX_SMALL).await?;
    Ok((without_bom(&body).into(), share))
}

/// For JSON that may come from a file.
pub(super) fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

async fn read_whole(
    edge: &Edge,
    http: &mut ServerSession,
    caller: &Caller,
    limit: ByteSize,
) -> Result<(Vec<u8>, Share), Error> {
    let (mut reader, budget) =
        (Reader::new(edge, http, limit)?, edge.runtime.budget(caller.owner()));
    let (mut body, mut share, began) = (Vec::new(), Share::default(), Instant::now());
    while let Some(piece) = reader.next().await? {
        reader.patience = reader.patience.min(MESSAGE_TIMEOUT.saturating_sub(began.elapsed()));
        budget.grow(&mut share, body.len() + piece.len())?;
        body.extend_from_slice(&piece);
    }
    // The token may have been revoked while the body came.
    caller.check().map(|()| (body, share))
}
