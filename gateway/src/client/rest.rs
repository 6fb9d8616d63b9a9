//! Calling a gateway's REST API.

use std::fs::File;
use std::io::{Seek, Write};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use http::{Method, header};
use reqwest::Response;
use reqwest::redirect::Policy;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use url::{Position, Url};

use super::remote::{DIAL_TIMEOUT, Failure, Remote};

const PAUSE: Duration = Duration::from_secs(1);
const KEEPALIVE: Duration = Duration::from_secs(15);

pub(super) struct Rest {
    remote: Remote,
    http: reqwest::Client,
    /// How long a request is tried again, while the gateway is away or busy.
    patience: Duration,
}

impl Rest {
    pub(super) fn new(remote: Remote, patience: Duration) -> Result<Self> {
        let mut http = reqwest::Client::builder()
            .no_proxy()
            .redirect(Policy::none())
            .connect_timeout(DIAL_TIMEOUT)
            .tcp_keepalive(KEEPALIVE);
        if let Some(address) = remote.own_address() {
            http = http.resolve("localhost", address);
        }
        Ok(Self { remote, http: http.build()?, patience })
    }

    /// The URL of `/v1/sessions`, with these steps below it.
    pub(super) fn url(&self, steps: &[&str]) -> Url {
        let mut url = self.remote.url.clone();
        url.set_scheme(if url.scheme() == "wss" { "https" } else { "http" })
            .expect("both schemes are special");
        let is_named = url.path().rsplit('/').nth(2) == Some("agents");
        let mut path = url.path_segments_mut().expect("it has a host");
        (0..if is_named { 3 } else { 1 }).for_each(|_| _ = path.pop());
        path.extend(["v1", "sessions"]).extend(steps);
        drop(path);
        url
    }

    pub(super) async fn json(&self, url: Url) -> Result<Value> {
        serde_json::from_slice(&self.send(Method::GET, url, None).await?.bytes().await?)
            .context("the gateway's answer is not JSON")
    }

    /// Gives `out` the body of the answer, as it comes.
    pub(super) async fn copy(
        &self,
        method: Method,
        url: Url,
        body: Option<&File>,
        mut out: impl Write,
    ) -> Result<()> {
        let mut response = self.send(method, url, body).await?;
        while let Some(piece) =
            response.chunk().await.map_err(|_| anyhow!("the gateway's answer was cut short"))?
        {
            out.write_all(&piece)?;
        }
        Ok(out.flush()?)
    }

    pub(super) async fn send(
        &self,
        method: Method,
        url: Url,
        body: Option<&File>,
    ) -> Result<Response> {
        let (began, mut may_renew) = (Instant::now(), true);
        loop {
            match self.try_once(&method, &url, body).await? {
                Ok(response) => return Ok(response),
                Err(Failure::Passing(_)) if began.elapsed() < self.patience => sleep(PAUSE).await,
                Err(Failure::Expired(_)) if std::mem::take(&mut may_renew) => {}
                Err(failure) => return Err(failure.into_error()),
            }
        }
    }

    async fn try_once(
        &self,
        method: &Method,
        url: &Url,
        body: Option<&File>,
    ) -> Result<Result<Response, Failure>> {
        let token = match self.remote.token().await {
            Ok(token) => token,
            Err(error) => return Ok(Err(Failure::Passing(error))),
        };
        let mut request =
            self.http.request(method.clone(), url.clone()).header(header::AUTHORIZATION, token);
        if let Some(mut file) = body {
            file.rewind()?;
            request = request
                .header(header::CONTENT_LENGTH, file.metadata()?.len())
                .body(tokio::fs::File::from(file.try_clone()?));
        }
        let place = &url[Position::BeforeHost..Position::AfterPort];
        Ok(match request.send().await {
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(self.remote.failure(place, response.status(), response.headers())),
            Err(error) => Err(Failure::Passing(anyhow!(
                "cannot reach {place}: {}",
                anyhow!(error).root_cause()
            ))),
        })
    }
}
