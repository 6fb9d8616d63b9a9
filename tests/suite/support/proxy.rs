//! A load balancer of the test's own, whose connections can fail as real ones do.

use std::sync::{Arc, LazyLock, Mutex};

use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use super::{Gateway, eventually};

#[derive(Clone)]
pub(crate) struct Proxy {
    pub(crate) url: String,
    /// They get connections in turn.
    upstream: Arc<Mutex<Vec<String>>>,
    /// Each open connection holds a receiver, and obeys the changes after its start.
    orders: watch::Sender<Order>,
}

#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// Carry nothing more, and tell neither end.
    Freeze,
    Cut,
}

impl Proxy {
    pub(crate) async fn before(gateway: &Gateway) -> Self {
        Self::at("127.0.0.1".into(), gateway.url.clone()).await
    }

    /// One that goes on while the test's thread waits for a gateway to end.
    pub(crate) async fn apart(address: String, server: String) -> Self {
        static APART: LazyLock<Runtime> = LazyLock::new(|| {
            Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
        });
        APART.spawn(Self::at(address, server)).await.unwrap()
    }

    async fn at(address: String, server: String) -> Self {
        let listener = TcpListener::bind((address, 0)).await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let proxy = Self { url, upstream: Arc::default(), orders: watch::Sender::new(Order::Cut) };
        proxy.point_at_all([server]);
        let Self { upstream, orders, .. } = proxy.clone();
        tokio::spawn(async move {
            while let Ok((mut near, _)) = listener.accept().await {
                let address = {
                    let all = &mut *upstream.lock().unwrap();
                    let turn = all.len().min(1);
                    all.rotate_left(turn);
                    all.first().cloned().unwrap_or_default()
                };
                let Ok(mut far) = TcpStream::connect(address).await else { continue };
                let mut orders = orders.subscribe();
                tokio::spawn(async move {
                    tokio::select! {
                        _ = copy_bidirectional(&mut near, &mut far) => return,
                        _ = orders.changed() => {}
                    }
                    orders.wait_for(|order| *order == Order::Cut).await.ok();
                });
            }
        });
        proxy
    }

    /// With no gateway, it refuses: the port of one that has ended may be anyone's.
    pub(crate) fn point_at<'a>(&self, gateway: impl Into<Option<&'a Gateway>>) {
        self.point_at_all(gateway.into().map(|gateway| gateway.url.clone()));
    }

    pub(crate) fn point_at_all(&self, servers: impl IntoIterator<Item = String>) {
        *self.upstream.lock().unwrap() =
            servers.into_iter().map(|server| server.replace("http://", "")).collect();
    }

    pub(crate) async fn until_connected(&self) {
        eventually("a client has connected", async || self.orders.receiver_count() > 0).await;
    }

    /// What is sent on the open connections from now on is lost.
    pub(crate) fn freeze(&self) {
        self.orders.send_replace(Order::Freeze);
    }

    pub(crate) async fn cut(&self) {
        self.orders.send_replace(Order::Cut);
        tokio::task::yield_now().await;
    }
}
