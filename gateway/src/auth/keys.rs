//! An issuer's public keys: fetched at a bounded rate, and kept for as long as it is away.

use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::{Error, Reason};
use anyhow::{Context, Result, ensure};
use arc_swap::ArcSwapOption;
use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{DecodingKey, Header, Validation};
use serde_json::Value;
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{Instant, sleep, sleep_until};
use url::{Host, Url};

/// A key that the issuer has withdrawn is good for about this long.
const MAX_AGE: Duration = Duration::from_secs(5 * 60);
/// The least time between two fetches, whatever tokens come.
const PAUSE: Duration = Duration::from_secs(2);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT: usize = 1024 * 1024;
/// How many requests may wait for a fetch.
const MAX_WAITING: usize = 256;

#[derive(PartialEq)]
pub(super) enum Source {
    Direct(Url),
    Discovered { issuer: String, url: Url },
}

pub(super) struct Keys {
    source: Source,
    http: reqwest::Client,
    known: ArcSwapOption<Known>,
    /// When the last fetch began. It is held during one.
    last_try: Arc<Mutex<Option<Instant>>>,
    waiting: Semaphore,
}

struct Known {
    /// With their `kid`.
    keys: Vec<(Option<String>, DecodingKey)>,
}

impl Source {
    pub(super) fn direct(url: &Url) -> Option<Self> {
        is_safe(url).then(|| Self::Direct(url.clone()))
    }

    pub(super) fn discovered(issuer: &str) -> Option<Self> {
        let url = format!("{}/.well-known/openid-configuration", issuer.trim_end_matches('/'))
            .parse()
            .ok();
        Some(Self::Discovered { issuer: issuer.into(), url: url.filter(is_safe)? })
    }
}

impl Keys {
    pub(super) fn new(source: Source, http: reqwest::Client) -> Arc<Self> {
        Arc::new(Self {
            source,
            http,
            known: ArcSwapOption::empty(),
            last_try: Arc::default(),
            waiting: Semaphore::new(MAX_WAITING),
        })
    }

    pub(super) fn inherit(&self, old: &Self) {
        if old.source == self.source {
            self.known.store(old.known.load_full());
        }
    }

    /// The outer error says that there are no keys to try.
    pub(super) async fn decode(
        self: &Arc<Self>,
        token: &str,
        header: &Header,
        rules: &Validation,
    ) -> Result<jsonwebtoken::errors::Result<Value>, Error> {
        let is_new = |known: &Arc<Known>| known.fitting(header).next().is_none();
        if self.known.load().as_ref().is_none_or(is_new)
            && let Ok(_place) = self.waiting.try_acquire()
        {
            let asked = Instant::now();
            let mut last_try = self.last_try.lock().await;
            // The fetch that it has waited for may have brought the key.
            if self.known.load().as_ref().is_none_or(is_new) {
                self.refresh(&mut last_try, asked).await;
            }
        }
        let known = self.known.load_full().ok_or_else(|| {
            Reason::Unreachable
                .because("the keys of the token's issuer cannot be fetched")
                .retry_after(PAUSE)
        })?;
        let outcomes = known.fitting(header).map(|key| jsonwebtoken::decode(token, key, rules));
        let mut outcomes = outcomes.filter(|outcome| !matches!(outcome, Err(error) if *error.kind() == ErrorKind::InvalidSignature));
        let outcome = outcomes.next().unwrap_or_else(|| Err(ErrorKind::InvalidSignature.into()));
        // A key may also be replaced under its old name.
        if matches!(&outcome, Err(error) if *error.kind() == ErrorKind::InvalidSignature) {
            self.refresh_in_background();
        }
        Ok(outcome.map(|token| token.claims))
    }

    /// Fetches now, and from time to time for as long as the keys are in use.
    pub(super) fn keep_fresh(self: &Arc<Self>) {
        let keys = Arc::downgrade(self);
        tokio::spawn(async move {
            while keys.upgrade().inspect(Self::refresh_in_background).is_some() {
                sleep(MAX_AGE).await;
            }
        });
    }

    fn refresh_in_background(self: &Arc<Self>) {
        if let Ok(mut last_try) = self.last_try.clone().try_lock_owned() {
            let (keys, asked) = (self.clone(), Instant::now());
            tokio::spawn(async move { keys.refresh(&mut last_try, asked).await });
        }
    }

    /// Fetches, unless a fetch has begun since it was `asked` for.
    async fn refresh(&self, last_try: &mut Option<Instant>, asked: Instant) {
        match *last_try {
            Some(began) if began >= asked => return,
            Some(began) => sleep_until(began + PAUSE).await,
            None => {}
        }
        *last_try = Some(Instant::now());
        match self.fetch().await {
            Ok(keys) => self.known.store(Some(Known { keys }.into())),
            Err(error) => tracing::warn!(
                error = format!("{error:#}"),
                "an issuer's keys could not be fetched"
            ),
        }
    }

    async fn fetch(&self) -> Result<Vec<(Option<String>, DecodingKey)>> {
        let url = match &self.source {
            Source::Direct(url) => url.clone(),
            Source::Discovered { issuer, url } => {
                let metadata = self.get(url).await?;
                ensure!(
                    metadata["issuer"] == **issuer,
                    "{url} names the issuer {}, not {issuer}",
                    metadata["issuer"]
                );
                let found =
                    metadata["jwks_uri"].as_str().and_then(|url| url.parse().ok()).filter(is_safe);
                found.with_context(|| format!("{url} has no https jwks_uri"))?
            }
        };
        // A set may also hold keys for encryption, and of kinds that are not known here.
        let usable = |jwk: &Value| {
            let jwk: Jwk = serde_json::from_value(jwk.clone()).ok()?;
            let signs = jwk
                .common
                .public_key_use
                .as_ref()
                .is_none_or(|purpose| *purpose == PublicKeyUse::Signature);
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            (signs && !matches!(jwk.algorithm, AlgorithmParameters::OctetKey(_)))
                .then_some((jwk.common.key_id, key))
        };
        let set = self.get(&url).await?;
        Ok(set["keys"]
            .as_array()
            .with_context(|| format!("{url} is no key set"))?
            .iter()
            .filter_map(usable)
            .collect())
    }

    async fn get(&self, url: &Url) -> Result<Value> {
        let mut response =
            self.http.get(url.clone()).timeout(FETCH_TIMEOUT).send().await?.error_for_status()?;
        let mut body = Vec::new();
        while let Some(piece) = response.chunk().await? {
            body.extend_from_slice(&piece);
            ensure!(body.len() <= MAX_DOCUMENT, "{url} is larger than 1 MiB");
        }
        serde_json::from_slice(&body).with_context(|| format!("{url} is not JSON"))
    }
}

impl Known {
    fn fitting(&self, header: &Header) -> impl Iterator<Item = &DecodingKey> {
        let fits = |(id, key): &&(Option<String>, DecodingKey)| {
            key.family().algorithms().contains(&header.alg)
                && (header.kid.is_none() || *id == header.kid)
        };
        self.keys.iter().filter(fits).map(|(_, key)| key)
    }
}

/// Whether nobody on the way can change what it serves.
fn is_safe(url: &Url) -> bool {
    let is_loopback = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        host => host == Some(Host::Domain("localhost")),
    };
    url.scheme() == "https" || (url.scheme() == "http" && is_loopback)
}
