//! The table of routes, and the way from a request to its answer: check, authenticate, hand over.

use acpgate_runtime::{Book, Error, Purpose, Reason};
use http::{Method, StatusCode, header};
use percent_encoding::percent_decode_str;
use pingora::protocols::http::ServerSession;
use tokio::time::timeout;

use super::api::{self, Api};
use super::respond::{Refusal, Response};
use super::{Edge, Outcome, READY_TIMEOUT, streamable, websocket};
use crate::auth::Principal;

#[derive(Clone, Copy)]
pub(crate) enum Route {
    Health,
    Ready,
    Acp,
    Api(Api),
}

pub(crate) const ROUTES: &[(Method, &str, Route)] = {
    use Api::*;
    use Route::{Acp, Api as V1, Health, Ready};
    &[
        (Method::POST, "/agents/{agent}/acp", Acp),
        (Method::GET, "/agents/{agent}/acp", Acp),
        (Method::DELETE, "/agents/{agent}/acp", Acp),
        (Method::POST, "/acp", Acp),
        (Method::GET, "/acp", Acp),
        (Method::DELETE, "/acp", Acp),
        (Method::GET, "/healthz", Health),
        (Method::GET, "/readyz", Ready),
        (Method::GET, "/v1/agents", V1(Agents)),
        (Method::GET, "/v1/agents/{agent}/options", V1(Options)),
        (Method::POST, "/v1/tickets", V1(IssueTicket)),
        (Method::DELETE, "/v1/sessions/{session}", V1(DeleteSession)),
        (Method::GET, "/v1/sessions/{session}/logs", V1(Log)),
        (Method::PUT, "/v1/sessions/{session}/credentials", V1(SetCredentials)),
        (Method::GET, "/v1/sessions/{session}/shares", V1(Shares)),
        (Method::POST, "/v1/sessions/{session}/shares", V1(Share)),
        (Method::DELETE, "/v1/sessions/{session}/shares/{subject}", V1(Unshare)),
        (Method::GET, "/v1/usage", V1(Ledger(Book::Usage))),
        (Method::GET, "/v1/audit", V1(Ledger(Book::Audit))),
        (Method::GET, "/v1/tenants", V1(Tenants)),
        (Method::GET, "/v1/tenants/{tenant}", V1(Tenant)),
        (Method::PUT, "/v1/tenants/{tenant}", V1(SetTenant)),
        (Method::DELETE, "/v1/tenants/{tenant}", V1(DeleteTenant)),
        (Method::PUT, "/v1/tenants/{tenant}/model-keys/{agent}", V1(SetSecret(Purpose::ModelKeys))),
        (
            Method::DELETE,
            "/v1/tenants/{tenant}/model-keys/{agent}",
            V1(RemoveSecret(Purpose::ModelKeys)),
        ),
        (
            Method::PUT,
            "/v1/tenants/{tenant}/credentials/{route}",
            V1(SetSecret(Purpose::Credentials)),
        ),
        (
            Method::DELETE,
            "/v1/tenants/{tenant}/credentials/{route}",
            V1(RemoveSecret(Purpose::Credentials)),
        ),
        (Method::POST, "/v1/tenants/{tenant}/revocations", V1(Revoke)),
        (Method::DELETE, "/v1/tenants/{tenant}/revocations/{revocation}", V1(LiftRevocation)),
    ]
};

/// What stands in the braces of `pattern`, if `path` fits it. A route has at most two.
fn fit(pattern: &str, path: &str) -> Option<[String; 2]> {
    let (mut steps, mut names) = (path.split('/'), <[String; 2]>::default());
    let mut places = names.iter_mut();
    for wanted in pattern.split('/') {
        match steps.next()? {
            step if wanted.starts_with('{') && !step.is_empty() => {
                *places.next()? = percent_decode_str(step).decode_utf8().ok()?.into()
            }
            step if step == wanted => {}
            _ => return None,
        }
    }
    steps.next().is_none().then_some(names)
}

