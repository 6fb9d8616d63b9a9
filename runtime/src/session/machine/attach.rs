//! The requests that attach a client: new, load and resume.

use serde_json::{Value, json};

use super::{Action, Machine, Replay, Ticket};
use crate::Reason;
use crate::acp::extension;
use crate::journal::{Pass, Span};
use crate::session::Setup;

impl Machine {
    pub(super) fn create(&mut self, ticket: Ticket) {
        if self.exists() {
            self.answer_create(ticket);
        } else {
            self.creating.push(ticket);
        }
    }

    /// If the request is a repeat, its client has missed what the session has said so far.
    pub(super) fn answer_create(&mut self, ticket: Ticket) {
        let mut result = self.describe(0);
        result["sessionId"] = json!(self.id);
        let after = self.since(0, Pass::CatchUp).into_iter().chain(self.open_questions()).collect();
        self.step.actions.push(Action::Open { ticket, before: None, result, after });
    }

    pub(super) fn attach(
        &mut self,
        ticket: Ticket,
        setup: Option<Box<Setup>>,
        replay: Replay,
        may_wake: bool,
    ) {
        let before = match replay {
            Replay::Nothing => None,
            Replay::All => self.since(0, Pass::History),
            Replay::After(seq) if seq <= self.head.seq => self.since(seq, Pass::CatchUp),
            Replay::After(seq) => {
                let problem =
                    format!("after is {seq}, but the session's last event is {}", self.head.seq);
                return self.fail(ticket, Reason::InvalidParams.because(problem));
            }
        };
        let (result, after) = (self.describe(self.head.seq), self.open_questions().collect());
        self.step.actions.push(Action::Open { ticket, before, result, after });

        // A journal that is full can still be read, but that adds nothing to it.
        let has_room = self.check_journal().is_ok();
        if let Some(setup) = setup.filter(|setup| **setup != self.memory.setup) {
            let is_news = self.memory.setup.dropped_servers != setup.dropped_servers;
            (self.memory.setup, self.step.save) = (*setup, true);
            if is_news && has_room {
                self.report_dropped_servers();
            }
        }
        if may_wake && has_room {
            self.wake();
        }
    }

    pub(super) fn report_dropped_servers(&mut self) {
        if let dropped @ [_, ..] = &self.memory.setup.dropped_servers[..] {
            let names = dropped.join(", ");
            let which = match self.spec.takes_mcp_servers {
                true => "MCP servers that run on your machine, or SSE ones with headers",
                false => "MCP servers",
            };
            self.notice(format!("The remote agent cannot use {which}: {names}."));
        }
    }

    /// The result for a client that has had the entries up to `seq`.
    fn describe(&self, seq: u64) -> Value {
        let mut result = self.memory.settings.to_result(self.memory.guard(&self.spec));
        if !result["_meta"].is_object() {
            result["_meta"] = json!({});
        }
        result["_meta"][extension::NAME] = json!({ "state": self.state(), "seq": seq });
        result
    }

    fn since(&self, seq: u64, pass: Pass) -> Option<Span> {
        (seq < self.head.seq).then_some(Span { first: seq + 1, last: self.head.seq, pass })
    }

    fn open_questions(&self) -> impl Iterator<Item = Span> {
        self.questions.keys().map(|&seq| Span { first: seq, last: seq, pass: Pass::AskAgain })
    }
}
