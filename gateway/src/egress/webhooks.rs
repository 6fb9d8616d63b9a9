//! Sending tenants their events, as Standard Webhooks specifies.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use acpgate_runtime::settings::Webhook;
use acpgate_runtime::{Context, Due, Error, Reason, Runtime};
use aws_lc_rs::hmac;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, Method, StatusCode, header};
use pingora::connectors::ConnectorOptions;
use pingora::connectors::http::Connector;
use pingora::http::RequestHeader;
use pingora::upstreams::peer::HttpPeer;
use tokio::task::JoinSet;
use tokio::time::timeout;
use url::{Position, Url};

use super::{Rules, outbound, upstream};
use crate::config::Live;

const PREFIX: &str = "whsec_";
const PATIENCE: Duration = Duration::from_secs(15);
/// So one tenant's slow server holds up no other's events.
const AT_ONCE_PER_TENANT: usize = 4;
const MAX_URL: usize = 2048;

pub(crate) fn new_secret() -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(rand::random::<[u8; 32]>()))
}

fn key(secret: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD
        .decode(secret.strip_prefix(PREFIX).unwrap_or(secret))
        .ok()
        .filter(|key| (24..=64).contains(&key.len()))
}

pub(crate) fn checked(url: &str, secret: &str) -> Result<Webhook, &'static str> {
    let is_plain = |url: &Url| {
        matches!(url.scheme(), "http" | "https")
            && url.username().is_empty()
            && url.password().is_none()
    };
    let url = url.parse().ok().filter(|parsed| is_plain(parsed) && url.len() <= MAX_URL);
    let url = url.ok_or("a webhook's URL is http or https, with no login, in up to 2048 bytes")?;
    key(secret.trim()).ok_or("a webhook's secret is whsec_ and then 24 to 64 bytes in base64")?;
    Ok(Webhook { url, secret: secret.trim().into() })
}

fn signature(secret: &str, id: &str, timestamp: u64, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, &key(secret).unwrap_or_default());
    format!(
        "v1,{}",
        BASE64_STANDARD.encode(hmac::sign(&key, format!("{id}.{timestamp}.{body}").as_bytes()))
    )
}

pub(crate) async fn send_forever(runtime: Arc<Runtime>, live: Live) {
    let (mut sending, mut under_way) = (JoinSet::new(), HashMap::new());
    let mut current: Option<(Arc<Rules>, Arc<Connector>)> = None;
    loop {
        for due in runtime.due(AT_ONCE_PER_TENANT).await.unwrap_or_default() {
            let of_tenant = under_way.values().filter(|(tenant, _)| *tenant == due.tenant);
            let ids = Vec::from_iter(of_tenant.map(|(_, id)| id));
            if ids.len() >= AT_ONCE_PER_TENANT || ids.contains(&&due.id) {
                continue;
            }
            // Pingora takes its roots of trust once, so a reload needs a new connector.
            let rules = live.load().egress.clone();
            current.take_if(|(known, _)| !Arc::ptr_eq(known, &rules));
            let (rules, connector) = current.get_or_insert_with(|| {
                let options = ConnectorOptions {
                    ca_file: rules.outbound.roots_file(),
                    ..ConnectorOptions::new(1)
                };
                (rules, Connector::new(Some(options)).into())
            });
            let names = (due.tenant.clone(), due.id.clone());
            let task =
                sending.spawn(deliver(due, runtime.clone(), rules.clone(), connector.clone()));
            under_way.insert(task.id(), names);
        }
        tokio::select! {
            Some(ended) = sending.join_next_with_id() => drop(under_way.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id))),
            () = runtime.until_due() => {}
        }
    }
}

async fn deliver(due: Due, runtime: Arc<Runtime>, rules: Arc<Rules>, connector: Arc<Connector>) {
    let sent = timeout(PATIENCE, rules.send(&due, &connector))
        .await
        .or_fail(Reason::Unreachable, "it gave no answer in time")
        .flatten();
    match (
        runtime.settle_delivery(&due, sent.as_ref().err().map(|error| &*error.message)).await,
        sent,
    ) {
        (Ok(_), Ok(())) => {}
        (Ok(is_kept), Err(error)) => {
            tracing::info!(tenant = due.tenant, event = due.id, %error, is_kept, "a webhook failed")
        }
        // It is still due, and must not go round at full speed.
        (Err(_), _) => tokio::time::sleep(PATIENCE).await,
    }
}

impl Rules {
    /// Refuses at once what would be refused at each delivery, as far as that takes no lookup.
    pub(crate) fn check_webhook_address(&self, url: &Url) -> Result<(), Error> {
        let (host, port) = outbound::place(url)?;
        match host.to_string().trim_matches(['[', ']']).parse() {
            Ok(address) if !self.webhook_hosts.admits(address, port) => Err(Reason::Forbidden
                .because("that address is private, and not in egress.webhook_hosts")),
            _ => Ok(()),
        }
    }

    async fn send(&self, due: &Due, connector: &Connector) -> Result<(), Error> {
        let Webhook { url, secret } = &due.webhook;
        let (host, port) = outbound::place(url)?;
        let mut way = match due.is_configured {
            true => self.outbound.way_to(&host, port, None).await?,
            false => {
                self.checked_way((&self.webhook_hosts, "egress.webhook_hosts"), &host, port).await?
            }
        };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let fields = [
            (header::CONTENT_TYPE.as_str(), "application/json".into()),
            (header::CONTENT_LENGTH.as_str(), due.body.len().to_string()),
            (header::USER_AGENT.as_str(), concat!("acpgate/", env!("CARGO_PKG_VERSION")).into()),
            ("webhook-id", due.id.clone()),
            ("webhook-timestamp", now.to_string()),
            ("webhook-signature", signature(secret, &due.id, now, &due.body)),
        ];
        let fields: HeaderMap = fields
            .into_iter()
            .filter_map(|(name, value)| name.parse().ok().zip(value.parse().ok()))
            .collect();
        let request = upstream::forwarded(
            url,
            &Method::POST,
            &url[Position::BeforePath..Position::AfterQuery],
            &fields,
            |_| true,
        )?;
        let mut outcome = Err(Reason::Unreachable.because("its name has no address"));
        while let Some(peer) = way.peer(url).filter(|_| outcome.is_err()) {
            outcome = post(connector, &peer, request.clone(), &due.body)
                .await
                .or_fail(Reason::Unreachable, "it could not be reached");
            way.addresses.pop();
        }
        match outcome? {
            status if status.is_success() => Ok(()),
            status => Err(Reason::Unreachable.because(format!("it answered {status}"))),
        }
    }
}

async fn post(
    connector: &Connector,
    peer: &HttpPeer,
    request: RequestHeader,
    body: &str,
) -> pingora::Result<StatusCode> {
    let (mut http, _) = connector.get_http_session(peer).await?;
    http.write_request_header(request.into()).await?;
    http.write_request_body(body.to_owned().into(), true).await?;
    http.finish_request_body().await?;
    loop {
        http.read_response_header().await?;
        if let Some(head) = http.response_header().filter(|head| !head.status.is_informational()) {
            return Ok(head.status);
        }
    }
}
