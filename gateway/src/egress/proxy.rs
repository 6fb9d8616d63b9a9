//! Pingora's part: a sandbox's plain HTTP requests, each proxied once it has been admitted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use acpgate_runtime::settings::Limits;
use acpgate_runtime::{Error, Occupancy, Reason};
use async_trait::async_trait;
use bytes::Bytes;
use http::{StatusCode, header};
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::protocols::http::ServerSession;
use pingora::server::configuration::ServerConf;
use pingora::upstreams::peer::HttpPeer;
use pingora::{ErrorSource, ErrorType};
use pingora_proxy::{FailToProxy, HttpProxy, ProxyHttp, Session, http_proxy};
use serde_json::json;

use super::Outbound;
use super::admit::Passage;
use crate::config::Live;
use crate::edge::status_of;

/// How often traffic tells its session that the sandbox is in use.
pub(super) const PROGRESS_EVERY: Duration = Duration::from_secs(1);
/// How many of a host's addresses, or stale connections to it, one request tries.
const MAX_TRIES: usize = 4;
/// Pingora can send a body of this size after it has been read ahead.
const READ_AHEAD: usize = 64 * 1024;

pub(super) struct Proxy {
    live: Live,
    limits: Limits,
}

/// One request that has been admitted.
pub(super) struct Call {
    origin: Arc<Occupancy>,
    to: Passage,
    is_inspected: bool,
    reported: Instant,
    failure: Option<String>,
}

pub(super) fn build(outbound: &Outbound, live: Live) -> Arc<HttpProxy<Proxy>> {
    let conf = ServerConf {
        max_retries: MAX_TRIES,
        ca_file: outbound.roots_file(),
        ..ServerConf::default()
    };
    Arc::new(http_proxy(
        &Arc::new(conf),
        Proxy { limits: live.load().limits.clone(), live: live.clone() },
    ))
}

#[async_trait]
impl ProxyHttp for Proxy {
    type CTX = Option<Call>;

    fn new_ctx(&self) -> Self::CTX {
        None
    }

    async fn request_filter(
        &self,
        session: &mut Session,
        call: &mut Self::CTX,
    ) -> pingora::Result<bool> {
        let origin = origin(session).clone();
        origin.until_leased().await;
        let rules = self.live.load().egress.clone();
        let to = rules.passage(&origin, session.req_header()).await.map_err(refusal)?;
        origin.note_activity();
        let call = call.insert(Call {
            origin,
            to,
            is_inspected: false,
            reported: Instant::now(),
            failure: None,
        });
        if session.get_header_bytes(header::EXPECT).eq_ignore_ascii_case(b"100-continue") {
            session.write_continue_response().await?;
        }
        // A small body is inspected before the provider is dialled, and can be sent again.
        let length = session
            .get_header(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        if let Some(inference) =
            call.to.inference.as_mut().filter(|_| length.is_some_and(|length| length <= READ_AHEAD))
        {
            session.enable_retry_buffering();
            while let Some(piece) = session.read_request_body().await? {
                inference.gather(Some(piece), false, &self.limits).map_err(refusal)?;
            }
            inference.gather(None, true, &self.limits).map_err(refusal)?;
            call.is_inspected = true;
        }
        Ok(false)
    }

    async fn upstream_peer(
        &self,
        _: &mut Session,
        call: &mut Self::CTX,
    ) -> pingora::Result<Box<HttpPeer>> {
        let Passage { way, url, .. } = &admitted(call).to;
        way.peer(url).map(Box::new).ok_or_else(|| pingora::Error::new_up(ErrorType::ConnectNoRoute))
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        call: &mut Self::CTX,
        mut error: Box<pingora::Error>,
    ) -> Box<pingora::Error> {
        let addresses = &mut admitted(call).to.way.addresses;
        addresses.pop();
        error.set_retry(!addresses.is_empty());
        error
    }

    /// A pooled connection may have been closed by the server before it got the request.
    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        session: &mut Session,
        mut error: Box<pingora::Error>,
        call: &mut Self::CTX,
        was_pooled: bool,
    ) -> Box<pingora::Error> {
        error.retry.decide_reuse(was_pooled);
        if !admitted(call).is_inspected
            && (!session.req_header().method.is_idempotent() || session.retry_buffer_truncated())
        {
            error.set_retry(false);
        }
        error
    }

    async fn upstream_request_filter(
        &self,
        _: &mut Session,
        request: &mut RequestHeader,
        call: &mut Self::CTX,
    ) -> pingora::Result<()> {
        request.clone_from(&admitted(call).to.request);
        Ok(())
    }

