//! The model route: Pingora proxies an agent's inference calls, and adds the real key.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use acpgate_runtime::{Context, Error, ModelCall, Reason, Runtime, Share};
use async_trait::async_trait;
use bytes::{Bytes, BytesMut};
use http::header;
use pingora::http::{RequestHeader, ResponseHeader};
use pingora::upstreams::peer::HttpPeer;
use pingora::{ErrorSource, ErrorType};
use pingora_proxy::{FailToProxy, ProxyHttp, Session};
use serde_json::json;
use url::Position;

use super::Route;
use crate::edge::{MESSAGE_TIMEOUT, status_of};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A model that does not stream can think for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// Pingora can send a body of this size after it has been read ahead.
const READ_AHEAD: usize = 64 * 1024;
/// How often a streaming call tells its session that the sandbox is in use.
const PROGRESS_EVERY: Duration = Duration::from_secs(1);

pub(super) struct ModelProxy {
    /// By the name of their agent.
    routes: HashMap<String, Arc<Route>>,
    runtime: Arc<Runtime>,
}

/// One admitted call.
pub(super) struct Call {
    route: Arc<Route>,
    place: ModelCall,
    target: String,
    /// The body so far. None of it goes on until all of it has been inspected.
    body: BytesMut,
    share: Share,
    is_inspected: bool,
    /// The provider's addresses that have not failed, the next to try last.
    addresses: Vec<SocketAddr>,
    began: Instant,
    reported: Instant,
    /// For the session's log and its client.
    failure: Option<String>,
}

impl ModelProxy {
    pub(super) fn new(routes: HashMap<String, Route>, runtime: Arc<Runtime>) -> Self {
        Self {
            routes: routes.into_iter().map(|(agent, route)| (agent, route.into())).collect(),
            runtime,
        }
    }

    fn admit(&self, session: &Session) -> Result<Call, Error> {
        let found = super::origin(session)
            .and_then(|origin| Some((origin, self.routes.get(&origin.agent)?)));
        let (origin, route) =
            found.ok_or_else(|| Reason::Forbidden.because("this agent has no model route"))?;
        Ok(Call {
            target: route.target(session.req_header())?,
            place: origin.begin_model_call()?,
            route: route.clone(),
            body: BytesMut::new(),
            share: Share::default(),
            is_inspected: false,
            addresses: Vec::new(),
            began: Instant::now(),
            reported: Instant::now(),
            failure: None,
        })
    }

    /// Takes a piece of the body. Returns all of it at its end, if it may go on.
    fn gather(&self, call: &mut Call, piece: Option<Bytes>, is_last: bool) -> Result<Bytes, Error> {
        call.body.extend_from_slice(&piece.unwrap_or_default());
        if call.body.len() > self.runtime.limits().max_message() {
            return Err(self.runtime.limits().message_too_large());
        }
        if call.began.elapsed() > MESSAGE_TIMEOUT {
            return Err(Reason::InvalidRequest.because("the request's body took too long"));
        }
        call.place.budget.grow(&mut call.share, call.body.len())?;
        if !is_last {
            return Ok(Bytes::new());
        }
        call.route.rules.check(&call.body)?;
        Ok(std::mem::take(&mut call.body).freeze())
    }
}

#[async_trait]
impl ProxyHttp for ModelProxy {
    type CTX = Option<Call>;

    fn new_ctx(&self) -> Self::CTX {
        None
    }

