//! Carrying one request to a server and its answer back, both at once, with Pingora's HTTP client.

use acpgate_runtime::Reason;
use http::{Method, StatusCode, Version, header};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::v1::client::HttpSession;
use pingora::protocols::http::{HttpTask, ServerSession};
use pingora::protocols::l4::stream::Stream;

use super::IO_TIMEOUT;
use super::respond::{Refusal, cut_short};

/// `request` is sent in place of the client's head. `on_traffic` is called as pieces pass.
pub(super) async fn exchange(
    http: &mut ServerSession,
    request: RequestHeader,
    stream: Stream,
    adjust: impl Fn(&mut ResponseHeader) -> pingora::Result<()>,
    on_traffic: impl Fn(),
) -> pingora::Result<()> {
    let mut server = HttpSession::new(Box::new(stream));
    server.write_timeout = Some(IO_TIMEOUT);
    // A socket, or a stream of events, may be silent for long.
    http.set_read_timeout(None);
    let carried = async {
        begin(http, &mut server, request).await?;
        carry(http, &mut server, adjust, on_traffic).await
    };
    match carried.await {
        Err(error)
            if http.response_written().is_none_or(|head| head.status == StatusCode::CONTINUE) =>
        {
            let error = Reason::Unreachable
                .because("the server behind the gateway gave no answer")
                .with_detail(error);
            Refusal::from(error).into_response().send(http).await
        }
        outcome => outcome,
    }
}

async fn begin(
    http: &mut ServerSession,
    server: &mut HttpSession,
    mut request: RequestHeader,
) -> pingora::Result<()> {
    // HTTP/2 needs no header to have a body.
    if http.is_http2()
        && !http.is_body_empty()
        && !request.headers.contains_key(header::CONTENT_LENGTH)
    {
        request.insert_header(header::TRANSFER_ENCODING, "chunked")?;
    }
    if request.remove_header(&header::EXPECT).is_some() {
        http.write_continue_response().await?;
    }
    request.insert_header(
        header::CONNECTION,
        if http.is_upgrade_req() { "upgrade" } else { "close" },
    )?;
    server.write_request_header(request.into()).await.map(drop)
}

async fn carry(
    http: &mut ServerSession,
    server: &mut HttpSession,
    adjust: impl Fn(&mut ResponseHeader) -> pingora::Result<()>,
    on_traffic: impl Fn(),
) -> pingora::Result<()> {
    // A server may answer, and close, without reading all that is sent to it.
    let (mut is_sent, mut is_listening) = (http.is_body_done(), true);
    loop {
        on_traffic();
        tokio::select! {
            task = server.read_response_task() => {
                let (mut task, was_upgraded) = (task?, http.was_upgraded());
                if let HttpTask::Header(head, is_last) = &mut task {
                    if head.status == StatusCode::SWITCHING_PROTOCOLS && !server.was_upgraded() {
                        return Err(cut_short());
                    }
                    adjust(head)?;
                    frame(head, *is_last, http.req_header())?;
                }
                if http.response_duplex_vec(vec![task]).await? {
                    return Ok(());
                } else if http.was_upgraded() && !was_upgraded {
                    server.maybe_upgrade_body_writer();
                    is_sent = false;
                }
            }
            piece = http.read_body_or_idle(is_sent), if is_listening => {
                let piece = piece?;
                is_sent = piece.is_none() || http.is_body_done();
                if let Some(piece) = piece.filter(|piece| !piece.is_empty()) {
                    is_listening = server.write_body(&piece).await.is_ok();
                }
                if is_sent && http.was_upgraded() {
                    return Err(cut_short());
                } else if is_sent {
                    server.finish_body().await.ok();
                }
            }
        }
    }
}

/// Makes a head say where its body ends, as its client understands that.
fn frame(head: &mut ResponseHeader, is_last: bool, request: &RequestHeader) -> pingora::Result<()> {
    head.set_version(Version::HTTP_11);
    if head.status.is_informational() {
        return Ok(());
    }
    head.remove_header(&header::CONNECTION);
    head.remove_header(&header::TRANSFER_ENCODING);
    let has_body = ![StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status)
        && request.method != Method::HEAD;
    if has_body
        && !is_last
        && !head.headers.contains_key(header::CONTENT_LENGTH)
        && request.version == Version::HTTP_11
    {
        head.insert_header(header::TRANSFER_ENCODING, "chunked")?;
    }
    Ok(())
}
