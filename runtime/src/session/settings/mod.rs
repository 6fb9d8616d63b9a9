//! A session's mode, model and options: followed while it runs, shown on a load, and set again on a
//! wake, since some agents forget them.

mod guard;
mod menu;

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

pub(super) use guard::hide;

use crate::acp::{Frame, Kind, Method, schema};
use crate::permission::Guard;

/// Settings are held in memory, and stored again with each change of the session's record.
pub(super) const MAX_SIZE: usize = 1024 * 1024;
/// How many options are set again on a wake.
const MAX_OPTIONS: usize = 64;

/// Reads a response that may hold settings.
pub(super) fn read_result(response: &Frame<&str>) -> Result<Map<String, Value>, schema::Error> {
    if response.text().len() > MAX_SIZE {
        return Err(schema::Error::new(0, "its settings take more than 1 MiB"));
    }
    response.result()
}

/// The agent's answer to `session/new` without its id, kept up to date.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Settings(Map<String, Value>);

/// One thing that a client can choose, and its value.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Setting {
    Model(Value),
    Option { id: Value, value: Value },
    Mode(Value),
}

impl Settings {
    pub(super) fn from_result(result: Map<String, Value>) -> Self {
        Self(result)
    }

    pub(super) fn to_result(&self, guard: Option<Guard>) -> Value {
        let mut result = self.0.clone();
        if let Some(guard) = guard {
            hide(&mut result, guard);
        }
        result.into()
    }

    fn options(&self) -> impl Iterator<Item = &Value> {
        self.0.get("configOptions").and_then(Value::as_array).into_iter().flatten()
    }

    /// Takes over what a newly started agent reports, and keeps what it does not mention.
    pub(super) fn update_from(&mut self, newer: Self) {
        self.0.extend(newer.0.into_iter().filter(|(_, value)| !value.is_null()));
    }

    /// The current choices. A model comes first, because changing it can change the other options.
    pub(super) fn choices(&self) -> Vec<Setting> {
        let current = |group: &str, field: &str| self.0.get(group)?.get(field).cloned();
        let mut options: Vec<_> = self.options().collect();
        options.sort_by_key(|option| option["category"] != "model");
        let options = options.into_iter().take(MAX_OPTIONS).map(|option| Setting::Option {
            id: option["id"].clone(),
            value: option["currentValue"].clone(),
        });

        let model = current("models", "currentModelId").map(Setting::Model);
        let mode = current("modes", "currentModeId").map(Setting::Mode);
        model.into_iter().chain(options).chain(mode).collect()
    }

    /// The setting that chooses `model`, in whichever way this agent takes that.
    pub(super) fn model_choice(&self, model: &str) -> Setting {
        match self.options().find(|option| menu::is_model(option)) {
            Some(option) => Setting::Option { id: option["id"].clone(), value: model.into() },
            None => Setting::Model(model.into()),
        }
    }

    /// Follows a setting that the agent accepted with `result`.
    pub(super) fn apply(&mut self, setting: &Setting, result: Map<String, Value>) {
        match setting {
            Setting::Model(id) => self.choose("models", "currentModelId", "model", id),
            Setting::Mode(id) => self.choose("modes", "currentModeId", "mode", id),
            Setting::Option { .. } => self.note_update(result),
        }
    }

    /// Follows a message that holds a `currentModeId` or a list of `configOptions`.
    pub(super) fn note_update(&mut self, mut update: Map<String, Value>) {
        if let Some(mode) = update.get("currentModeId") {
            self.choose("modes", "currentModeId", "mode", mode);
        }
        if let Some(Value::Array(options)) = update.remove("configOptions") {
            for (group, field, category) in
                [("modes", "currentModeId", "mode"), ("models", "currentModelId", "model")]
            {
                if let Some(option) = options.iter().find(|option| option["category"] == category) {
                    self.choose(group, field, category, &option["currentValue"]);
                }
            }
            self.0.insert("configOptions".into(), options.into());
        }
    }

    /// An agent may show one choice both in its own group and as an option. They must not disagree,
    /// or a wake would set one and then undo it with the other.
    fn choose(&mut self, group: &str, field: &str, category: &str, value: &Value) {
        if let Some(Value::Object(group)) = self.0.get_mut(group) {
            group.insert(field.into(), value.clone());
        }
        let options = self.0.get_mut("configOptions").and_then(Value::as_array_mut);
        if let Some(option) =
            options.into_iter().flatten().find(|option| option["category"] == category)
        {
            option["currentValue"] = value.clone();
        }
    }
}

impl Setting {
    pub(super) fn is_for(&self, model: &str) -> bool {
        matches!(self, Self::Model(value) | Self::Option { value, .. } if value == model)
    }

    /// What a client's request chooses, if anything.
    pub(super) fn read(request: &Frame) -> crate::Result<Option<Self>> {
        let Kind::Request(method @ (Method::SetMode | Method::SetModel | Method::SetConfigOption)) =
            request.kind()
        else {
            return Ok(None);
        };
        if request.text().len() > MAX_SIZE {
            return Err(crate::Reason::MessageTooLarge.because("a setting may take up to 1 MiB"));
        }
        let mut params: Map<String, Value> = request.params()?;
        let mut field = |name| params.remove(name).unwrap_or_default();
        Ok(Some(match method {
            Method::SetMode => Self::Mode(field("modeId")),
            Method::SetModel => Self::Model(field("modelId")),
            _ => Self::Option { id: field("configId"), value: field("value") },
        }))
    }

    /// The request that chooses it, for the agent's own `session`.
    pub(super) fn request(&self, session: &Option<String>) -> (Method, Value) {
        let (method, mut params) = match self {
            Self::Model(id) => (Method::SetModel, json!({ "modelId": id })),
            Self::Mode(id) => (Method::SetMode, json!({ "modeId": id })),
            Self::Option { id, value: Value::Bool(value) } => (
                Method::SetConfigOption,
                json!({ "configId": id, "type": "boolean", "value": value }),
            ),
            Self::Option { id, value } => {
                (Method::SetConfigOption, json!({ "configId": id, "value": value }))
            }
        };
        params["sessionId"] = json!(session);
        (method, params)
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Model(id) => write!(f, "model {id}"),
            Self::Mode(id) => write!(f, "mode {id}"),
            Self::Option { id, value } => write!(f, "option {id} = {value}"),
        }
    }
}