fn find(method: &Method, path: &str) -> Result<(Route, [String; 2]), Refusal> {
    let is_meant = |known: &Method, route: &Route| {
        known == method || (method == Method::HEAD && matches!(route, Route::Health | Route::Ready))
    };
    let mut meant = ROUTES.iter().filter(|(known, _, route)| is_meant(known, route));
    meant.find_map(|(_, pattern, route)| Some((*route, fit(pattern, path)?))).ok_or_else(|| {
        let others = ROUTES.iter().filter(|(_, pattern, _)| fit(pattern, path).is_some());
        match Vec::from_iter(others.map(|(method, ..)| method.as_str())).join(", ") {
            allowed if allowed.is_empty() => Reason::NotFound.because("no such path").into(),
            allowed => Refusal::wrong_method(allowed),
        }
    })
}

impl Edge {
    pub(super) async fn route(&self, http: &mut ServerSession) -> Result<Outcome, Refusal> {
        let (request, limit) = (http.req_header(), self.runtime.limits().headers);
        let size: usize =
            request.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
        if (request.raw_path().len() + size) as u64 > limit.as_u64() {
            let error = Reason::MessageTooLarge.because(format!("headers may take up to {limit}"));
            return Err(Refusal::new(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error));
        }
        let found = find(&request.method, request.uri.path());
        match found {
            Ok((Route::Health, _)) => return Ok(Response::text("ok\n").into()),
            Ok((Route::Ready, _)) => return Box::pin(self.ready()).await,
            _ => {}
        }

        // Nothing else is said, not even whether a path exists, before the caller is known.
        let is_socket = matches!(found, Ok((Route::Acp, _)))
            && request.method == Method::GET
            && http.is_upgrade_req();
        // Someone who has no token keeps no connection.
        let principal =
            self.authenticate(http, is_socket).await.inspect_err(|_| http.set_keepalive(None))?;
        let (route, [first, second]) = found?;
        // A message on a connection is counted there, since its refusal must come on a stream.
        if !matches!(route, Route::Acp)
            || http.req_header().method != Method::POST
            || http.get_header(streamable::CONNECTION_ID).is_none()
        {
            principal.caller.pace().await?;
        }
        if let Route::Api(api) = route {
            return Ok(Box::pin(api::serve(self, api, http, principal, [&first, &second]))
                .await?
                .into());
        }

        let agent = Some(first)
            .filter(|name| !name.is_empty())
            .or_else(|| self.live.load().default_agent.clone());
        let agent = agent
            .ok_or_else(|| self.runtime.no_agent(&principal.caller, "there is no default agent"))?;
        match http.req_header().method {
            _ if is_socket => websocket::accept(self, http, principal, &agent),
            Method::GET => streamable::get(self, http, principal, &agent).await,
            Method::POST => {
                streamable::post(self, http, principal, &agent).await.map(Outcome::from)
            }
            _ => streamable::delete(self, http, &principal, &agent).map(Outcome::from),
        }
    }

    /// A ticket opens a WebSocket, and nothing else.
    async fn authenticate(
        &self,
        http: &mut ServerSession,
        is_socket: bool,
    ) -> Result<Principal, Error> {
        let query = http.req_header().uri.query().filter(|_| is_socket).unwrap_or_default();
        if let Some(ticket) = query.split('&').find_map(|pair| pair.strip_prefix("ticket=")) {
            return self.tickets.redeem(ticket);
        }
        let (authorization, config) =
            (http.req_header().headers.get(header::AUTHORIZATION).cloned(), self.live.load_full());
        Principal::of(
            authorization.as_ref().map_or(b"", |value| value.as_bytes()),
            &self.tokens,
            &config.issuers,
            &self.runtime,
        )
        .await
    }

    async fn ready(&self) -> Result<Outcome, Refusal> {
        let checked = timeout(READY_TIMEOUT, self.runtime.check_ready()).await;
        let checked = checked.unwrap_or_else(|_| {
            Err(Error::at_capacity("the store or the backend does not answer"))
        });
        checked
            .map(|()| Response::text("ready\n").into())
            .map_err(|error| Refusal::new(StatusCode::SERVICE_UNAVAILABLE, error))
    }
}
