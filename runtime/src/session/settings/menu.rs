//! An agent's models, modes and options, in one shape whichever way it gave them.

use serde_json::{Value, json};

use super::Settings;
use super::guard::is_mode;
use crate::permission::Guard;
use crate::settings::AgentSpec;

impl Settings {
    /// What a client could choose in a new session of `spec`, which these are the settings of.
    pub(crate) fn menu(&self, spec: &AgentSpec) -> Value {
        let first_mode = self.mode();
        let guard = Guard { asking: &spec.asking, first_mode: first_mode.as_deref() };
        let guard = spec.permissions.need_asking().then_some(guard);
        let mut start = self.clone();
        if let Some(correction) = guard.and_then(|guard| self.correction(guard)) {
            start.assume(&correction);
        }
        let shown = start.to_result(guard);

        let options = || items(&shown["configOptions"]);
        let (models, model) = match options().find(|option| is_model(option)) {
            Some(option) => (values(option), &option["currentValue"]),
            None => (
                choices(items(&shown["models"]["availableModels"]), "modelId"),
                &shown["models"]["currentModelId"],
            ),
        };
        let (modes, mode) = match options().find(|option| is_mode(option)) {
            Some(option) => (values(option), &option["currentValue"]),
            None => (
                choices(items(&shown["modes"]["availableModes"]), "id"),
                &shown["modes"]["currentModeId"],
            ),
        };
        let others = options().filter(|option| !is_model(option) && !is_mode(option)).map(|option| {
            json!({
                "id": option["id"], "name": option["name"], "description": option["description"],
                "category": option["category"], "type": option["type"],
                "default": option["currentValue"], "values": values(option),
            })
        });
        json!({ "models": models, "defaultModel": model, "modes": modes, "defaultMode": mode, "options": Value::from_iter(others) })
    }

    fn assume(&mut self, correction: &super::Setting) {
        if let super::Setting::Mode(mode) | super::Setting::Option { value: mode, .. } = correction
        {
            self.choose("modes", "currentModeId", "mode", mode);
        }
    }
}

pub(super) fn is_model(option: &Value) -> bool {
    option["category"] == "model" || option["id"] == "model"
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// An option's values may come in groups.
fn values(option: &Value) -> Value {
    let flat = items(&option["options"]).flat_map(|item| {
        item["options"].as_array().map_or(std::slice::from_ref(item), Vec::as_slice)
    });
    choices(flat, "value")
}

fn choices<'a>(list: impl Iterator<Item = &'a Value>, id: &str) -> Value {
    list.map(
        |item| json!({ "id": item[id], "name": item["name"], "description": item["description"] }),
    )
    .collect()
}