    async fn request_filter(
        &self,
        session: &mut Session,
        call: &mut Self::CTX,
    ) -> pingora::Result<bool> {
        let call = call.insert(self.admit(session).map_err(refusal)?);
        if session.get_header_bytes(header::EXPECT).eq_ignore_ascii_case(b"100-continue") {
            session.write_continue_response().await?;
        }
        // A small body is inspected before the provider is dialled, and can be sent again.
        let length = session
            .get_header(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        if length.is_some_and(|length| length <= READ_AHEAD) {
            session.enable_retry_buffering();
            while let Some(piece) = session.read_request_body().await? {
                self.gather(call, Some(piece), false).map_err(refusal)?;
            }
            self.gather(call, None, true).map_err(refusal)?;
            call.is_inspected = true;
        }

        let url = &call.route.base_url;
        let authority = format!(
            "{}:{}",
            &url[Position::BeforeHost..Position::AfterHost],
            url.port_or_known_default().unwrap_or(443)
        );
        let found = tokio::net::lookup_host(authority)
            .await
            .or_fail(Reason::ModelUnreachable, "the provider's name was not found");
        call.addresses = found.map_err(refusal)?.collect();
        call.addresses.reverse();
        Ok(false)
    }

    async fn upstream_peer(
        &self,
        _: &mut Session,
        call: &mut Self::CTX,
    ) -> pingora::Result<Box<HttpPeer>> {
        let call = admitted(call);
        let address = call
            .addresses
            .last()
            .ok_or_else(|| pingora::Error::new_up(ErrorType::ConnectNoRoute))?;
        let url = &call.route.base_url;
        let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let mut peer = HttpPeer::new(address, url.scheme() == "https", name.into());
        peer.options.total_connection_timeout = Some(CONNECT_TIMEOUT);
        peer.options.read_timeout = Some(SILENCE_TIMEOUT);
        peer.options.write_timeout = Some(SILENCE_TIMEOUT);
        peer.options.idle_timeout = Some(IDLE_TIMEOUT);
        Ok(peer.into())
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        call: &mut Self::CTX,
        mut error: Box<pingora::Error>,
    ) -> Box<pingora::Error> {
        let addresses = &mut admitted(call).addresses;
        addresses.pop();
        error.set_retry(!addresses.is_empty());
        error
    }

    /// A pooled connection may have been closed by the provider before it got the request.
    fn error_while_proxy(
        &self,
        _: &HttpPeer,
        _: &mut Session,
        mut error: Box<pingora::Error>,
        call: &mut Self::CTX,
        was_pooled: bool,
    ) -> Box<pingora::Error> {
        error.retry.decide_reuse(was_pooled);
        if !admitted(call).is_inspected {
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
        let call = admitted(call);
        call.route.rewrite(request, &call.target)
    }

    async fn request_body_filter(
        &self,
        _: &mut Session,
        piece: &mut Option<Bytes>,
        is_last: bool,
        call: &mut Self::CTX,
    ) -> pingora::Result<()> {
        let call = admitted(call);
        if !call.is_inspected {
            *piece = Some(self.gather(call, piece.take(), is_last).map_err(refusal)?);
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
        call.share = Share::default();
        call.failure = (response.status.as_u16() >= 300)
            .then(|| format!("the provider answered {}", response.status));
        // A cookie belongs to the key's account, not to this session.
        response.remove_header(&header::SET_COOKIE);
        Ok(())
    }

    fn response_body_filter(
        &self,
        _: &mut Session,
        _: &mut Option<Bytes>,
        _: bool,
        call: &mut Self::CTX,
    ) -> pingora::Result<Option<Duration>> {
        let call = admitted(call);
        if call.reported.elapsed() >= PROGRESS_EVERY {
            call.reported = Instant::now();
            call.place.progress();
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
            None => Reason::ModelUnreachable.because(format!(
                "the provider cannot be reached ({})",
                failure.root_etype().as_str()
            )),
        };
        if let Some(call) = call {
            call.failure = Some(error.message.clone());
        }
        let status = status_of(error.reason).as_u16();
        if session.response_written().is_none() {
            report(session, status, &error).await.ok();
        }
        FailToProxy { error_code: status, can_reuse_downstream: false }
    }

    async fn logging(
        &self,
        session: &mut Session,
        _: Option<&pingora::Error>,
        call: &mut Self::CTX,
    ) {
        let Some(Call { place, failure, .. }) = call.take() else { return };
        if let (Some(failure), Some(origin)) = (&failure, super::origin(session)) {
            tracing::warn!(agent = origin.agent, sandbox = %origin.sandbox, failure, "a model call failed");
        }
        place.end(failure);
    }
}

fn admitted(call: &mut Option<Call>) -> &mut Call {
    call.as_mut().expect("the later phases run only for an admitted call")
}

fn refusal(error: Error) -> Box<pingora::Error> {
    pingora::Error::because(ErrorType::InternalError, "refused", error)
}

/// Answers in the shape that the providers' clients read a message from.
async fn report(session: &mut Session, status: u16, error: &Error) -> pingora::Result<()> {
    let body = json!({ "type": "error", "error": { "type": error.reason, "message": format!("acpgate: {}", error.message) } }).to_string();
    let mut head = ResponseHeader::build(status, None)?;
    head.insert_header(header::CONTENT_TYPE, "application/json")?;
    head.set_content_length(body.len())?;
    session.write_error_response(head, body.into()).await
}
