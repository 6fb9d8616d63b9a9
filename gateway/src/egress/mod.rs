//! What leaves a sandbox. Each connection that an agent makes arrives here, over its link, and is a
//! model call, a request on a named route, or for a host that is allowed.

mod admit;
mod api;
mod inspect;
mod meter;
mod model;
mod outbound;
mod proxy;
mod route;
mod tunnel;
mod upstream;
pub(crate) mod webhooks;

use std::collections::HashMap;
use std::sync::Arc;

use acpgate_runtime::settings::Hosts;
use acpgate_runtime::{Account, Egress, Error, Occupancy, Purpose, Reason};
use pingora::apps::ServerApp;
use pingora::http::ResponseHeader;
use pingora::protocols::l4::stream::Stream;
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::protocols::{GetProxyDigest, Peek};
use secrecy::SecretString;
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use url::{Host, Url};

pub(crate) use api::{Api, ModelRoute};
pub(crate) use outbound::Outbound;
use outbound::Way;
pub(crate) use route::NamedRoute;
pub(crate) use upstream::{Auth, Upstream};

use crate::config::{Key, Live};

/// Where the routes lie on a sandbox's egress port.
pub(crate) const MODEL_PATH: &str = "/model";
pub(crate) const ROUTES_PATH: &str = "/routes/";

/// How many connections of sandboxes may wait to be served.
pub(crate) const BACKLOG: usize = 64;

/// What the configuration says of egress.
pub(crate) struct Rules {
    pub(crate) outbound: Arc<Outbound>,
    /// What an install may reach: the registry, wherever that is, and these hosts.
    pub(crate) installer: (Url, Hosts),
    pub(crate) agents: HashMap<String, AgentRules>,
    /// The private addresses that a webhook may have, if it is set through the API.
    pub(crate) webhook_hosts: Hosts,
    /// By their tenant, and what they are for.
    pub(crate) tenant_secrets: HashMap<(String, Purpose, String), Key>,
}

#[derive(Clone)]
pub(crate) struct AgentRules {
    pub(crate) model: Option<Arc<ModelRoute>>,
    pub(crate) routes: HashMap<String, Arc<NamedRoute>>,
    pub(crate) hosts: Hosts,
}

impl Rules {
    /// Refuses the name of a secret that nothing would use.
    pub(crate) fn check_use(&self, purpose: Purpose, name: &str) -> Result<(), Error> {
        match purpose {
            Purpose::ModelKeys
                if self.agents.get(name).is_none_or(|agent| agent.model.is_none()) =>
            {
                Err(Reason::NotFound.because("no agent of that name has a model route"))
            }
            Purpose::Credentials
                if !self.agents.values().any(|agent| agent.routes.contains_key(name)) =>
            {
                Err(Reason::NotFound.because("no agent has a route of that name"))
            }
            _ => Ok(()),
        }
    }

    /// The patterns of the models that an agent may call, if it is held to some.
    pub(crate) fn models_of(&self, agent: &str) -> Option<&[String]> {
        self.agents.get(agent)?.model.as_ref()?.models.as_deref()
    }

    /// Keeps the rules of the agents that a reload has removed, for their live sessions.
    pub(crate) fn inherit(&mut self, old: &Self) {
        for (name, rules) in &old.agents {
            self.agents.entry(name.clone()).or_insert_with(|| rules.clone());
        }
    }

    fn of(&self, origin: &Occupancy) -> Result<&AgentRules, Error> {
        self.agents
            .get(&origin.agent)
            .ok_or_else(|| Reason::Forbidden.because("this agent is not offered"))
    }

    /// The session's secret, or else its tenant's.
    fn own_secret(&self, account: &Account, purpose: Purpose, name: &str) -> Option<SecretString> {
        let configured =
            || self.tenant_secrets.get(&(account.owner.tenant.to_string(), purpose, name.into()));
        account.secret(purpose, name).or_else(|| Some(configured()?.get()))
    }

    /// The way to a host of a sandbox's own choice, if it may go there.
    async fn admit(&self, origin: &Occupancy, host: &Host, port: u16) -> Result<Way, Error> {
        let hosts = match &self.installer {
            _ if !origin.is_installer() => self.of(origin)?.hosts.join(&origin.account()?.hosts()?),
            (registry, _) if outbound::place(registry)? == (host.clone(), port) => {
                return self.outbound.way_to(host, port, None).await;
            }
            (_, hosts) => hosts.clone(),
        };
        if !hosts.has(host, port) {
            return Err(Reason::Forbidden.because(format!("{host}:{port} is not in allow_hosts")));
        }
        self.checked_way((&hosts, "allow_hosts"), host, port).await
    }

    /// The way to a host, unless it has a private address that is not in that setting.
    async fn checked_way(
        &self,
        (hosts, setting): (&Hosts, &str),
        host: &Host,
        port: u16,
    ) -> Result<Way, Error> {
        // Corporate proxies go by names, and often only they can resolve one. That is left to them
        // only for a name that is listed as it is.
        if hosts.names(host, port) && self.outbound.is_proxied(host, port) {
            return self.outbound.way_to(host, port, None).await;
        }
        let found = outbound::resolve(host, port).await?;
        if found.iter().any(|address| !hosts.admits(address.ip(), port)) {
            return Err(Reason::Forbidden.because(format!(
                "{host}:{port} has a private address, which is not in {setting}"
            )));
        }
        self.outbound.way_to(host, port, Some(found)).await
    }
}

/// Returns once it is told to `stop`, and has cut every connection.
pub(crate) async fn serve(
    mut streams: mpsc::Receiver<Egress>,
    live: Live,
    stop: CancellationToken,
) {
    let connections = TaskTracker::new();
    let (_running, shutdown) = watch::channel(false);
    let build = |config: &crate::config::Config| {
        (config.egress.clone(), proxy::build(&config.egress.outbound, live.clone()))
    };
    let mut current = build(&live.load());

    while let Some(Some(Egress { stream, occupancy, place })) =
        stop.run_until_cancelled(streams.recv()).await
    {
        // Pingora takes its roots of trust once, so a reload needs a new proxy.
        if !Arc::ptr_eq(&current.0, &live.load().egress) {
            current = build(&live.load());
        }
        let ((rules, proxy), shutdown) = (current.clone(), shutdown.clone());
        connections.spawn(stop.clone().run_until_cancelled_owned(async move {
            let (mut stream, mut method) = (Stream::from(stream), [0; 8]);
            match stream.try_peek(&mut method).await {
                Ok(_) if method == *b"CONNECT " => {
                    drop(tunnel::serve(stream, &occupancy, &rules).await)
                }
                Ok(_) => {
                    // A digest is Pingora's way to tie data to a connection. The agent has no say in this one.
                    let head = ResponseHeader::build(200, None).expect("200 is a status");
                    stream
                        .set_proxy_digest(ProxyDigest::new(head.into(), Some(Box::new(occupancy))));
                    proxy.process_new(Box::new(stream), &shutdown).await;
                }
                Err(_) => {}
            }
            drop(place);
        }));
    }
    connections.close();
    connections.wait().await;
}
