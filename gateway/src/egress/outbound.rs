//! How the gateway reaches the outside: through a corporate proxy, and trusting a private CA, if
//! it has them.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use acpgate_runtime::settings::{Hosts, Outside};
use acpgate_runtime::{Context as _, Error, Reason};
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use percent_encoding::percent_decode_str;
use pingora::ErrorType;
use pingora::connectors::L4Connect;
use pingora::protocols::l4;
use pingora::upstreams::peer::HttpPeer;
use reqwest::redirect::Policy;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tempfile::NamedTempFile;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use url::{Host, Url};

use super::upstream;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A model that does not stream can think for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const DOWNLOAD_SILENCE: Duration = Duration::from_secs(60);
const MAX_PROXY_ANSWER: usize = 16 * 1024;

#[derive(Default)]
pub(crate) struct Outbound {
    proxy: Option<Url>,
    no_proxy: Hosts,
    /// The system's roots and the private ones, as PEM. Pingora takes them only from a file.
    roots: Option<(String, NamedTempFile)>,
}

/// The way to one host.
pub(super) struct Way {
    /// The host's, or the proxy's. Those that have failed are taken off the end.
    pub(super) addresses: Vec<SocketAddr>,
    through: Option<Arc<Connect>>,
}

/// What a proxy is asked, for a tunnel to one host.
struct Connect {
    request: String,
}

impl Outbound {
    pub(crate) fn set_proxy(&mut self, proxy: &str, no_proxy: Hosts) -> Result<()> {
        let url = proxy.parse::<Url>().ok().filter(|url| url.scheme() == "http" && url.has_host());
        (self.proxy, self.no_proxy) = (Some(url.context("it must be an http:// URL")?), no_proxy);
        Ok(())
    }

    pub(crate) fn trust(&mut self, private: Vec<CertificateDer<'static>>) -> Result<()> {
        ensure!(private.iter().all(is_readable), "a certificate in it cannot be read");
        let (text, mut file) = (system_roots_and(private), NamedTempFile::new()?);
        file.write_all(text.as_bytes())?;
        self.roots = Some((text, file));
        Ok(())
    }

    pub(crate) fn roots(&self) -> Option<&str> {
        self.roots.as_ref().map(|(text, _)| &**text)
    }

    pub(crate) fn all_roots(&self) -> Vec<CertificateDer<'static>> {
        CertificateDer::pem_slice_iter(Outside::roots(self).as_bytes()).flatten().collect()
    }

    pub(super) fn roots_file(&self) -> Option<String> {
        self.roots.as_ref().map(|(_, file)| file.path().display().to_string())
    }

    /// For the gateway's own requests.
    pub(crate) fn client(&self, redirects: Policy) -> Result<reqwest::Client> {
        let mut builder = reqwest::Client::builder()
            .no_proxy()
            .redirect(redirects)
            .connect_timeout(CONNECT_TIMEOUT)
            .read_timeout(DOWNLOAD_SILENCE);
        if let Some(proxy) = self.proxy.clone() {
            let no_proxy = self.no_proxy.clone();
            let is_direct =
                move |url: &Url| place(url).is_ok_and(|(host, port)| no_proxy.has(&host, port));
            builder = builder
                .proxy(reqwest::Proxy::custom(move |url| (!is_direct(url)).then(|| proxy.clone())));
        }
        if let Some(roots) = self.roots() {
            builder =
                builder.tls_certs_only(reqwest::Certificate::from_pem_bundle(roots.as_bytes())?);
        }
        Ok(builder.build()?)
    }

    pub(super) fn is_proxied(&self, host: &Host, port: u16) -> bool {
        self.proxy.is_some() && !self.no_proxy.has(host, port)
    }

    /// A host that the operator did not choose comes with the addresses that were `checked`.
    pub(super) async fn way_to(
        &self,
        host: &Host,
        port: u16,
        checked: Option<Vec<SocketAddr>>,
    ) -> Result<Way, Error> {
        let (mut addresses, through) =
            match (self.proxy.as_ref().filter(|_| self.is_proxied(host, port)), checked) {
                (Some(proxy), checked) => {
                    let decoded = |text| percent_decode_str(text).decode_utf8_lossy();
                    let login = proxy.password().map(|password| {
                        upstream::basic(&decoded(proxy.username()), &decoded(password))
                    });
                    let login = login
                        .map(|login| format!("proxy-authorization: {login}\r\n"))
                        .unwrap_or_default();
                    let target = checked
                        .and_then(|checked| checked.into_iter().min_by_key(SocketAddr::is_ipv6));
                    let target = target
                        .map_or_else(|| format!("{host}:{port}"), |address| address.to_string());
                    let request =
                        format!("CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n{login}\r\n");
                    let (host, port) = place(proxy)?;
                    (resolve(&host, port).await?, Some(Connect { request }.into()))
                }
                (None, Some(checked)) => (checked, None),
                (None, None) => (resolve(host, port).await?, None),
            };
        addresses.reverse();
        Ok(Way { addresses, through })
    }
}

