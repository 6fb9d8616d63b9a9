//! Keeping a session's settings to those under which its agent asks for permission.

use serde_json::{Map, Value};

use super::{Setting, Settings};
use crate::permission::Guard;
use crate::tail::excerpt;
use crate::{Reason, Result};

/// An agent shows its mode in a group of its own, as an option, or both.
pub(super) fn is_mode(option: &Value) -> bool {
    option["category"] == "mode" || option["id"] == "mode"
}

/// Takes what a client may not choose out of a result or an update. Returns whether there was any.
pub(in crate::session) fn hide(settings: &mut Map<String, Value>, guard: Guard) -> bool {
    let mut has_hidden = false;
    let mut retain = |list: Option<&mut Value>, keep: &dyn Fn(&Value) -> bool| {
        if let Some(Value::Array(list)) = list {
            has_hidden |= list.extract_if(.., |item| !keep(item)).count() > 0;
        }
    };
    let modes = settings.get_mut("modes").and_then(|modes| modes.get_mut("availableModes"));
    retain(modes, &|mode| guard.allows_mode(&mode["id"]));
    retain(settings.get_mut("configOptions"), &|option| {
        is_mode(option) || guard.allows_option(option)
    });
    let options = settings.get_mut("configOptions").and_then(Value::as_array_mut);
    for option in options.into_iter().flatten().filter(|option| is_mode(option)) {
        // A group of values has no value of its own.
        let is_allowed =
            |item: &Value| item.get("value").is_none_or(|mode| guard.allows_mode(mode));
        retain(option.get_mut("options"), &is_allowed);
        for group in option.get_mut("options").and_then(Value::as_array_mut).into_iter().flatten() {
            retain(group.get_mut("options"), &is_allowed);
        }
    }
    has_hidden
}

impl Settings {
    /// Refuses a client's choice that could stop the agent asking.
    pub(in crate::session) fn check(&self, setting: &Setting, guard: Guard) -> Result<()> {
        if self.may_restore(setting, guard)
            || (self.mode_in(setting).is_none() && self.choices().contains(setting))
        {
            return Ok(());
        }
        let list = if self.mode_in(setting).is_some() { "modes" } else { "options" };
        let setting = excerpt(&setting.to_string());
        Err(Reason::Forbidden.because(format!(
            "the {setting} could stop the agent asking for permission; an operator can allow it in the agent's asking.{list}"
        )))
    }

    /// Whether this may be set on any agent of the session.
    pub(in crate::session) fn may_restore(&self, setting: &Setting, guard: Guard) -> bool {
        match (self.mode_in(setting), setting) {
            (Some(mode), _) => guard.allows_mode(mode),
            (None, Setting::Option { id, .. }) => {
                self.option(id).is_some_and(|option| guard.allows_option(option))
            }
            (None, _) => true,
        }
    }

    /// The setting that leaves the current mode, if that one is not allowed.
    pub(in crate::session) fn correction(&self, guard: Guard) -> Option<Setting> {
        // The mode's own group comes last, and is the plainest way to set it.
        let is_wrong =
            |setting: &Setting| self.mode_in(setting).is_some_and(|mode| !guard.allows_mode(mode));
        let wrong = self.choices().into_iter().rfind(is_wrong)?;
        let allowed = guard.modes();
        let offered =
            allowed.iter().find(|mode| self.offered_modes().any(|offered| offered == *mode));
        let value = Value::from(offered.or(allowed.first()).copied());
        Some(match wrong {
            Setting::Option { id, .. } => Setting::Option { id, value },
            _ => Setting::Mode(value),
        })
    }

    pub(in crate::session) fn mode(&self) -> Option<String> {
        self.choices().iter().find_map(|setting| self.mode_in(setting)?.as_str().map(String::from))
    }

    pub(in crate::session) fn forbidden_modes(&self, guard: Guard) -> Vec<&Value> {
        self.offered_modes().filter(|mode| !guard.allows_mode(mode)).collect()
    }

    fn offered_modes(&self) -> impl Iterator<Item = &Value> {
        let listed = self.0.get("modes").and_then(|modes| modes["availableModes"].as_array());
        let values = self
            .options()
            .filter(|option| is_mode(option))
            .filter_map(|option| option["options"].as_array());
        listed
            .into_iter()
            .flatten()
            .map(|mode| &mode["id"])
            .chain(values.flatten().map(|item| &item["value"]))
    }

    /// The mode that `setting` chooses, if it chooses one.
    fn mode_in<'s>(&self, setting: &'s Setting) -> Option<&'s Value> {
        match setting {
            Setting::Mode(mode) => Some(mode),
            Setting::Option { id, value } => self.option(id).is_some_and(is_mode).then_some(value),
            Setting::Model(_) => None,
        }
    }

    fn option(&self, id: &Value) -> Option<&Value> {
        self.options().find(|option| option["id"] == *id)
    }
}
