//! Encryption of what a session stores outside its journal.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce};
use aws_lc_rs::hkdf::{HKDF_SHA256, Salt};
use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::acp::write;
use crate::{Context, Reason, Result, SessionId};

/// AES-256-GCM, under a key of its own for each session, so that random nonces never run short
/// and one session's data cannot stand in for another's.
pub(crate) struct Sealer(SecretString);

impl Sealer {
    pub(crate) fn new(secret: SecretString) -> Self {
        Self(secret)
    }

    /// Returns the ciphertext and its tag, followed by the nonce.
    pub(crate) fn seal(&self, session: SessionId, value: &impl Serialize) -> Vec<u8> {
        let nonce: [u8; NONCE_LEN] = rand::random();
        let mut bytes = Vec::new();
        write::json_into(value, &mut bytes);
        self.key(session)
            .seal_in_place_append_tag(Nonce::from(&nonce), Aad::empty(), &mut bytes)
            .expect("AES-GCM takes any input that fits in memory");
        bytes.extend(nonce);
        bytes
    }

    pub(crate) fn open<T: DeserializeOwned>(&self, session: SessionId, sealed: &[u8]) -> Result<T> {
        let open = || {
            let (bytes, nonce) = sealed.split_last_chunk::<NONCE_LEN>()?;
            let mut bytes = bytes.to_vec();
            let json = self
                .key(session)
                .open_in_place(Nonce::from(nonce), Aad::empty(), &mut bytes)
                .ok()?;
            serde_json::from_slice(json).ok()
        };
        open()
            .ok_or("the store's key is not the one that it was written with")
            .or_fail(Reason::StoreFailed, "the session's setup cannot be decrypted")
    }

    fn key(&self, session: SessionId) -> LessSafeKey {
        let secret = Salt::new(HKDF_SHA256, &session.0).extract(self.0.expose_secret().as_bytes());
        let key =
            secret.expand(&[b"acpgate session"], &AES_256_GCM).expect("32 bytes is a valid length");
        LessSafeKey::new(key.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_and_session_open_what_was_sealed() {
        let (sealer, session) = (Sealer::new("key".into()), SessionId::random());
        let sealed = sealer.seal(session, &"hunter2");

        assert!(memchr::memmem::find(&sealed, b"hunter2").is_none());
        assert_eq!(sealer.open::<String>(session, &sealed).unwrap(), "hunter2");
        assert!(sealer.open::<String>(SessionId::random(), &sealed).is_err());
        assert!(Sealer::new("other".into()).open::<String>(session, &sealed).is_err());
    }
}
