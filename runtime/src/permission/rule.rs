//! An operator's rules. One that allows must be sure that it applies; one that denies or asks
//! applies if it may.

use std::path::{Component, Path, PathBuf};

use globset::{GlobBuilder, GlobSet};
use serde::Deserialize;
use serde_json::json;

use super::ToolCall;
use super::command::Command;
use crate::acp::schema::ToolKind;
use crate::sandbox::{HOME, WORKSPACE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Action {
    Allow,
    Ask,
    Deny,
}

/// It applies to a call that meets all of its conditions.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "Written")]
pub struct Rule {
    action: Action,
    kind: Option<ToolKind>,
    title: Option<GlobSet>,
    command: Option<Words>,
    path: Option<GlobSet>,
}

#[derive(Clone, Debug)]
struct Words {
    words: Vec<String>,
    /// It ended with `*`, which stands for any further arguments.
    is_open: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    action: Action,
    kind: Option<String>,
    title: Option<String>,
    command: Option<String>,
    path: Option<String>,
}

impl TryFrom<Written> for Rule {
    type Error = String;

    fn try_from(Written { action, kind, title, command, path }: Written) -> Result<Self, String> {
        if [&kind, &title, &command, &path].iter().all(|condition| condition.is_none()) {
            return Err("a rule needs a kind, a title, a command or a path".into());
        }
        let kind = kind.map(|name| {
            // ACP reads a kind that it does not know as `other`.
            let kind: Option<ToolKind> = serde_json::from_value(json!(name)).ok();
            kind.filter(|kind| json!(kind) == name).ok_or_else(|| {
                format!("{name:?} is not one of read, edit, delete, move, search, execute, think, fetch, switch_mode, other")
            })
        });
        let command = command.map(|line| {
            let mut words = Command::Line(line)
                .simple()
                .ok_or("a rule's command is one program and its arguments")?;
            let is_open = words.pop_if(|word| word == "*").is_some();
            match words.iter().any(|word| word.contains('*')) {
                true => Err("in a rule's command, * can only be the last word"),
                false => Ok(Words { words, is_open }),
            }
        });
        let globs = |patterns: &[PathBuf], is_path| {
            let globs = patterns.iter().map(|pattern| {
                GlobBuilder::new(&pattern.to_string_lossy()).literal_separator(is_path).build()
            });
            globs
                .collect::<Result<Vec<_>, _>>()
                .and_then(GlobSet::new)
                .map_err(|error| error.to_string())
        };
        Ok(Self {
            action,
            kind: kind.transpose()?,
            title: title.map(|title| globs(&[title.into()], false)).transpose()?,
            command: command.transpose()?,
            path: path
                .map(|path| globs(&[resolve(&path), resolve(&path).join("**")], true))
                .transpose()?,
        })
    }
}

impl Rule {
    pub(super) fn restricts(&self) -> bool {
        self.action != Action::Allow
    }

    pub(super) fn applies(&self, action: Action, call: &ToolCall) -> bool {
        self.action == action
            && if self.restricts() { self.may_cover(call) } else { self.surely_covers(call) }
    }

    fn covers_title(&self, call: &ToolCall) -> bool {
        self.title
            .as_ref()
            .is_none_or(|glob| call.title.as_ref().is_some_and(|title| glob.is_match(title)))
    }

    fn may_cover(&self, call: &ToolCall) -> bool {
        let mentions =
            |rule: &Words| call.commands().iter().any(|command| command.mentions(&rule.words));
        let covers_text = || {
            self.covers_title(call)
                && self.command.as_ref().is_none_or(mentions)
                && self
                    .path
                    .as_ref()
                    .is_none_or(|glob| call.paths().any(|path| glob.is_match(resolve(path))))
        };
        self.kind.is_none_or(|kind| kind == call.kind() || kind == call.label)
            && (call.is_opaque || covers_text())
    }

    fn surely_covers(&self, call: &ToolCall) -> bool {
        let covers_command = |command: &Command| match (command.simple(), &self.command) {
            (Some(words), Some(rule)) if rule.is_open => words.starts_with(&rule.words),
            (Some(words), Some(rule)) => words == rule.words,
            // Neither a title nor a path says what a command does.
            (Some(_), None) => self.kind.is_some(),
            (None, _) => false,
        };
        // A model can put a command or a path into the input of any tool, which then ignores it.
        let (covers_commands, is_meant) = match &*call.commands() {
            [] => (self.command.is_none(), call.label != ToolKind::Other || self.kind.is_some()),
            commands => (
                commands.iter().all(covers_command),
                matches!(call.label, ToolKind::Execute | ToolKind::Read | ToolKind::Search),
            ),
        };
        // Behind a link, `..` leads elsewhere than it seems to.
        let is_direct =
            |path: &str| Path::new(path).components().all(|part| part != Component::ParentDir);
        let covers_paths = |glob: &GlobSet| {
            call.paths().next().is_some()
                && call.paths().all(|path| is_direct(path) && glob.is_match(resolve(path)))
        };
        !call.is_opaque
            && (is_meant || self.title.is_some())
            && self.kind.is_none_or(|kind| kind == call.kind())
            && self.covers_title(call)
            && covers_commands
            && self.path.as_ref().is_none_or(covers_paths)
    }
}

/// The absolute path that an agent means, without asking any file system.
fn resolve(path: &str) -> PathBuf {
    let (mut resolved, rest) = match Path::new(path).strip_prefix("~") {
        Ok(rest) => (PathBuf::from(HOME), rest),
        Err(_) => (PathBuf::from(WORKSPACE), Path::new(path)),
    };
    for part in rest.components() {
        match part {
            Component::ParentDir => _ = resolved.pop(),
            Component::CurDir => {}
            _ => resolved.push(part),
        }
    }
    resolved
}
