//! The text of a configuration, and errors that point into it.

use std::fmt::Display;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow};
use serde::de::DeserializeOwned;
use toml::de::{DeArray, DeTable};

pub(super) struct Source {
    name: String,
    text: String,
    /// Where relative paths start.
    folder: PathBuf,
    /// Otherwise a key that cannot be read counts as empty.
    pub(super) needs_keys: bool,
}

impl Source {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let folder = std::path::absolute(path)?.parent().map(Path::to_owned).unwrap_or_default();
        Ok(Self {
            name: path.display().to_string(),
            text: read_text(path)?,
            folder,
            needs_keys: true,
        })
    }

    /// Stands in for a file when there is none.
    pub(super) fn empty() -> Self {
        Self {
            name: "the default configuration".into(),
            text: String::new(),
            folder: PathBuf::new(),
            needs_keys: true,
        }
    }

    pub(super) fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let syntax =
            |error: toml::de::Error| anyhow!("{}: {}", self.place(error.span()), error.message());
        let document = toml::Deserializer::parse(&self.text).map_err(syntax)?;
        serde_path_to_error::deserialize(document).map_err(|error| {
            anyhow!(
                "{}: {}: {}",
                self.place(error.inner().span()),
                error.path(),
                error.inner().message()
            )
        })
    }

    /// An error about `key`, at its line or else that of the nearest table around it.
    pub(super) fn error(&self, key: &[&str], problem: impl Display) -> Error {
        let document = DeTable::parse(&self.text).ok();
        let (mut table, mut span) = (document.as_ref().map(|document| document.get_ref()), None);
        let mut list = None;
        for name in key {
            let item = || {
                list.and_then(|list: &DeArray| list.get(name.parse::<usize>().ok()?))
                    .map(|item| (item.span(), item))
            };
            let field = table
                .and_then(|table| table.get_key_value(*name))
                .map(|(name, value)| (name.span(), value));
            let Some((place, value)) = field.or_else(item) else { break };
            (table, list, span) =
                (value.get_ref().as_table(), value.get_ref().as_array(), Some(place));
        }
        anyhow!("{}: {}: {problem:#}", self.place(span), key.join("."))
    }

    pub(super) fn resolve(&self, path: &Path) -> PathBuf {
        self.folder.join(path)
    }

    fn place(&self, span: Option<Range<usize>>) -> String {
        match span.and_then(|span| self.text.get(..span.start)) {
            Some(before) => format!("{}:{}", self.name, before.matches('\n').count() + 1),
            None => self.name.clone(),
        }
    }
}

/// Reads a UTF-8 file, without the byte order mark that some editors add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}
