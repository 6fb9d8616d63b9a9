//! Reading a request's body, within a size, a time and the tenant's budget.

use std::time::Duration;

use acpgate_runtime::{Caller, Context, Error, Reason, Share};
use http::header;
use pingora::protocols::http::ServerSession;
use tokio::time::{Instant, timeout_at};

use super::Edge;

/// How long one message may take to arrive, while it holds a share of the budget.
pub(crate) const MESSAGE_TIMEOUT: Duration = Duration::from_secs(300);
/// A body has `headers_timeout`, and a second more for each this many bytes of it that have come.
const SLOWEST_RATE: u32 = 16 * 1024;
const MAX_SMALL: usize = 256 * 1024;

pub(super) async fn read_message(
    edge: &Edge,
    http: &mut ServerSession,
    caller: &Caller,
) -> Result<(Vec<u8>, Share), Error> {
    let limits = edge.runtime.limits();
    read(edge, http, caller, limits.max_read(), || limits.message_too_large()).await
}

/// For JSON that may come from a file, so a byte order mark is taken off.
pub(super) async fn read_small(
    edge: &Edge,
    http: &mut ServerSession,
    caller: &Caller,
) -> Result<(Vec<u8>, Share), Error> {
    let too_large =
        || Reason::MessageTooLarge.because("this request's body may take up to 256 KiB");
    let (body, share) = read(edge, http, caller, MAX_SMALL, too_large).await?;
    Ok((body.strip_prefix("\u{feff}".as_bytes()).map(Vec::from).unwrap_or(body), share))
}

async fn read(
    edge: &Edge,
    http: &mut ServerSession,
    caller: &Caller,
    limit: usize,
    too_large: impl Fn() -> Error,
) -> Result<(Vec<u8>, Share), Error> {
    let check = |size: usize| if size > limit { Err(too_large()) } else { Ok(()) };
    let declared = str::from_utf8(http.get_header_bytes(header::CONTENT_LENGTH))
        .ok()
        .and_then(|length| length.parse().ok());
    check(declared.unwrap_or(0))?;

    let cut = "the body was cut short";
    if http.get_header_bytes(header::EXPECT).eq_ignore_ascii_case(b"100-continue") {
        http.write_continue_response().await.or_fail(Reason::InvalidRequest, cut)?;
    }
    let (mut body, mut share, began) = (Vec::new(), Share::default(), Instant::now());
    let (budget, patience) =
        (edge.runtime.budget(caller.owner()), edge.runtime.limits().headers_timeout);
    loop {
        let earned = Duration::from_secs(body.len() as u64) / SLOWEST_RATE;
        let piece =
            timeout_at(began + MESSAGE_TIMEOUT.min(patience + earned), http.read_request_body())
                .await;
        let piece = piece.or_fail(Reason::InvalidRequest, "the body came too slowly")?;
        let Some(piece) = piece.or_fail(Reason::InvalidRequest, cut)? else {
            // The token may have been revoked while the body came.
            return caller.check().map(|()| (body, share));
        };
        check(body.len() + piece.len())?;
        budget.grow(&mut share, body.len() + piece.len())?;
        body.extend_from_slice(&piece);
    }
}
