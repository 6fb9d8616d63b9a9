//! Encryption of what a session stores outside its journal.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use aws_lc_rs::hmac;
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::acp::write;
use crate::{Context, Owner, Reason, Result, SessionId};

/// AES-256-GCM, under a key of its own for each scope (a session's id or a tenant's name), so
/// that random nonces never run short and one's data cannot stand in for another's.
pub(crate) struct Sealer(SecretString);

impl Sealer {
    pub(crate) fn new(secret: SecretString) -> Self {
        Self(secret)
    }

    /// Returns the ciphertext and its tag, followed by the nonce.
    pub(crate) fn seal(&self, scope: &[u8], mut bytes: Vec<u8>) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] = rand::random();
        self.key(scope)
            .seal_in_place_append_tag(Nonce::from(&nonce), Aad::empty(), &mut bytes)
            .expect("AES-GCM takes any input that fits in memory");
        bytes.extend(nonce);
        bytes
    }

    pub(crate) fn open(&self, scope: &[u8], mut sealed: Vec<u8>) -> Result<Vec<u8>> {
        let size = sealed
            .split_last_chunk_mut::<NONCE_LEN>()
            .and_then(|(bytes, nonce)| {
                self.key(scope).open_in_place(Nonce::from(&*nonce), Aad::empty(), bytes).ok()
            })
            .ok_or("the store's key is not the one that it was written with")
            .or_fail(Reason::StoreFailed, "what is stored of it cannot be decrypted")?
            .len();
        sealed.truncate(size);
        Ok(sealed)
    }

    pub(crate) fn seal_json(&self, scope: &[u8], value: &impl Serialize) -> Vec<u8> {
        self.seal(scope, write::json(value))
    }

    pub(crate) fn open_json<T: DeserializeOwned>(
        &self,
        scope: &[u8],
        sealed: Vec<u8>,
    ) -> Result<T> {
        serde_json::from_slice(&self.open(scope, sealed)?)
            // The parser's own error could quote a secret.
            .map_err(|error| format!("column {}", error.column()))
            .or_fail(Reason::StoreFailed, "what is stored of it is damaged")
    }

    /// The same id for the same request of the same owner, and as unguessable as a random one.
    pub(crate) fn session_id(&self, owner: &Owner, agent: &str, key: &str) -> SessionId {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, self.0.expose_secret().as_bytes());
        let request = json!(["session id", owner.issuer, owner.tenant, owner.subject, agent, key]);
        let tag = hmac::sign(&secret, request.to_string().as_bytes());
        SessionId(std::array::from_fn(|at| tag.as_ref()[at]))
    }

    fn key(&self, scope: &[u8]) -> LessSafeKey {
        let secret = Salt::new(HKDF_SHA256, scope).extract(self.0.expose_secret().as_bytes());
        let key =
            secret.expand(&[b"acpgate store"], &AES_256_GCM).expect("32 bytes is a valid length");
        LessSafeKey::new(key.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_and_session_open_what_was_sealed() {
        let (sealer, session) = (Sealer::new("key".into()), b"one");
        let sealed = sealer.seal(session, "hunter2".into());

        assert!(memchr::memmem::find(&sealed, b"hunter2").is_none());
        assert_eq!(sealer.open(session, sealed.clone()).unwrap(), b"hunter2");
        assert!(sealer.open(b"two", sealed.clone()).is_err());
        assert!(Sealer::new("other".into()).open(session, sealed).is_err());
    }
}
