//! What a sandbox's plain HTTP request is for, and whether it may go there.

use std::sync::Arc;

use acpgate_runtime::{Error, MCP_PATH, Occupancy, Purpose, Reason};
use http::Method;
use pingora::http::RequestHeader;
use url::{Position, Url};

use super::model::Inference;
use super::outbound::{self, Way};
use super::upstream::{self, is_end_to_end};
use super::{MODEL_PATH, ROUTES_PATH, Rules};

/// Where a request goes, and as what.
pub(super) struct Passage {
    pub(super) url: Url,
    pub(super) way: Way,
    pub(super) request: RequestHeader,
    /// It may carry a secret that the sandbox must not learn.
    pub(super) is_named: bool,
    pub(super) inference: Option<Inference>,
}

impl Rules {
    pub(super) async fn passage(
        &self,
        origin: &Arc<Occupancy>,
        from: &RequestHeader,
    ) -> Result<Passage, Error> {
        origin.account().map_or(Ok(()), |account| account.check())?;
        let path = from.uri.path();
        if let Some(url) =
            str::from_utf8(from.raw_path()).ok().and_then(|target| target.parse::<Url>().ok())
        {
            match url.scheme() {
                "http" => self.for_host(origin, from, url).await,
                _ => Err(Reason::Forbidden.because("use CONNECT for anything but http")),
            }
        } else if let Some(rest) = path.strip_prefix(ROUTES_PATH) {
            self.for_route(origin, from, rest).await
        } else if let Some(id) = path.strip_prefix(MCP_PATH) {
            self.for_mcp_server(origin, from, id).await
        } else {
            self.for_model(origin, from, path.strip_prefix(MODEL_PATH).unwrap_or_default()).await
        }
    }

    async fn for_host(
        &self,
        origin: &Occupancy,
        from: &RequestHeader,
        url: Url,
    ) -> Result<Passage, Error> {
        let (host, port) = outbound::place(&url)?;
        let way = self.admit(origin, &host, port).await?;
        let target = &url[Position::BeforePath..Position::AfterQuery];
        let request =
            upstream::forwarded(&url, &from.method, target, &from.headers, is_end_to_end)?;
        Ok(Passage { url, way, request, is_named: false, inference: None })
    }

    /// `path` begins with the route's name.
    async fn for_route(
        &self,
        origin: &Occupancy,
        from: &RequestHeader,
        path: &str,
    ) -> Result<Passage, Error> {
        let (name, rest) = path.split_at(path.find('/').unwrap_or(path.len()));
        let route = self.of(origin)?.routes.get(name);
        let route =
            route.ok_or_else(|| Reason::Forbidden.because("this agent has no such route"))?;
        let secret = self.own_secret(origin.account()?, Purpose::Credentials, name);
        self.for_service(&route.upstream.base_url, route.request(from, rest, secret)?).await
    }

    /// A client has named the server, so it must lie on a route or be an allowed host.
    async fn for_mcp_server(
        &self,
        origin: &Occupancy,
        from: &RequestHeader,
        id: &str,
    ) -> Result<Passage, Error> {
        // The answer to a TRACE would hold the headers.
        let server = origin.account()?.mcp_server(id).filter(|_| from.method != Method::TRACE);
        let server = server
            .ok_or_else(|| Reason::Forbidden.because("this session has no such MCP server"))?;
        let on_route = self.of(origin)?.routes.iter().find_map(|(name, route)| {
            let base = route.upstream.base_url.as_str().trim_end_matches('/');
            let rest = server.url[..Position::AfterPath].strip_prefix(base)?;
            (rest.is_empty() || rest.starts_with('/')).then(|| format!("{name}{rest}"))
        });
        let mut from = from.clone();
        let wrong =
            |_| Reason::InvalidParams.because("the MCP server's URL or headers are not valid");
        from.set_raw_path(server.url[Position::BeforePath..Position::AfterQuery].as_bytes())
            .map_err(wrong)?;
        let mut passage = match on_route {
            Some(path) => self.for_route(origin, &from, &path).await?,
            None => self.for_host(origin, &from, server.url).await?,
        };
        for (name, value) in server.headers {
            passage.request.insert_header(name, value).map_err(wrong)?;
        }
        Ok(Passage { is_named: true, ..passage })
    }

    async fn for_model(
        &self,
        origin: &Arc<Occupancy>,
        from: &RequestHeader,
        path: &str,
    ) -> Result<Passage, Error> {
        let route = self.of(origin)?.model.as_ref();
        let route =
            route.ok_or_else(|| Reason::Forbidden.because("this agent has no model route"))?;
        let key = self.own_secret(origin.account()?, Purpose::ModelKeys, &origin.agent);
        let (is_own, request) = (key.is_some(), route.request(from, path, key)?);
        let inference = Some(Inference::begin(route.clone(), origin, path, is_own)?);
        Ok(Passage { inference, ..self.for_service(&route.upstream.base_url, request).await? })
    }

    /// The operator has named it, so its address is not checked.
    async fn for_service(&self, url: &Url, request: RequestHeader) -> Result<Passage, Error> {
        let (host, port) = outbound::place(url)?;
        let way = self.outbound.way_to(&host, port, None).await?;
        Ok(Passage { url: url.clone(), way, request, is_named: true, inference: None })
    }
}
