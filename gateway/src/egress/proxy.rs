//! Pingora's part: a sandbox's plain HTTP requests, each proxied once it has been admitted.

use std::sync::Arc;
use std::time::{Duration, Instant};

use acpgate_runtime::{Error, Occupancy, Purpose, Reason, Runtime};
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
use url::{Position, Url};

use super::model::Inference;
use super::outbound::{self, Way};
use super::{MODEL_PATH, Outbound, ROUTES_PATH, Rules, upstream};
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
    runtime: Arc<Runtime>,
}

/// One admitted request.
pub(super) struct Call {
    origin: Arc<Occupancy>,
    url: Url,
    way: Way,
    request: RequestHeader,
    /// It is for a service of the operator's, and may carry a secret.
    is_named: bool,
    inference: Option<Inference>,
    is_inspected: bool,
    reported: Instant,
    failure: Option<String>,
}

pub(super) fn build(
    outbound: &Outbound,
    live: Live,
    runtime: Arc<Runtime>,
) -> Arc<HttpProxy<Proxy>> {
    let conf = ServerConf {
        max_retries: MAX_TRIES,
        ca_file: outbound.roots_file(),
        ..ServerConf::default()
    };
    Arc::new(http_proxy(&Arc::new(conf), Proxy { live, runtime }))
}

/// Finds out what a request is for, and whether it may go there.
async fn admit(
    rules: &Rules,
    origin: &Arc<Occupancy>,
    from: &RequestHeader,
) -> Result<Call, Error> {
    let (agent, account, path) = (rules.of(origin)?, origin.account()?, from.uri.path());
    let forbidden = |why: &str| Reason::Forbidden.because(why);
    let absolute =
        str::from_utf8(from.raw_path()).ok().and_then(|target| target.parse::<Url>().ok());

    let (url, request, inference, checked) = if let Some(url) = absolute {
        let (host, port) = outbound::place(&url)
            .ok()
            .filter(|_| url.scheme() == "http")
            .ok_or_else(|| forbidden("use CONNECT for anything but http"))?;
        let checked = rules.admit(origin, &host, port).await?;
        let target = &url[Position::BeforePath..Position::AfterQuery];
        let request = upstream::forwarded(
            &url,
            &from.method,
            target,
            &from.headers,
            upstream::is_end_to_end,
        )?;
        (url, request, None, Some(checked))
    } else if let Some(rest) = path.strip_prefix(ROUTES_PATH) {
        let (name, rest) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let route = account.hosts().and_then(|_| {
            agent.routes.get(name).ok_or_else(|| forbidden("this agent has no such route"))
        })?;
        let request =
            route.request(from, rest, rules.own_secret(account, Purpose::Credentials, name))?;
        (route.upstream.base_url.clone(), request, None, None)
    } else {
        let route =
            agent.model.as_ref().ok_or_else(|| forbidden("this agent has no model route"))?;
        let (path, key) = (
            path.strip_prefix(MODEL_PATH).unwrap_or_default(),
            rules.own_secret(account, Purpose::ModelKeys, &origin.agent),
        );
        let (is_own, request) = (key.is_some(), route.request(from, path, key)?);
        (
            route.upstream.base_url.clone(),
            request,
            Some(Inference::begin(route.clone(), origin, path, is_own)?),
            None,
        )
    };
    let ((host, port), is_named) = (outbound::place(&url)?, checked.is_none());
    origin.note_activity();
    Ok(Call {
        origin: origin.clone(),
        way: rules.outbound.way_to(&host, port, checked).await?,
        url,
        request,
        is_named,
        inference,
        is_inspected: false,
        reported: Instant::now(),
        failure: None,
    })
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
        let rules = self.live.load().egress.clone();
        let call = call
            .insert(admit(&rules, origin(session), session.req_header()).await.map_err(refusal)?);
        if session.get_header_bytes(header::EXPECT).eq_ignore_ascii_case(b"100-continue") {
            session.write_continue_response().await?;
        }
        // A small body is inspected before the provider is dialled, and can be sent again.
        let length = session
            .get_header(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse::<usize>().ok());
        if let Some(inference) =
            call.inference.as_mut().filter(|_| length.is_some_and(|length| length <= READ_AHEAD))
        {
            session.enable_retry_buffering();
            while let Some(piece) = session.read_request_body().await? {
                inference.gather(Some(piece), false, self.runtime.limits()).map_err(refusal)?;
            }
            inference.gather(None, true, self.runtime.limits()).map_err(refusal)?;
            call.is_inspected = true;
        }
        Ok(false)
    }

    async fn upstream_peer(
        &self,
        _: &mut Session,
        call: &mut Self::CTX,
    ) -> pingora::Result<Box<HttpPeer>> {
        let Call { way, url, .. } = admitted(call);
        way.peer(url).map(Box::new).ok_or_else(|| pingora::Error::new_up(ErrorType::ConnectNoRoute))
    }

    fn fail_to_connect(
        &self,
        _: &mut Session,
        _: &HttpPeer,
        call: &mut Self::CTX,
        mut error: Box<pingora::Error>,
    ) -> Box<pingora::Error> {
        let addresses = &mut admitted(call).way.addresses;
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
        request.clone_from(&admitted(call).request);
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
        if let Some(inference) = &mut call.inference {
            if !call.is_inspected {
                *piece = Some(
                    inference
                        .gather(piece.take(), is_last, self.runtime.limits())
                        .map_err(refusal)?,
                );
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
        if let Some(inference) = &mut call.inference {
            inference.on_head(response);
            call.failure = (response.status.as_u16() >= 300)
                .then(|| format!("the provider answered {}", response.status));
        }
        if call.is_named {
            // A cookie belongs to the secret's account, and the refusal of a secret may quote it.
            response.remove_header(&header::SET_COOKIE);
            if response.status == StatusCode::UNAUTHORIZED {
                let host = call.url.host_str().unwrap_or_default();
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
        if let Some((inference, piece)) = call.inference.as_mut().zip(piece.as_ref()) {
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
                let host = call.as_ref().and_then(|call| call.url.host_str()).unwrap_or_default();
                Reason::Unreachable.because(format!(
                    "{host} cannot be reached ({})",
                    failure.root_etype().as_str()
                ))
            }
        };
        let is_answered =
            session.response_written().is_some_and(|head| !head.status.is_informational());
        match call {
            Some(Call { inference: Some(inference), failure, .. }) => {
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
        let Some(Call { inference: Some(inference), failure, origin, .. }) = call.take() else {
            return;
        };
        if let Some(failure) = &failure {
            tracing::warn!(agent = origin.agent, sandbox = %origin.sandbox, failure, "a model call failed");
        }
        inference.end(failure).await;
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
    head.set_content_length(body.len())?;
    http.write_error_response(head, body.into()).await
}
