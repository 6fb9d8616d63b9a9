//! The certificates of nodes and pods. Each node derives the same authority from the cluster's secret.

use std::sync::Arc;

use aws_lc_rs::hmac;
use aws_lc_rs::signature::Ed25519KeyPair;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, PKCS_ED25519,
};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::SandboxId;

const NODE: &str = "node.acpgate.invalid";
const OWN_MAKING: &str = "the gateway has made these keys and certificates itself";

pub(crate) struct Identity {
    authority: CertifiedIssuer<'static, KeyPair>,
    pub(crate) acceptor: TlsAcceptor,
    pub(crate) connector: TlsConnector,
}

/// All that a pod is given. With it one can answer as that pod, and call nobody.
#[derive(Deserialize, Serialize)]
pub(crate) struct PodCredential {
    #[serde(with = "hex")]
    authority: Vec<u8>,
    #[serde(with = "hex")]
    certificate: Vec<u8>,
    #[serde(with = "hex")]
    key: Vec<u8>,
}

impl Identity {
    pub(crate) fn new(secret: &SecretString) -> Self {
        let seed = hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA256, secret.expose_secret().as_bytes()),
            b"acpgate authority",
        );
        let key = Ed25519KeyPair::from_seed_unchecked(seed.as_ref())
            .expect(OWN_MAKING)
            .to_pkcs8v1()
            .expect(OWN_MAKING);
        let key = KeyPair::from_pkcs8_der_and_sign_algo(&key.as_ref().into(), &PKCS_ED25519)
            .expect(OWN_MAKING);
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.distinguished_name.push(DnType::CommonName, "acpgate");
        let authority = CertifiedIssuer::self_signed(params, key).expect(OWN_MAKING);

        let own = issue(
            &authority,
            NODE,
            &[ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth],
        );
        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .expect(OWN_MAKING);
        let (chain, key) = own.chain_and_key();
        let client = client
            .with_root_certificates(own.roots().expect(OWN_MAKING))
            .with_client_auth_cert(chain, key)
            .expect(OWN_MAKING);
        Self {
            acceptor: own.acceptor().expect(OWN_MAKING),
            connector: Arc::new(client).into(),
            authority,
        }
    }

    pub(crate) fn node_name() -> ServerName<'static> {
        NODE.try_into().expect(OWN_MAKING)
    }

    pub(crate) fn pod_name(id: SandboxId) -> ServerName<'static> {
        format!("{id}.pod.acpgate.invalid").try_into().expect(OWN_MAKING)
    }

    pub(crate) fn credential_for(&self, id: SandboxId) -> PodCredential {
        issue(&self.authority, &Self::pod_name(id).to_str(), &[ExtendedKeyUsagePurpose::ServerAuth])
    }
}

fn issue(
    authority: &CertifiedIssuer<KeyPair>,
    name: &str,
    uses: &[ExtendedKeyUsagePurpose],
) -> PodCredential {
    let (key, mut params) = (
        KeyPair::generate_for(&PKCS_ED25519).expect(OWN_MAKING),
        CertificateParams::new([name.into()]).expect(OWN_MAKING),
    );
    params.extended_key_usages = uses.into();
    let certificate = params.signed_by(&key, authority).expect(OWN_MAKING);
    PodCredential {
        authority: authority.der().to_vec(),
        certificate: certificate.der().to_vec(),
        key: key.serialize_der(),
    }
}

fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

impl PodCredential {
    /// It lets in only nodes.
    pub(crate) fn acceptor(&self) -> Option<TlsAcceptor> {
        let nodes = WebPkiClientVerifier::builder_with_provider(self.roots()?.into(), provider())
            .build()
            .ok()?;
        let server = ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .ok()?;
        let (chain, key) = self.chain_and_key();
        Some(
            Arc::new(server.with_client_cert_verifier(nodes).with_single_cert(chain, key).ok()?)
                .into(),
        )
    }

    fn roots(&self) -> Option<RootCertStore> {
        let mut roots = RootCertStore::empty();
        roots.add(self.authority.clone().into()).ok().map(|()| roots)
    }

    fn chain_and_key(&self) -> (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>) {
        (vec![self.certificate.clone().into()], PrivatePkcs8KeyDer::from(self.key.clone()).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shakes(
        connector: &TlsConnector,
        name: ServerName<'static>,
        acceptor: &TlsAcceptor,
    ) -> bool {
        let (near, far) = tokio::io::duplex(1 << 16);
        let (client, server) = tokio::join!(connector.connect(name, near), acceptor.accept(far));
        client.is_ok() && server.is_ok()
    }

    #[tokio::test]
    async fn a_node_reaches_its_own_cluster_and_a_pods_credential_is_good_for_that_pod_alone() {
        let [node, peer, stranger] =
            ["secret", "secret", "other"].map(|secret| Identity::new(&secret.into()));
        assert!(shakes(&node.connector, Identity::node_name(), &peer.acceptor).await);
        assert!(!shakes(&stranger.connector, Identity::node_name(), &peer.acceptor).await);

        let id = SandboxId::random();
        let (credential, pod) =
            (peer.credential_for(id), peer.credential_for(id).acceptor().unwrap());
        assert!(shakes(&node.connector, Identity::pod_name(id), &pod).await);
        assert!(!shakes(&node.connector, Identity::pod_name(SandboxId::random()), &pod).await);
        assert!(!shakes(&node.connector, Identity::node_name(), &pod).await);

        let (chain, key) = credential.chain_and_key();
        let client = ClientConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        let thief = Arc::new(
            client
                .with_root_certificates(credential.roots().unwrap())
                .with_client_auth_cert(chain, key)
                .unwrap(),
        );
        assert!(!shakes(&thief.into(), Identity::node_name(), &peer.acceptor).await);
    }
}
