//! A secret, which a configuration names and never holds.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use secrecy::SecretString;
use serde::Deserialize;

use super::source::{Source, read_text};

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

impl Secret {
    pub(super) fn read(&self, source: &Source) -> Result<SecretString> {
        let text = match self {
            Self::Env { env } => std::env::var(env).map_err(|_| anyhow!("{self} is not set"))?,
            Self::File { file } => read_text(&source.resolve(file))?,
        };
        ensure!(!text.trim().is_empty(), "{self} is empty");
        Ok(text.trim().into())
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
