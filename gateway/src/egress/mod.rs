//! What leaves a sandbox. Each connection that an agent makes arrives here, over its link.

mod api;
mod inspect;
mod model;

use std::collections::HashMap;
use std::sync::Arc;

use acpgate_runtime::{Egress, Occupancy, Runtime};
use pingora::apps::ServerApp;
use pingora::http::ResponseHeader;
use pingora::protocols::GetProxyDigest;
use pingora::protocols::l4::stream::Stream;
use pingora::protocols::raw_connect::ProxyDigest;
use pingora::server::configuration::ServerConf;
use pingora_proxy::{Session, http_proxy};
use tokio::sync::{mpsc, watch};

pub(crate) use api::{Api, Route};
use model::ModelProxy;

/// Where the model route lies on a sandbox's egress port.
pub(crate) const MODEL_PATH: &str = "/model";
/// How many of a provider's addresses, or stale connections to it, one call tries.
const MAX_TRIES: usize = 4;

pub(crate) async fn serve(
    mut streams: mpsc::Receiver<Egress>,
    routes: HashMap<String, Route>,
    runtime: Arc<Runtime>,
) {
    let conf = Arc::new(ServerConf { max_retries: MAX_TRIES, ..ServerConf::default() });
    let proxy = Arc::new(http_proxy(&conf, ModelProxy::new(routes, runtime)));
    let (_running, shutdown) = watch::channel(false);

    while let Some(Egress { stream, occupancy, place }) = streams.recv().await {
        // A digest is Pingora's way to tie data to a connection. The agent has no say in this one.
        let head = ResponseHeader::build(200, None).expect("200 is a status");
        let mut stream = Stream::from(stream);
        stream.set_proxy_digest(ProxyDigest::new(head.into(), Some(Box::new(occupancy))));

        let (proxy, shutdown) = (proxy.clone(), shutdown.clone());
        tokio::spawn(async move {
            proxy.process_new(Box::new(stream), &shutdown).await;
            drop(place);
        });
    }
}

/// The sandbox that a request came from.
fn origin(session: &Session) -> Option<&Arc<Occupancy>> {
    session.digest()?.proxy_digest.as_ref()?.user_data.as_ref()?.downcast_ref()
}
