//! ACP over Streamable HTTP: messages come in POSTs, and go out on SSE streams.

mod connections;
mod events;
mod sent;

use acpgate_runtime::{Frame, Invalid, Reason, SessionId, error_response};
use http::{HeaderName, StatusCode, header};
use pingora::protocols::http::ServerSession;

pub(super) use connections::Connections;
pub(super) use events::Events;

use super::respond::{EVENT_STREAM, Refusal, Response};
use super::{Edge, Outcome, body};
use crate::auth::Principal;

pub(super) const CONNECTION_ID: HeaderName = HeaderName::from_static("acp-connection-id");
const SESSION_ID: HeaderName = HeaderName::from_static("acp-session-id");
const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");
const JSON: &str = "application/json";

pub(super) async fn post(
    edge: &Edge,
    http: &mut ServerSession,
    principal: Principal,
    agent: &str,
) -> Result<Response, Refusal> {
    let content_type = http
        .get_header_bytes(header::CONTENT_TYPE)
        .split(|&byte| byte == b';')
        .next()
        .unwrap_or_default();
    if !content_type.trim_ascii().eq_ignore_ascii_case(JSON.as_bytes()) {
        let error = Reason::InvalidRequest.because("the Content-Type must be application/json");
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, error));
    }
    let named = edge.connections.find(http, &principal, agent);
    if let (Err(error), Some(_)) = (&named, http.get_header(CONNECTION_ID)) {
        return Err(error.clone().into());
    }
    let (body, _share) = body::read_message(edge, http, &principal.caller).await?;

    let rpc = |status, line| Response::empty(status).body(JSON, line);
    let refuse = |Invalid { id, error }| rpc(StatusCode::BAD_REQUEST, error_response(&id, &error));
    Ok(match (Frame::parse(&body), named) {
        (Err(invalid), _) => refuse(invalid),
        // Whatever else goes wrong is said on a stream: some clients give up on any other status.
        (Ok(frame), Ok(named)) => {
            named.connection.receive(Ok(frame)).await;
            Response::empty(StatusCode::ACCEPTED)
        }
        (Ok(frame), Err(_)) if frame.is_initialize() => {
            let connection = edge.runtime.connect(principal.caller, agent)?;
            connection.initialize(&frame).await.map_or_else(refuse, |answer| {
                // In a cluster it names its node, so that any other can pass its requests on.
                let node = edge.runtime.node().map(|node| format!(".{node}")).unwrap_or_default();
                rpc(StatusCode::OK, answer)
                    .header(CONNECTION_ID, format!("{}{node}", edge.connections.insert(connection)))
            })
        }
        (Ok(_), Err(error)) => return Err(error.into()),
    })
}

pub(super) fn delete(
    edge: &Edge,
    http: &ServerSession,
    principal: &Principal,
    agent: &str,
) -> Result<Response, Refusal> {
    edge.connections.remove(&*edge.connections.find(http, principal, agent)?);
    Ok(Response::empty(StatusCode::ACCEPTED))
}

pub(super) async fn get(
    edge: &Edge,
    http: &mut ServerSession,
    principal: Principal,
    agent: &str,
) -> Result<Outcome, Refusal> {
    let named = edge.connections.find(http, &principal, agent)?;
    let accepts = |value: &http::HeaderValue| {
        value.to_str().is_ok_and(|value| value.to_ascii_lowercase().contains(EVENT_STREAM))
    };
    if !http.req_header().headers.get_all(header::ACCEPT).iter().any(accepts) {
        return Err(Refusal::new(
            StatusCode::NOT_ACCEPTABLE,
            Reason::InvalidRequest.because("Accept must include text/event-stream"),
        ));
    }
    // Clients open a session's stream before they load it, so any id gets one. It carries only what
    // is due to this connection, and an unknown session is refused in the response to the load.
    let session = http.get_header(SESSION_ID).map(|id| {
        id.to_str().ok().and_then(|id| id.parse().ok()).unwrap_or_else(SessionId::random)
    });

    let last = http.get_header(LAST_EVENT_ID).filter(|id| !id.is_empty()).map(|id| {
        let id = id.to_str().ok().and_then(|id| id.parse().ok());
        id.ok_or_else(|| Reason::InvalidRequest.because("Last-Event-ID is not the id of an event"))
    });
    let (last, stream) = (last.transpose()?, named.open(session, edge.runtime.limits().requests)?);
    Ok(Outcome::Events(Events::resume(stream, last, principal).await?.into()))
}
