//! Reading a request's head within the limit. Pingora would hold 1 MiB of it for any stranger.

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use acpgate_runtime::Reason;
use bytesize::ByteSize;
use http::StatusCode;
use pingora::ErrorType;
use pingora::http::RequestHeader;
use pingora::protocols::http::ServerSession;

use super::respond::Refusal;

pub(super) const TOO_LARGE: ErrorType = ErrorType::HTTPStatus(431);
/// The kernel's count includes a handshake, and the framing of TLS.
const SLACK: u64 = 16 * 1024;

/// Gives up on a head that is still not whole when the socket has received more than `limit`.
pub(super) async fn read(
    http: &mut ServerSession,
    limit: ByteSize,
    is_first: bool,
) -> pingora::Result<bool> {
    let socket =
        http.digest().and_then(|digest| digest.socket_digest.clone()).filter(|_| !http.is_http2());
    let received = || {
        socket
            .as_ref()
            .and_then(|socket| socket.tcp_info())
            .map_or(0, |info| info.tcpi_bytes_received)
    };
    let (mut reading, mut before) = (pin!(http.read_request()), is_first.then_some(0));
    poll_fn(|cx| match reading.as_mut().poll(cx) {
        Poll::Pending => {
            let now = received();
            match now.saturating_sub(*before.get_or_insert(now)) > limit.as_u64() + SLACK {
                true => Poll::Ready(Err(pingora::Error::new(TOO_LARGE))),
                false => Poll::Pending,
            }
        }
        ready => ready,
    })
    .await
}

/// With its port, if it has one.
pub(super) fn host(request: &RequestHeader) -> Option<&str> {
    request
        .uri
        .authority()
        .map(|host| host.as_str())
        .or_else(|| request.headers.get(http::header::HOST)?.to_str().ok())
}

pub(super) fn check_size(request: &RequestHeader, limit: ByteSize) -> Result<(), Refusal> {
    let size: usize =
        request.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
    if (request.raw_path().len() + size) as u64 > limit.as_u64() {
        let error = Reason::MessageTooLarge.because(format!("headers may take up to {limit}"));
        return Err(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error));
    }
    Ok(())
}
