//! Whole responses, and errors as RFC 9457 problems.

use acpgate_runtime::{Error, Reason};
use bytes::Bytes;
use http::{HeaderName, Method, StatusCode, Version, header};
use pingora::http::ResponseHeader;
use pingora::protocols::http::{HttpTask, ServerSession};
use schemars::JsonSchema;
use serde::Serialize;

/// Repeats a problem's detail, since WebSocket clients seldom show the body of a refusal.
pub(crate) const ERROR: HeaderName = HeaderName::from_static("acpgate-error");

pub(super) const PROBLEM: &str = "application/problem+json";
pub(super) const EVENT_STREAM: &str = "text/event-stream";
pub(super) const KEEPALIVE: &[u8] = b": keepalive\n\n";

pub(super) struct Response {
    status: StatusCode,
    headers: Vec<(HeaderName, String)>,
    body: Bytes,
}

impl Response {
    pub(super) fn empty(status: StatusCode) -> Self {
        Self { status, headers: Vec::new(), body: Bytes::new() }
    }

    pub(super) fn text(body: impl Into<Bytes>) -> Self {
        Self::empty(StatusCode::OK).body("text/plain; charset=utf-8", body)
    }

    pub(super) fn json(status: StatusCode, body: &impl Serialize) -> Self {
        Self::empty(status)
            .body("application/json", to_json(body))
            .header(header::CACHE_CONTROL, "no-store")
    }

    /// The head of one whose body is written as it comes.
    pub(super) fn stream(content_type: &str) -> Self {
        Self::empty(StatusCode::OK)
            .body(content_type, "")
            .header(header::CACHE_CONTROL, "no-cache, no-store, no-transform")
            .header(HeaderName::from_static("x-accel-buffering"), "no")
    }

    pub(super) fn body(self, content_type: &str, body: impl Into<Bytes>) -> Self {
        Self { body: body.into(), ..self }
            .header(header::CONTENT_TYPE, content_type)
            .header(header::X_CONTENT_TYPE_OPTIONS, "nosniff")
    }

    pub(super) fn header(mut self, name: HeaderName, value: impl ToString) -> Self {
        self.headers.push((name, value.to_string()));
        self
    }

    /// The head alone, for a response whose body is a stream.
    pub(super) fn head(&self) -> pingora::Result<Box<ResponseHeader>> {
        let mut head = ResponseHeader::build(self.status, Some(self.headers.len() + 3))?;
        self.headers.iter().try_for_each(|(name, value)| head.insert_header(name, value))?;
        Ok(head.into())
    }

    pub(super) async fn send_head(self, http: &mut ServerSession) -> pingora::Result<()> {
        let mut head = self.head()?;
        if http.req_header().version == Version::HTTP_11 {
            head.insert_header(header::TRANSFER_ENCODING, "chunked")?;
        }
        http.write_response_header(head).await
    }

    pub(super) async fn send(self, http: &mut ServerSession) -> pingora::Result<()> {
        let mut head = self.head()?;
        if self.status != StatusCode::NO_CONTENT {
            head.set_content_length(self.body.len())?;
        }
        let has_body = !self.body.is_empty() && http.req_header().method != Method::HEAD;
        let mut parts = vec![HttpTask::Header(head, !has_body)];
        parts.extend(has_body.then_some(HttpTask::Body(Some(self.body), true)));
        http.response_duplex_vec(parts).await.map(drop)
    }
}

fn to_json(body: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(body).expect("its keys are strings")
}

/// Ends a response in a way that leaves its connection unusable.
pub(super) fn cut_short() -> Box<pingora::Error> {
    pingora::Error::new_down(pingora::ErrorType::ConnectionClosed)
}

/// As RFC 9457 has it.
#[derive(Serialize, JsonSchema)]
pub(super) struct Problem<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    title: &'a str,
    status: u16,
    detail: &'a str,
    reason: Reason,
}

/// An error, with the status to report it under.
pub(super) struct Refusal {
    status: StatusCode,
    error: Error,
    /// The methods that the path does have.
    allowed: Option<String>,
}

impl Refusal {
    pub(super) fn new(status: StatusCode, error: Error) -> Self {
        Self { status, error, allowed: None }
    }

    pub(super) fn wrong_method(allowed: String) -> Self {
        let error = Reason::InvalidRequest.because(format!("use {allowed}"));
        Self { status: StatusCode::METHOD_NOT_ALLOWED, error, allowed: Some(allowed) }
    }

    pub(super) fn into_response(self) -> Response {
        let Self { status, error, allowed } = self;
        if status.is_server_error() {
            tracing::warn!(status = status.as_u16(), reason = ?error.reason, %error, "refused a request");
        } else {
            tracing::debug!(status = status.as_u16(), reason = ?error.reason, %error, "refused a request");
        }
        let title = status.canonical_reason().unwrap_or_default();
        let problem = Problem {
            kind: "about:blank",
            title,
            status: status.as_u16(),
            detail: &error.message,
            reason: error.reason,
        };
        // Proxies refuse a long header.
        let shown =
            error.message.chars().take(512).map(|c| if c.is_ascii_graphic() { c } else { ' ' });
        let response = Response::empty(status)
            .body(PROBLEM, to_json(&problem))
            .header(ERROR, String::from_iter(shown).trim());
        match (status, error.retry_after) {
            (StatusCode::UNAUTHORIZED, _) => response.header(header::WWW_AUTHENTICATE, "Bearer"),
            (StatusCode::METHOD_NOT_ALLOWED, _) => {
                response.header(header::ALLOW, allowed.unwrap_or_default())
            }
            (_, Some(wait)) => response.header(header::RETRY_AFTER, wait.as_secs_f64().ceil()),
            _ => response,
        }
    }
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::new(status_of(error.reason), error)
    }
}

pub(crate) fn status_of(reason: Reason) -> StatusCode {
    match reason {
        Reason::ParseError | Reason::InvalidRequest | Reason::InvalidParams => {
            StatusCode::BAD_REQUEST
        }
        Reason::Unauthorized => StatusCode::UNAUTHORIZED,
        Reason::Forbidden => StatusCode::FORBIDDEN,
        Reason::NotFound
        | Reason::AgentNotFound
        | Reason::ConnectionNotFound
        | Reason::SessionNotFound => StatusCode::NOT_FOUND,
        Reason::MessageTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Reason::QuotaExceeded => StatusCode::TOO_MANY_REQUESTS,
        Reason::AtCapacity | Reason::ShuttingDown => StatusCode::SERVICE_UNAVAILABLE,
        Reason::SetupFailed => StatusCode::UNPROCESSABLE_ENTITY,
        Reason::RequestCancelled | Reason::ContextLost => StatusCode::CONFLICT,
        Reason::Unreachable
        | Reason::AgentStartFailed
        | Reason::AgentExited
        | Reason::AgentIncompatible
        | Reason::AgentOutOfMemory
        | Reason::AgentUnresponsive => StatusCode::BAD_GATEWAY,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
