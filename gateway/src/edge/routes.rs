//! The table of routes, and the way from a request to its answer: check, authenticate, hand over.

use acpgate_runtime::{Caller, Error, Reason};
use http::{Method, StatusCode, header};
use percent_encoding::percent_decode_str;
use pingora::protocols::http::ServerSession;
use tokio::time::timeout;

use super::respond::{Refusal, Response};
use super::rest::{DOCUMENT, OPERATIONS, Operation};
use super::{Edge, Outcome, READY_TIMEOUT, streamable, websocket};
use crate::auth::{Pass, Principal};

#[derive(Clone, Copy)]
enum Route {
    Health,
    Ready,
    OpenApi,
    Acp,
    Rest(&'static Operation),
}

static OWN_ROUTES: [(Method, &str, Route); 9] = [
    (Method::POST, "/agents/{agent}/acp", Route::Acp),
    (Method::GET, "/agents/{agent}/acp", Route::Acp),
    (Method::DELETE, "/agents/{agent}/acp", Route::Acp),
    (Method::POST, "/acp", Route::Acp),
    (Method::GET, "/acp", Route::Acp),
    (Method::DELETE, "/acp", Route::Acp),
    (Method::GET, "/healthz", Route::Health),
    (Method::GET, "/readyz", Route::Ready),
    (Method::GET, "/openapi.json", Route::OpenApi),
];

fn all() -> impl Iterator<Item = (&'static Method, &'static str, Route)> {
    let own = OWN_ROUTES.iter().map(|(method, path, route)| (method, *path, *route));
    own.chain(
        OPERATIONS
            .iter()
            .map(|operation| (&operation.method, operation.path, Route::Rest(operation))),
    )
}

/// The method and the path of each route.
pub(crate) fn routes() -> impl Iterator<Item = String> {
    all().map(|(method, path, _)| format!("{method} {path}"))
}

/// What stands in the braces of `pattern`, if `path` fits it. A route has at most two, and a last
/// `{path}` takes all that is left.
fn fit(pattern: &str, path: &str) -> Option<[String; 2]> {
    let takes_rest = pattern.ends_with("{path}");
    let mut steps =
        path.splitn(if takes_rest { pattern.split('/').count() } else { usize::MAX }, '/');
    let mut names = [""; 2];
    let mut places = names.iter_mut();
    for wanted in pattern.split('/') {
        match steps.next()? {
            step if wanted.starts_with('{') && (wanted == "{path}" || !step.is_empty()) => {
                *places.next()? = step
            }
            step if step == wanted => {}
            _ => return None,
        }
    }
    let [first, second] =
        names.map(|name| percent_decode_str(name).decode_utf8().ok().map(String::from));
    steps.next().is_none().then_some([first?, second?])
}

fn find(method: &Method, path: &str) -> Result<(Route, [String; 2]), Refusal> {
    let is_meant = |known: &Method, route: &Route| {
        known == method || (method == Method::HEAD && matches!(route, Route::Health | Route::Ready))
    };
    let mut meant = all().filter(|(known, _, route)| is_meant(known, route));
    meant.find_map(|(_, pattern, route)| Some((route, fit(pattern, path)?))).ok_or_else(|| {
        let others = all().filter(|(_, pattern, _)| fit(pattern, path).is_some());
        match Vec::from_iter(others.map(|(method, ..)| method.as_str())).join(", ") {
            allowed if allowed.is_empty() => Reason::NotFound.because("no such path").into(),
            allowed => Refusal::wrong_method(allowed),
        }
    })
}

impl Edge {
    pub(super) async fn route(&self, http: &mut ServerSession) -> Result<Outcome, Refusal> {
        let request = http.req_header();
        let found = find(&request.method, request.uri.path());
        match found {
            Ok((Route::Health, _)) => return Ok(Response::text("ok\n").into()),
            Ok((Route::Ready, _)) => return Box::pin(self.ready()).await,
            Ok((Route::OpenApi, _)) => return Ok(Response::json(StatusCode::OK, &*DOCUMENT).into()),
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
        if self.runtime.node().is_some() {
            let session = Some(&*first).filter(|_| matches!(route, Route::Rest(operation) if operation.path.starts_with("/v1/sessions/")));
            match Box::pin(self.hop_for(http, &principal, session)).await {
                Ok(Some(hop)) => return Ok(hop),
                Ok(None) => {}
                // No other node will count it.
                Err(error) => {
                    return Err(principal.caller.pace().await.err().unwrap_or(error).into());
                }
            }
        }
        // A message on a connection is counted there, since its refusal must come on a stream.
        if !matches!(route, Route::Acp)
            || http.req_header().method != Method::POST
            || http.get_header(streamable::CONNECTION_ID).is_none()
        {
            principal.caller.pace().await?;
        }
        if let Route::Rest(operation) = route {
            return Ok(operation.serve(self, http, &principal, [&first, &second]).await?);
        }

        let agent =
            self.agent_or_default(&principal.caller, Some(first).filter(|name| !name.is_empty()))?;
        match http.req_header().method {
            _ if is_socket => websocket::accept(self, http, principal, &agent),
            Method::GET => streamable::get(self, http, principal, &agent).await,
            Method::POST => {
                streamable::post(self, http, principal, &agent).await.map(Outcome::from)
            }
            _ => streamable::delete(self, http, &principal, &agent).map(Outcome::from),
        }
    }

    pub(super) fn agent_or_default(
        &self,
        caller: &Caller,
        named: Option<String>,
    ) -> Result<String, Error> {
        let agent = named.or_else(|| self.live.load().default_agent.clone());
        agent.ok_or_else(|| self.runtime.no_agent(caller, "there is no default agent"))
    }

    /// A ticket opens a WebSocket, and nothing else.
    async fn authenticate(
        &self,
        http: &mut ServerSession,
        is_socket: bool,
    ) -> Result<Principal, Error> {
        let query = http.req_header().uri.query().filter(|_| is_socket).unwrap_or_default();
        if let Some(ticket) = query.split('&').find_map(|pair| pair.strip_prefix("ticket=")) {
            let pass: Pass = self.runtime.redeem_ticket(ticket).await?;
            return pass.admit(&self.live.load_full().issuers, &self.runtime).await;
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
