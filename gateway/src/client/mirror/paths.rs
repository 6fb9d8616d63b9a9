//! Turning the paths of one folder into those of another, within ACP's messages.

use std::path::Path;

use anyhow::{Context, Result};
use regex::{Captures, Regex};
use serde_json::Value;
use url::Url;

/// Fields that name or mention a file. Those that hold a file's content are left as they are.
const FIELDS: [&str; 5] = ["path", "uri", "title", "text", "file_path"];

pub(super) struct Mapping {
    pattern: Regex,
    /// As a URL, and as a path.
    to: [String; 2],
}

impl Mapping {
    pub(super) fn new(from: &Path, to: &Path) -> Result<Self> {
        let forms = |folder: &Path| {
            let url =
                Url::from_file_path(folder).ok().context("the folder's path is not absolute")?;
            anyhow::Ok([url.into(), folder.display().to_string()])
        };
        let [url, path] = forms(from)?.map(|form| regex::escape(&form));
        // Editors differ in what they escape in a URL.
        let pattern =
            format!(r"(^|[^\w/.~-])(?:({url}|file://{path})|{path})($|[^\w.-]|\.(?:\s|$))");
        Ok(Self { pattern: Regex::new(&pattern)?, to: forms(to)? })
    }

    /// Returns whether it changed anything.
    pub(super) fn apply(&self, value: &mut Value) -> bool {
        match value {
            Value::Array(items) => {
                items.iter_mut().map(|item| self.apply(item)).fold(false, |any, one| any | one)
            }
            Value::Object(fields) => fields.iter_mut().fold(false, |any, (name, value)| {
                any | match (name.as_str(), value) {
                    ("resource", resource) => {
                        resource.get_mut("uri").is_some_and(|uri| self.apply_to_text(uri))
                    }
                    (name, value @ Value::String(_)) => {
                        FIELDS.contains(&name) && self.apply_to_text(value)
                    }
                    (_, value) => self.apply(value),
                }
            }),
            _ => false,
        }
    }

    fn apply_to_text(&self, value: &mut Value) -> bool {
        let Some(text) = value.as_str().filter(|text| self.pattern.is_match(text)) else {
            return false;
        };
        let moved = |found: &Captures| {
            format!("{}{}{}", &found[1], self.to[usize::from(found.get(2).is_none())], &found[3])
        };
        *value = self.pattern.replace_all(text, moved).into();
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_whole_paths_are_mapped_and_never_a_files_content() {
        let mapping = Mapping::new(Path::new("/workspace"), Path::new("/home/my app")).unwrap();
        let message = |root: &str, url: &str| {
            json!([
                { "path": format!("{root}/a.rs"), "newText": "/workspace/a.rs" },
                { "resource": { "uri": format!("{url}/a%20b.rs"), "text": "/workspace" } },
                { "text": format!("See `{root}/a.rs` in {root}. Not /workspaces, /workspace.old or /srv/workspace/b.") },
            ])
        };
        let mut mapped = message("/workspace", "file:///workspace");
        assert!(mapping.apply(&mut mapped));
        assert_eq!(mapped, message("/home/my app", "file:///home/my%20app"));
    }
}
