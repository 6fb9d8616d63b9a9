//! An agent's questions, put to the person at the terminal one at a time.

use std::collections::VecDeque;
use std::future::pending;
use std::io;

use anyhow::Result;
use rustix::termios::{QueueSelector, tcflush};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::screen::Screen;

pub(super) struct Questions {
    open: VecDeque<Value>,
    /// The first is on the screen.
    is_shown: bool,
    approves_all: bool,
    /// A read of one line, which gives nothing at the end of stdin. It cannot be called off.
    typing: Option<JoinHandle<Option<String>>>,
    /// That read began for a question that has been withdrawn, so its line answers nothing.
    is_stale: bool,
}

impl Questions {
    pub(super) fn new(approves_all: bool) -> Self {
        Self { open: VecDeque::new(), is_shown: false, approves_all, typing: None, is_stale: false }
    }

    pub(super) fn push(&mut self, request: Value) {
        self.open.push_back(request);
    }

    pub(super) fn withdraw(&mut self, id: &Value) {
        if self.open.front().is_some_and(|first| first["id"] == *id) {
            (self.is_shown, self.is_stale) = (false, self.typing.is_some());
        }
        self.open.retain(|request| request["id"] != *id);
    }

    /// Waits for the response to the first question. Cancel-safe.
    pub(super) async fn answer(&mut self, screen: &mut Screen) -> Result<Value> {
        loop {
            let Some(request) = self.open.front() else { return pending().await };
            let options = request["params"]["options"].as_array().map_or(&[][..], Vec::as_slice);
            if !std::mem::replace(&mut self.is_shown, true) {
                screen.question(&request["params"], !self.approves_all)?;
            }
            let picked = if self.approves_all {
                pick(options, "yes").flatten()
            } else {
                let typing = self.typing.get_or_insert_with(|| {
                    // What was typed before the question appeared is no answer to it.
                    tcflush(io::stdin(), QueueSelector::IFlush).ok();
                    tokio::task::spawn_blocking(|| io::stdin().lines().next()?.ok())
                });
                let line = typing.await?;
                let is_stale = std::mem::take(&mut self.is_stale);
                self.typing = None;
                match line.map(|line| pick(options, &line).filter(|_| !is_stale)) {
                    Some(Some(picked)) => picked,
                    Some(None) => {
                        screen.ask_again(is_stale)?;
                        continue;
                    }
                    None => {
                        screen.remark(
                            "There is nobody to ask, since stdin has ended. --yes approves all.",
                        )?;
                        pick(options, "no").flatten()
                    }
                }
            };
            let outcome = picked.map_or(
                json!({ "outcome": "cancelled" }),
                |option| json!({ "outcome": "selected", "optionId": option["optionId"] }),
            );
            let response = json!({ "id": request["id"], "result": { "outcome": outcome } });
            (_, self.is_shown) = (self.open.pop_front(), false);
            return Ok(response);
        }
    }
}

/// The option that a line means, if it means anything. A no can be meant where none is offered.
fn pick<'a>(options: &'a [Value], line: &str) -> Option<Option<&'a Value>> {
    let of_kind = |kind: &str| options.iter().find(|option| option["kind"] == kind);
    match &*line.trim().to_lowercase() {
        "y" | "yes" => of_kind("allow_once").map(Some),
        "a" | "always" => of_kind("allow_always").map(Some),
        "n" | "no" => Some(of_kind("reject_once")),
        number => options.get(number.parse::<usize>().ok()?.checked_sub(1)?).map(Some),
    }
}
