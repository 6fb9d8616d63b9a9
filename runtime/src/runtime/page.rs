//! A page of a list.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const USUAL: usize = 100;
const MOST: usize = 1000;

#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(rename = "PageOf{T}")]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Give it as `cursor` for what comes after these.
    pub next_cursor: Option<String>,
    pub has_more: bool,
}

/// How many items a page has, if its caller asked for `limit`.
pub fn page_size(limit: Option<usize>) -> usize {
    limit.unwrap_or(USUAL).clamp(1, MOST)
}

impl<T> Page<T> {
    /// `found` has more than `size` if there are more, and each comes with its cursor.
    pub fn of(mut found: Vec<(String, T)>, size: usize, cursor: Option<String>) -> Self {
        let has_more = found.len() > size;
        found.truncate(size);
        let next_cursor = found.last().map(|(cursor, _)| cursor.clone()).or(cursor);
        Self { items: found.into_iter().map(|(_, item)| item).collect(), next_cursor, has_more }
    }
}
