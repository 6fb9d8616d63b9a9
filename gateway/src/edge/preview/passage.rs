//! One request to a preview, carried both ways over its stream of the link by Pingora's HTTP client.

use std::sync::Arc;

use acpgate_runtime::{Occupancy, Port, Reason};
use http::{Method, StatusCode, header};
use pingora::http::RequestHeader;
use pingora::protocols::http::v1::client::HttpSession;
use pingora::protocols::http::{HttpTask, ServerSession};
use pingora::protocols::l4::stream::Stream;

use super::{Origin, headers};
use crate::auth::Principal;
use crate::edge::IO_TIMEOUT;
use crate::edge::respond::{Refusal, cut_short};

pub(in crate::edge) struct Passage {
    pub(in crate::edge) principal: Principal,
    pub(super) origin: Origin,
    pub(super) number: u16,
    pub(super) request: RequestHeader,
    pub(super) port: Port,
    pub(super) sandbox: Arc<Occupancy>,
}

impl Passage {
    pub(in crate::edge) async fn serve(
        self: Box<Self>,
        http: &mut ServerSession,
    ) -> pingora::Result<()> {
        let outcome = self.carry(http).await;
        match outcome {
            Err(error) if http.response_written().is_none() => {
                let error = Reason::Unreachable
                    .because("the server in the sandbox gave no answer")
                    .with_detail(error);
                Refusal::from(error).into_response().send(http).await
            }
            outcome => outcome,
        }
    }

    async fn carry(self, http: &mut ServerSession) -> pingora::Result<()> {
        let Self {
            origin, number, mut request, port: Port { stream, place: _place }, sandbox, ..
        } = self;
        let mut server = HttpSession::new(Box::new(Stream::from(stream)));
        server.write_timeout = Some(IO_TIMEOUT);
        // A socket, or a stream of events, may be silent for long.
        http.set_read_timeout(None);
        // HTTP/2 needs no header to have a body.
        if http.is_http2()
            && !http.is_body_empty()
            && !request.headers.contains_key(header::CONTENT_LENGTH)
        {
            request.insert_header(header::TRANSFER_ENCODING, "chunked")?;
        }
        server.write_request_header(request.into()).await?;
        let mut is_sent = http.is_body_done();
        loop {
            sandbox.note_activity();
            tokio::select! {
                task = server.read_response_task() => {
                    let mut task = task?;
                    if let HttpTask::Header(head, is_last) = &mut task {
                        headers::outward(head, &origin, number)?;
                        let has_length = [header::CONTENT_LENGTH, header::TRANSFER_ENCODING].iter().any(|name| head.headers.contains_key(name));
                        let has_body = !head.status.is_informational() && ![StatusCode::NO_CONTENT, StatusCode::NOT_MODIFIED].contains(&head.status);
                        if has_body && !has_length && !*is_last && http.req_header().method != Method::HEAD {
                            head.insert_header(header::TRANSFER_ENCODING, "chunked")?;
                        }
                    }
                    let was_upgraded = http.was_upgraded();
                    if http.response_duplex_vec(vec![task]).await? {
                        return Ok(());
                    } else if http.was_upgraded() && !was_upgraded {
                        server.maybe_upgrade_body_writer();
                        is_sent = false;
                    }
                }
                piece = http.read_body_or_idle(is_sent) => {
                    let piece = piece?;
                    is_sent = piece.is_none() || http.is_body_done();
                    if let Some(piece) = piece.filter(|piece| !piece.is_empty()) {
                        server.write_body(&piece).await?;
                    }
                    if is_sent && http.was_upgraded() {
                        return Err(cut_short());
                    } else if is_sent {
                        server.finish_body().await?;
                    }
                }
            }
        }
    }
}
