//! Certificates and keys, from PEM files.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use serde::Deserialize;

use super::source::{Source, read_text};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Tls {
    cert: PathBuf,
    key: PathBuf,
}

impl Tls {
    pub(super) fn load(&self, source: &Source) -> Result<CertifiedKey> {
        let chain = certificates(&source.resolve(&self.cert))
            .map_err(|problem| source.error(&["tls", "cert"], problem))?;
        let key = read_text(&source.resolve(&self.key)).and_then(|pem| {
            // The parser's own errors quote the file.
            let key = PrivateKeyDer::from_pem_slice(pem.as_bytes())
                .ok()
                .context("the file holds no unencrypted PEM private key")?;
            let provider = rustls::crypto::aws_lc_rs::default_provider();
            CertifiedKey::from_der(chain, key, &provider).context("it is not the certificate's key")
        });
        key.map_err(|problem| source.error(&["tls", "key"], problem))
    }
}

pub(super) fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    // Files that were joined may each have brought a byte order mark.
    let pem = read_text(path)?.replace('\u{feff}', "");
    let chain: Vec<_> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()?;
    Some(chain).filter(|chain| !chain.is_empty()).context("the file holds no PEM certificate")
}
