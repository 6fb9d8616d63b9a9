//! A report, for a terminal.

use acpgate_runtime::install::{Item, Report};
use serde_json::json;

use crate::terminal::{columns, inert, inert_line};

/// The whole report also has the backend, and what each agent needs.
pub(super) fn of(report: &Report, is_whole: bool) -> String {
    let mut items = Vec::from_iter(is_whole.then_some(("", &report.backend)));
    for found in &report.agents {
        items.push(("", &found.agent));
        items.extend(found.needs.iter().filter(|_| is_whole).map(|need| ("  ", need)));
    }
    let head = ["NAME", "VERSION", "SOURCE", "STATE", "REMEDY"].map(String::from);
    let rows = columns(
        [head].into_iter().chain(items.iter().map(|(indent, item)| cells(indent, item))).collect(),
    );
    let details = [None].into_iter().chain(items.iter().map(|(_, item)| item.detail.as_deref()));

    let mut text = String::new();
    for (line, detail) in rows.iter().zip(details) {
        text.extend([line, "\n"]);
        text.extend(
            inert(detail.unwrap_or_default()).lines().flat_map(|line| ["    ", line, "\n"]),
        );
    }
    text
}

fn cells(indent: &str, item: &Item) -> [String; 5] {
    let [source, state] = [json!(item.source), json!(item.state)]
        .map(|word| word.as_str().unwrap_or_default().replace('_', " "));
    let [version, remedy] =
        [&item.version, &item.remedy].map(|text| inert_line(text.as_deref().unwrap_or_default()));
    [format!("{indent}{}", item.name), version, source, state, remedy]
}
