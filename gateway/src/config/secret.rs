//! A secret, which a configuration names and never holds.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use secrecy::SecretString;
use serde::Deserialize;

use super::source::{Source, read_text};

const REREAD_AFTER: Duration = Duration::from_secs(1);

/// Untagged, so that the error for a key that was pasted in does not quote it.
#[derive(Debug, Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"give a secret as { env = "NAME" } or { file = "PATH" }"#
)]
pub(super) enum Secret {
    Env { env: String },
    File { file: PathBuf },
}

/// A text that may be a secret.
#[derive(Debug, Deserialize)]
#[serde(
    untagged,
    expecting = r#"give a text, or a secret as { env = "NAME" } or { file = "PATH" }"#
)]
pub(super) enum Text {
    Plain(String),
    Secret(Secret),
}

impl Text {
    pub(super) fn read(&self, source: &Source) -> Result<SecretString> {
        match self {
            Self::Plain(text) => Ok(text.as_str().into()),
            Self::Secret(secret) => secret.read(source),
        }
    }
}

/// A secret for a header. One from a file follows that file.
pub(crate) struct Key {
    file: Option<PathBuf>,
    /// With when it was read.
    last: Mutex<(SecretString, Instant)>,
}

impl Key {
    pub(crate) fn get(&self) -> SecretString {
        let (secret, read) = &mut *self.last.lock();
        if let Some(file) = self.file.as_ref().filter(|_| read.elapsed() >= REREAD_AFTER) {
            *read = Instant::now();
            // A file that is being replaced may be missing or empty for a moment.
            match read_text(file).and_then(|text| one_line(&text)) {
                Ok(new) => *secret = new,
                Err(error) => {
                    tracing::warn!(file = %file.display(), error = format!("{error:#}"), "a key keeps its last value")
                }
            }
        }
        secret.clone()
    }
}

fn one_line(text: &str) -> Result<SecretString> {
    let text = text.trim_start_matches('\u{feff}').trim();
    ensure!(!text.is_empty(), "it is empty");
    ensure!(
        text.bytes().all(|byte| byte.is_ascii_graphic() || byte == b' '),
        "it must be one line of ASCII"
    );
    Ok(text.into())
}

impl Secret {
    pub(super) fn key(&self, source: &Source) -> Result<Key> {
        let file = if let Self::File { file } = self { Some(source.resolve(file)) } else { None };
        Ok(Key { file, last: (self.read_key(source)?, Instant::now()).into() })
    }

    pub(super) fn read_key(&self, source: &Source) -> Result<SecretString> {
        self.read(source)
            .or_else(|error| if source.needs_keys { Err(error) } else { Ok("".into()) })
    }

    pub(super) fn read(&self, source: &Source) -> Result<SecretString> {
        let text = match self {
            Self::Env { env } => std::env::var(env).map_err(|_| anyhow!("{self} is not set"))?,
            Self::File { file } => read_text(&source.resolve(file))?,
        };
        one_line(&text).with_context(|| self.to_string())
    }
}

impl std::fmt::Display for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Env { env } => f.write_str(env),
            Self::File { file } => file.display().fmt(f),
        }
    }
}
