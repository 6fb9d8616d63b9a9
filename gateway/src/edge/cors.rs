//! Which web pages may call the gateway.

use acpgate_runtime::{Error, Reason};
use http::{HeaderValue, Method, StatusCode, header};
use pingora::http::RequestHeader;

use super::respond::Response;

const REQUEST_HEADERS: &str = "authorization, content-type, acp-connection-id, acp-session-id, last-event-id, idempotency-key";
const RESPONSE_HEADERS: &str = "acp-connection-id, acpgate-error, retry-after";

/// The origin of a page that has called from elsewhere, and may.
#[derive(Clone, Default)]
pub(super) struct Cors(Option<HeaderValue>);

impl Cors {
    /// A browser applies no rule of its own to a WebSocket, so another page is refused here.
    pub(super) fn check(request: &RequestHeader, allowed: &[String]) -> Result<Self, Error> {
        let Some(origin) = request.headers.get(header::ORIGIN) else { return Ok(Self(None)) };
        let text = origin.to_str().unwrap_or_default();
        let host = super::head::host(request);
        if allowed.iter().any(|known| known == text) {
            Ok(Self(Some(origin.clone())))
        } else if text.split_once("://").is_some_and(|(_, place)| Some(place) == host) {
            Ok(Self(None))
        } else {
            Err(Reason::Forbidden.because("this origin is not in auth.allowed_origins"))
        }
    }

    pub(super) fn preflight(&self, request: &RequestHeader) -> Option<Response> {
        (self.0.is_some() && request.method == Method::OPTIONS).then(|| {
            Response::empty(StatusCode::NO_CONTENT)
                .header(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, PUT, DELETE")
                .header(header::ACCESS_CONTROL_ALLOW_HEADERS, REQUEST_HEADERS)
                .header(header::ACCESS_CONTROL_MAX_AGE, 600)
        })
    }

    pub(super) fn open(&self, response: Response) -> Response {
        let Some(origin) = self.0.as_ref().and_then(|origin| origin.to_str().ok()) else {
            return response;
        };
        response
            .header(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin)
            .header(header::ACCESS_CONTROL_EXPOSE_HEADERS, RESPONSE_HEADERS)
            .header(header::VARY, "origin")
    }
}