    async fn request_body_filter(
        &self,
        _: &mut Session,
        piece: &mut Option<Bytes>,
        is_last: bool,
        call: &mut Self::CTX,
    ) -> pingora::Result<()> {
        let call = admitted(call);
        call.note_progress();
        if let Some(inference) = &mut call.to.inference {
            if !call.is_inspected {
                *piece =
                    Some(inference.gather(piece.take(), is_last, &self.limits).map_err(refusal)?);
            }
            inference.may_cost = is_last;
        }
        Ok(())
    }

    async fn response_filter(
        &self,
        _: &mut Session,
        response: &mut ResponseHeader,
        call: &mut Self::CTX,
    ) -> pingora::Result<()> {
        let call = admitted(call);
        if let Some(inference) = &mut call.to.inference {
            inference.on_head(response);
            call.failure = (response.status.as_u16() >= 300)
                .then(|| format!("the provider answered {}", response.status));
        }
        if call.to.is_named {
            // A cookie belongs to the secret's account, and the refusal of a secret may quote it.
            response.remove_header(&header::SET_COOKIE);
            if response.status == StatusCode::UNAUTHORIZED {
                let host = call.to.url.host_str().unwrap_or_default();
                return Err(refusal(Reason::Unauthorized.because(format!(
                    "{host} answered 401, so its key or credential is missing or wrong"
                ))));
            }
        }
        Ok(())
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        piece: &mut Option<Bytes>,
        _: bool,
        call: &mut Self::CTX,
    ) -> pingora::Result<Option<Duration>> {
        let call = admitted(call);
        call.note_progress();
        if let Some((inference, piece)) = call.to.inference.as_mut().zip(piece.as_ref()) {
            inference.on_body(piece);
        }
        Ok(None)
    }

    async fn fail_to_proxy(
        &self,
        session: &mut Session,
        failure: &pingora::Error,
        call: &mut Self::CTX,
    ) -> FailToProxy {
        let error = match failure.root_cause().downcast_ref::<Error>() {
            Some(error) => error.clone(),
            // The agent has hung up, as it does on a cancel.
            None if *failure.esource() == ErrorSource::Downstream => {
                return FailToProxy { error_code: 0, can_reuse_downstream: false };
            }
            None => {
                let host =
                    call.as_ref().and_then(|call| call.to.url.host_str()).unwrap_or_default();
                Reason::Unreachable.because(format!(
                    "{host} cannot be reached ({})",
                    failure.root_etype().as_str()
                ))
            }
        };
        let is_answered =
            session.response_written().is_some_and(|head| !head.status.is_informational());
        match call {
            Some(Call { to: Passage { inference: Some(inference), .. }, failure, .. }) => {
                inference.may_cost &= is_answered;
                *failure = Some(error.message.clone());
            }
            _ => origin(session).log(format!("a request was refused: {}", error.message)),
        }
        if !is_answered {
            report(session.as_downstream_mut(), &error).await.ok();
        }
        FailToProxy { error_code: status_of(error.reason).as_u16(), can_reuse_downstream: false }
    }

    async fn logging(&self, _: &mut Session, _: Option<&pingora::Error>, call: &mut Self::CTX) {
        let Some(Call { to: Passage { inference: Some(inference), .. }, failure, origin, .. }) =
            call.take()
        else {
            return;
        };
        if let Some(failure) = &failure {
            tracing::warn!(agent = origin.agent, sandbox = %origin.sandbox, failure, "a model call failed");
        }
        inference.report(failure);
    }
}

impl Call {
    fn note_progress(&mut self) {
        if self.reported.elapsed() >= PROGRESS_EVERY {
            self.reported = Instant::now();
            self.origin.note_activity();
        }
    }
}

/// The sandbox that a request came from.
fn origin(session: &Session) -> &Arc<Occupancy> {
    let found = || session.digest()?.proxy_digest.as_ref()?.user_data.as_ref()?.downcast_ref();
    found().expect("each connection is given its sandbox")
}

fn admitted(call: &mut Option<Call>) -> &mut Call {
    call.as_mut().expect("the later phases run only for an admitted call")
}

fn refusal(error: Error) -> Box<pingora::Error> {
    pingora::Error::because(ErrorType::InternalError, "refused", error)
}

/// Answers in the shape that the providers' clients read a message from.
pub(super) async fn report(http: &mut ServerSession, error: &Error) -> pingora::Result<()> {
    let body = json!({ "type": "error", "error": { "type": error.reason, "message": format!("acpgate: {}", error.message) } }).to_string();
    let mut head = ResponseHeader::build(status_of(error.reason), None)?;
    head.insert_header(header::CONTENT_TYPE, "application/json")?;
    if let Some(wait) = error.retry_after {
        head.insert_header(header::RETRY_AFTER, wait.as_secs_f64().ceil().to_string())?;
    }
    head.set_content_length(body.len())?;
    http.write_error_response(head, body.into()).await
}
