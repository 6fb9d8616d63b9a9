//! Servers of the tests' own, on loopback. Each lasts until its test ends.

use std::sync::{Arc, Mutex};

use axum::extract::Request;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};

use super::Installation;

/// Returns the URL.
pub(crate) async fn serve(routes: axum::Router) -> String {
    serve_at("127.0.0.1", routes).await
}

pub(crate) async fn serve_at(address: &str, routes: axum::Router) -> String {
    let listener = TcpListener::bind((address, 0)).await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    url
}

/// Notes each request's head, and answers `pong`.
pub(crate) fn echo() -> (axum::Router, Arc<Mutex<Vec<String>>>) {
    let heads = Arc::new(Mutex::new(Vec::new()));
    let noted = heads.clone();
    let note = async move |request: Request| {
        let headers = request
            .headers()
            .iter()
            .map(|(name, value)| format!("{name}: {}\n", value.to_str().unwrap()));
        noted.lock().unwrap().push(format!(
            "{} {}\n{}",
            request.method(),
            request.uri(),
            String::from_iter(headers)
        ));
        "pong"
    };
    (axum::Router::new().fallback(note), heads)
}

/// A corporate proxy, which leads every `CONNECT` to that port of loopback. Returns its address, and
/// the heads that it gets.
pub(crate) async fn forward_proxy() -> (String, Arc<Mutex<Vec<String>>>) {
    let (listener, heads) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, noted) = (listener.local_addr().unwrap().to_string(), heads.clone());
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                head.push(near.read_u8().await.unwrap().into());
            }
            let port: u16 = head.split([' ', ':']).nth(2).unwrap().parse().unwrap();
            noted.lock().unwrap().push(head.to_lowercase());
            let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            near.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await.unwrap();
            tokio::spawn(async move { copy_bidirectional(&mut near, &mut far).await });
        }
    });
    (address, heads)
}

pub(crate) struct PrivateCa(rcgen::CertifiedIssuer<'static, rcgen::KeyPair>);

impl PrivateCa {
    pub(crate) fn new() -> Self {
        let mut params = rcgen::CertificateParams::default();
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        params.distinguished_name.push(rcgen::DnType::CommonName, "The test's CA");
        Self(
            rcgen::CertifiedIssuer::self_signed(params, rcgen::KeyPair::generate().unwrap())
                .unwrap(),
        )
    }

    /// Writes `ca.pem`, as Windows would.
    pub(crate) fn install(&self, installation: &Installation) {
        std::fs::write(
            installation.path("ca.pem"),
            format!("\u{feff}{}", self.0.pem().replace('\n', "\r\n")),
        )
        .unwrap();
    }

    pub(crate) fn issue(&self, name: &str) -> (rcgen::Certificate, rcgen::KeyPair) {
        let key = rcgen::KeyPair::generate().unwrap();
        // Through a proxy, npm checks an IP address's certificate against `localhost`.
        let names = rcgen::CertificateParams::new([name.into(), "localhost".into()]).unwrap();
        (names.signed_by(&key, &self.0).unwrap(), key)
    }

    /// Puts TLS for `name` before the server at `url`, on the same address. Returns the new URL.
    pub(crate) async fn secure(&self, name: &str, url: &str) -> String {
        let (certificate, key) = self.issue(name);
        let config = rustls::ServerConfig::builder_with_provider(
            rustls::crypto::aws_lc_rs::default_provider().into(),
        )
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.into()], key.serialize_der().try_into().unwrap());
        let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(config.unwrap()));
        let plain: std::net::SocketAddr = url.replace("http://", "").parse().unwrap();
        let listener = TcpListener::bind((plain.ip(), 0)).await.unwrap();
        let url = format!("https://{name}:{}", listener.local_addr().unwrap().port());
        tokio::spawn(async move {
            while let Ok((near, _)) = listener.accept().await {
                let accepting = acceptor.accept(near);
                tokio::spawn(async move {
                    copy_bidirectional(&mut accepting.await?, &mut TcpStream::connect(plain).await?)
                        .await
                });
            }
        });
        url
    }
}
