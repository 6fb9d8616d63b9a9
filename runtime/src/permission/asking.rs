//! The guards that keep an agent asking. No name says whether a mode or an option switches its
//! questions off, so only those that are known not to are allowed.

use serde::Deserialize;
use serde_json::{Map, Value};

/// The modes that are allowed for an agent that lists none, beside the one that it starts in.
const USUAL_MODES: [&str; 5] = ["default", "ask", "plan", "architect", "read-only"];
/// ACP's categories of option that are about the model.
const MODEL_CATEGORIES: [&str; 3] = ["model", "model_config", "thought_level"];

/// Under which settings a kind of agent asks before it acts.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Asking {
    /// The modes in which it asks. It is put back into the first.
    pub modes: Option<Vec<String>>,
    /// The ids of the options that clients may set, beside those about the model.
    pub options: Vec<String>,
    /// The variables that a session may not set. One that ends with `_` stands for all that begin so.
    pub env: Vec<String>,
    /// Laid over the `_meta` with which its sessions are set up.
    pub meta: Map<String, Value>,
}

/// [`Asking`], for one session.
#[derive(Clone, Copy)]
pub(crate) struct Guard<'a> {
    pub(crate) asking: &'a Asking,
    /// The mode that the session's first agent started in.
    pub(crate) first_mode: Option<&'a str>,
}

impl<'a> Guard<'a> {
    /// The allowed modes, the best to go back to first.
    pub(crate) fn modes(self) -> Vec<&'a str> {
        match &self.asking.modes {
            Some(listed) => listed.iter().map(String::as_str).collect(),
            None => self.first_mode.into_iter().chain(USUAL_MODES).collect(),
        }
    }

    pub(crate) fn allows_mode(self, mode: &Value) -> bool {
        mode.as_str().is_some_and(|mode| self.modes().contains(&mode))
    }

    /// Whether a client may give any value to this option, which is not the mode.
    pub(crate) fn allows_option(self, option: &Value) -> bool {
        MODEL_CATEGORIES.iter().any(|category| option["category"] == *category)
            || option["id"] == "model"
            || self.asking.options.iter().any(|id| option["id"] == *id)
    }
}
