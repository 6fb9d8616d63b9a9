//! What comes before an agent's work: its repository, its setup command, and its instructions.

use std::collections::BTreeMap;

use serde_json::json;
use serde_json::value::RawValue;

use super::Machine;
use crate::Result;
use crate::acp::{Frame, Method, write};
use crate::session::wishes::{Git, SetupCommand};

#[derive(Debug)]
pub(crate) struct Preparation {
    pub(crate) git: Option<Git>,
    pub(crate) setup: Option<SetupCommand>,
}

#[derive(Debug)]
pub(crate) struct Prepared {
    /// Set if the repository has been cloned, whatever came after.
    pub(crate) base_commit: Option<String>,
    /// Whether the setup command has run.
    pub(crate) outcome: Result<bool>,
    pub(crate) log: Vec<u8>,
}

impl Machine {
    /// Without a repository the command waits for the first turn, since files may still be uploaded.
    pub(super) fn preparation(&self) -> Option<Preparation> {
        let (memory, wishes) = (&self.memory, &self.memory.wishes);
        let git = wishes.git.clone().filter(|_| memory.base_commit.is_none());
        let is_due = !memory.is_set_up && (wishes.git.is_some() || self.turn.is_some());
        let setup = wishes.setup.clone().filter(|_| is_due);
        (git.is_some() || setup.is_some()).then_some(Preparation { git, setup })
    }

    /// Agents read the workspace as they make their session, so the first turn may need a new one.
    pub(super) fn must_begin_again(&self) -> bool {
        !self.memory.prompted && (self.memory.is_refilled || self.preparation().is_some())
    }

    /// The first prompt that an agent gets, with the instructions after it. No file holds them, and
    /// neither does the journal.
    pub(super) fn brief(&mut self, prompt: &Frame) -> Option<Frame> {
        let is_briefed = std::mem::replace(&mut self.is_briefed, true);
        let instructions = self.spec.briefing.instructions.as_ref().filter(|_| !is_briefed)?;
        let text =
            format!("\n\nFollow these instructions throughout this session:\n\n{instructions}");
        let (mut params, block): (BTreeMap<String, &RawValue>, _) =
            (prompt.params().ok()?, write::raw(&json!({ "type": "text", "text": text })));
        let mut blocks: Vec<&RawValue> = serde_json::from_str(params.get("prompt")?.get()).ok()?;
        blocks.push(&block);
        let blocks = write::raw(&blocks);
        params.insert("prompt".into(), &blocks);
        Some(Frame::parse(&write::request(0, Method::Prompt, &params)).ok()?.into_owned())
    }
}