#[async_trait]
impl Outside for Outbound {
    async fn get(&self, url: &str) -> io::Result<BoxStream<'static, io::Result<Bytes>>> {
        // Its own text names the URL, and its sources the cause.
        let explain = |error| io::Error::other(format!("{:#}", anyhow::Error::from(error)));
        let request = self.client(Policy::default()).map_err(io::Error::other)?.get(url);
        let response = request.send().await.and_then(reqwest::Response::error_for_status);
        Ok(response.map_err(explain)?.bytes_stream().map_err(explain).boxed())
    }

    fn roots(&self) -> String {
        self.roots().map_or_else(|| system_roots_and(Vec::new()), String::from)
    }
}

fn is_readable(root: &CertificateDer) -> bool {
    rustls::RootCertStore::empty().add(root.clone()).is_ok()
}

fn system_roots_and(private: Vec<CertificateDer<'static>>) -> String {
    let roots = rustls_native_certs::load_native_certs()
        .certs
        .into_iter()
        .filter(is_readable)
        .chain(private);
    pem::encode_many(&Vec::from_iter(roots.map(|root| pem::Pem::new("CERTIFICATE", root.to_vec()))))
}

impl Way {
    pub(super) async fn open(&self) -> io::Result<TcpStream> {
        let mut opened = Err(io::ErrorKind::HostUnreachable.into());
        for address in self.addresses.iter().rev() {
            opened = timeout(CONNECT_TIMEOUT, dial(*address, self.through.as_deref()))
                .await
                .unwrap_or_else(|late| Err(late.into()));
            if opened.is_ok() {
                break;
            }
        }
        opened
    }

    /// The next address to try, for Pingora.
    pub(super) fn peer(&self, url: &Url) -> Option<HttpPeer> {
        let name = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        let mut peer = HttpPeer::new(self.addresses.last()?, url.scheme() == "https", name.into());
        // Tunnels through one proxy share its address, and are told apart by name and port.
        peer.group_key = url.port_or_known_default().unwrap_or_default().into();
        peer.options.custom_l4 = self.through.clone().map(|connect| connect as _);
        peer.options.total_connection_timeout = Some(CONNECT_TIMEOUT);
        peer.options.read_timeout = Some(SILENCE_TIMEOUT);
        peer.options.write_timeout = Some(SILENCE_TIMEOUT);
        peer.options.idle_timeout = Some(IDLE_TIMEOUT);
        Some(peer)
    }
}

async fn dial(address: SocketAddr, through: Option<&Connect>) -> io::Result<TcpStream> {
    let mut stream = TcpStream::connect(address).await?;
    stream.set_nodelay(true)?;
    let Some(Connect { request }) = through else { return Ok(stream) };
    stream.write_all(request.as_bytes()).await?;
    // A byte at a time, since what follows the head is the tunnel's.
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_ANSWER {
        head.push(stream.read_u8().await?);
    }
    match head.get(9..12) {
        Some([b'2', ..]) if head.len() < MAX_PROXY_ANSWER => Ok(stream),
        status => Err(io::Error::other(format!(
            "the proxy answered {}",
            status.unwrap_or_default().escape_ascii()
        ))),
    }
}

#[async_trait]
impl L4Connect for Connect {
    async fn connect(
        &self,
        address: &l4::socket::SocketAddr,
    ) -> pingora::Result<l4::stream::Stream> {
        let address = address.as_inet().expect("a way has only IP addresses");
        dial(*address, Some(self)).await.map(Into::into).map_err(|error| {
            pingora::Error::because(ErrorType::ConnectProxyFailure, "through the proxy", error)
        })
    }
}

/// The request may hold a password.
impl std::fmt::Debug for Connect {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("Connect")
    }
}

pub(super) fn place(url: &Url) -> Result<(Host, u16), Error> {
    let place = url.host().map(|host| host.to_owned()).zip(url.port_or_known_default());
    place.ok_or_else(|| Reason::InvalidRequest.because("that is no host and port"))
}

pub(super) async fn resolve(host: &Host, port: u16) -> Result<Vec<SocketAddr>, Error> {
    let found = tokio::net::lookup_host(format!("{host}:{port}")).await;
    Ok(found.or_fail(Reason::Unreachable, &format!("the name {host} was not found"))?.collect())
}
