//! What the broker knows of a tool call. A permission request is only a patch, so the updates
//! before it count too.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};

use serde::Deserialize;
use serde_json::value::RawValue;

use super::command::Command;
use crate::acp::Frame;
use crate::acp::schema::ToolKind;
use crate::tail::excerpt;

/// How much is read of one call, and how much is kept of a session's open calls.
const MAX_CALL: usize = 256 * 1024;
const MAX_KEPT: usize = 4 * MAX_CALL;
const MAX_OPEN: usize = 256;
/// The names under which agents' tools take a shell command, and a path.
const COMMAND_KEYS: [&str; 2] = ["command", "cmd"];
const PATH_KEYS: [&str; 6] =
    ["path", "file_path", "filePath", "filepath", "notebook_path", "absolute_path"];

/// A `tool_call`, a `tool_call_update`, or the `toolCall` of a request.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Patch<'a> {
    session_update: Option<String>,
    tool_call_id: String,
    kind: Option<ToolKind>,
    title: Option<String>,
    #[serde(borrow)]
    status: Option<Cow<'a, str>>,
    #[serde(borrow)]
    raw_input: Option<&'a RawValue>,
    locations: Option<Vec<Placed>>,
    content: Option<Vec<Placed>>,
}

/// A location, or a piece of content such as a diff.
#[derive(Deserialize)]
struct Placed {
    path: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ToolCall {
    pub(crate) id: String,
    pub(crate) title: Option<String>,
    /// The kind that the agent gave it.
    pub(super) label: ToolKind,
    commands: Vec<Command>,
    /// Some of it could not be read, or was too large to be, so it may be anything.
    pub(super) is_opaque: bool,
    /// From its input, its locations and its content.
    paths: [Vec<String>; 3],
}

impl ToolCall {
    pub(crate) fn kind(&self) -> ToolKind {
        if !self.commands.is_empty() { ToolKind::Execute } else { self.label }
    }

    /// Some agents give their command only as the title.
    pub(super) fn commands(&self) -> Cow<'_, [Command]> {
        match (&self.commands[..], self.label) {
            ([], ToolKind::Execute) => {
                vec![Command::Line(self.title.clone().unwrap_or_default())].into()
            }
            (commands, _) => commands.into(),
        }
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &str> {
        self.paths.iter().flatten().map(String::as_str)
    }

    fn apply(&mut self, patch: Patch) {
        self.id = patch.tool_call_id;
        self.label = patch.kind.unwrap_or(self.label);
        self.title = patch.title.or(self.title.take());
        let [input, locations, content] = &mut self.paths;
        // OpenCode's request to read a file has an empty input and no location, after its update had both.
        if let Some(raw) = patch.raw_input.filter(|raw| raw.get() != "{}") {
            let fields: Option<BTreeMap<String, &RawValue>> = read(raw);
            self.is_opaque |= fields.is_none() && raw.get().starts_with('{');
            let values = |keys: &'static [&str]| {
                let values = keys.iter().filter_map(|key| fields.as_ref()?.get(*key).copied());
                values.filter(|value| value.get() != "null")
            };
            self.is_opaque |= values(&COMMAND_KEYS).any(|value| read::<Command>(value).is_none())
                || values(&PATH_KEYS).any(|value| read::<String>(value).is_none());
            self.commands =
                values(&COMMAND_KEYS).map(|value| read(value).unwrap_or_default()).collect();
            *input = values(&PATH_KEYS).filter_map(read).collect();
        }
        for (paths, places) in [(locations, patch.locations), (content, patch.content)] {
            if let Some(places) = places.filter(|places| !places.is_empty()) {
                *paths = places.into_iter().filter_map(|place| place.path).collect();
            }
        }
        if self.size() > MAX_CALL {
            let commands = Vec::from_iter(self.commands.first().map(|_| Command::default()));
            *self = Self {
                id: excerpt(&self.id),
                label: self.label,
                commands,
                is_opaque: true,
                ..Self::default()
            };
        }
    }

    fn size(&self) -> usize {
        let texts = self.paths().chain(self.title.as_deref()).chain([&*self.id]);
        texts.map(|text| size_of::<String>() + text.len()).sum::<usize>()
            + self.commands.iter().map(Command::size).sum::<usize>()
    }
}

fn read<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> Option<T> {
    serde_json::from_str(raw.get()).ok()
}

/// The calls that have not ended, oldest first.
#[derive(Debug, Default)]
pub(crate) struct ToolCalls(VecDeque<Open>);

#[derive(Debug)]
struct Open {
    /// The number of its first entry in the journal.
    seq: u64,
    size: usize,
    call: ToolCall,
}

impl ToolCalls {
    /// Follows the update that is the entry `seq`.
    pub(crate) fn note(&mut self, seq: u64, frame: &Frame<&str>) {
        #[derive(Deserialize)]
        struct Params<'a> {
            #[serde(borrow)]
            update: Patch<'a>,
        }
        let Ok(Params { update }) = frame.params() else { return };
        let known = self.0.iter().position(|open| open.call.id == update.tool_call_id);
        if matches!(update.status.as_deref(), Some("completed" | "failed")) {
            return drop(known.and_then(|at| self.0.remove(at)));
        }
        let at = known.unwrap_or_else(|| {
            self.0.push_back(Open { seq, size: 0, call: ToolCall::default() });
            self.0.len() - 1
        });
        let open = &mut self.0[at];
        if update.session_update.as_deref() == Some("tool_call") {
            // Some agents use an id again.
            open.call = ToolCall::default();
        }
        open.call.apply(update);
        open.size = open.call.size();

        let mut size: usize = self.0.iter().map(|open| open.size).sum();
        while size > MAX_KEPT || self.0.len() > MAX_OPEN {
            size -= self.0.pop_front().map_or(size, |oldest| oldest.size);
        }
    }

    /// The call that a request is about.
    pub(crate) fn patched(&self, patch: Patch) -> ToolCall {
        let known = self.0.iter().find(|open| open.call.id == patch.tool_call_id);
        let mut call = known.map(|open| open.call.clone()).unwrap_or_default();
        call.apply(patch);
        call
    }

    /// The entry from which the journal says all that is known here.
    pub(crate) fn since(&self) -> Option<u64> {
        self.0.front().map(|oldest| oldest.seq)
    }
}
