//! Turns journal entries into the messages that one client gets.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::SessionId;
use crate::acp::capabilities::Gates;
use crate::acp::extension::Tag;
use crate::acp::schema::{Notice, NoticeSeverity};
use crate::acp::{Frame, Method, Update, write};
use crate::journal::{
    Decision, Entry, Kind, Page, Pass, Prompt, Span, StateChange, TurnEnd, TurnOutcome,
};
use crate::session::question_id;

/// Where a message comes from, for a transport that may have to send it again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// It is all of one entry of a journal.
    Update(Updates),
    Other,
}

/// Consecutive entries of a session's journal, each of which is one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Updates {
    pub session: SessionId,
    pub seqs: Range<u64>,
    pub is_replayed: bool,
}

/// What matters of a client.
#[derive(Clone, Copy)]
pub(super) struct Reader {
    pub(super) gates: Gates,
    /// Marks its own prompts.
    pub(super) origin: u64,
    /// A client that only views the session is not asked.
    pub(super) may_answer: bool,
}

/// One client's view of one session.
pub(super) struct View<'a> {
    pub(super) session: SessionId,
    pub(super) reader: Reader,
    pub(super) pass: Pass,
    pub(super) asked: &'a mut Vec<u64>,
}

impl View<'_> {
    /// Renders as much of `span` as is in `pages`, and leaves the rest in it.
    pub(super) fn render_span(
        &mut self,
        span: &mut Span,
        pages: &[Page],
        sink: &mut impl FnMut(&[u8], Source),
    ) {
        self.pass = span.pass;
        let due = pages
            .iter()
            .flat_map(Page::entries)
            .filter(|entry| (span.first..=span.last).contains(&entry.seq));
        due.for_each(|entry| self.render(&entry, sink));
        // No page means that the session has been deleted.
        span.first = pages.last().map_or(u64::MAX, |page| page.head.seq + 1);
    }

    pub(super) fn render(&mut self, entry: &Entry, sink: &mut impl FnMut(&[u8], Source)) {
        let tag = Tag { seq: entry.seq, replayed: self.pass != Pass::Live, ..Tag::default() };
        if entry.kind == Kind::Update {
            return self.emit(entry.json, tag, &mut |line| {
                sink(
                    line,
                    Source::Update(Updates {
                        session: self.session,
                        seqs: entry.seq..entry.seq + 1,
                        is_replayed: tag.replayed,
                    }),
                )
            });
        }
        // An entry that cannot be read has nothing to show.
        self.render_own(entry, tag, &mut |line| sink(line, Source::Other));
    }

    fn render_own(&mut self, entry: &Entry, tag: Tag, sink: &mut dyn FnMut(&[u8])) -> Option<()> {
        let (gates, is_history) = (self.reader.gates, self.pass == Pass::History);
        let admitted = || Frame::parse(entry.json).ok().filter(|frame| gates.admit(frame));
        match entry.kind {
            Kind::Gated if !(is_history && admitted()?.update() == Update::Notice) => {
                admitted()?;
                self.emit(entry.json, tag, sink);
            }
            Kind::Notice => {
                let notice: Notice = read(entry)?;
                if !is_history || notice.severity == NoticeSeverity::Error {
                    self.emit(&self.notice(notice), tag, sink);
                }
            }
            Kind::Prompt => self.prompt(read(entry)?, tag, sink)?,
            Kind::Question
                if self.reader.may_answer && matches!(self.pass, Pass::Live | Pass::AskAgain) =>
            {
                admitted()?;
                self.asked.retain(|asked| *asked != entry.seq);
                self.asked.push(entry.seq);
                sink(entry.json);
            }
            Kind::Decision => self.decision(read(entry)?, tag, sink),
            Kind::TurnEnd => self.turn_end(read(entry)?, tag, sink),
            Kind::State if gates.extensions && !is_history => {
                self.extension(Method::State, json!(read::<StateChange>(entry)?), tag, sink);
            }
            _ => {}
        }
        Some(())
    }

    fn prompt(
        &self,
        Prompt { sender, request }: Prompt,
        tag: Tag,
        sink: &mut dyn FnMut(&[u8]),
    ) -> Option<()> {
        #[derive(Deserialize)]
        struct Params<'a> {
            #[serde(borrow)]
            prompt: Vec<&'a RawValue>,
        }
        #[derive(Serialize)]
        #[serde(tag = "sessionUpdate", rename = "user_message_chunk")]
        struct Chunk<'a> {
            content: &'a RawValue,
        }
        if self.is_sender(sender.origin) {
            return None;
        }
        let request = Frame::parse(request.get().as_bytes()).ok()?;
        let Params { prompt } = request.params().ok()?;
        for (at, content) in prompt.iter().enumerate() {
            let tag =
                Tag { more: at + 1 < prompt.len(), turn_id: sender.turn_id.as_deref(), ..tag };
            self.emit(&self.update(&Chunk { content }), tag, sink);
        }
        Some(())
    }

    fn decision(&mut self, decision: Decision, tag: Tag, sink: &mut dyn FnMut(&[u8])) {
        let request_id =
            decision.question.map(|question| question_id::name(self.session, question));
        if self.asked.extract_if(.., |asked| Some(*asked) == decision.question).count() > 0 {
            sink(&write::notification(Method::CancelRequest, &json!({ "requestId": request_id })));
        }
        if self.reader.gates.extensions {
            let mut params = json!(Decision { question: None, ..decision });
            if let Some(id) = request_id {
                params["requestId"] = id.into();
            }
            self.extension(Method::Decision, params, tag, sink);
        }
    }

    /// The prompt's sender has its response. Anyone else would not learn that the turn failed.
    fn turn_end(
        &self,
        TurnEnd { sender, state, outcome, .. }: TurnEnd,
        tag: Tag,
        sink: &mut dyn FnMut(&[u8]),
    ) {
        if let TurnOutcome::Error(error) = &outcome
            && !self.is_sender(sender.origin)
        {
            let notice =
                Notice::new(NoticeSeverity::Error, format!("The turn failed: {}", error.message));
            let tag = Tag { more: true, turn_id: sender.turn_id.as_deref(), ..tag };
            self.emit(&self.notice(notice), tag, sink);
        }
        if self.reader.gates.extensions {
            #[derive(Serialize)]
            struct Params {
                #[serde(flatten)]
                change: StateChange,
                #[serde(flatten)]
                outcome: TurnOutcome,
            }
            let change = StateChange { state, turn_id: sender.turn_id };
            self.extension(Method::State, json!(Params { change, outcome }), tag, sink);
        }
    }

    fn is_sender(&self, origin: u64) -> bool {
        self.pass == Pass::Live && origin == self.reader.origin
    }

    /// ACP lets an agent fall back on a message where a notice does not fit, as in a history.
    fn notice(&self, notice: Notice) -> Vec<u8> {
        self.update(&match self.reader.gates.notices && self.pass != Pass::History {
            true => json!({ "sessionUpdate": "notice", "severity": notice.severity, "title": notice.title }),
            false => json!({
                "sessionUpdate": "agent_message_chunk",
                "content": { "type": "text", "text": format!("[acpgate] {}\n\n", notice.title) },
                "_meta": { "acpgate": { "notice": true } },
            }),
        })
    }

    fn update(&self, update: &impl Serialize) -> Vec<u8> {
        #[derive(Serialize)]
        #[serde(rename_all = "camelCase")]
        struct Params<U> {
            session_id: SessionId,
            update: U,
        }
        write::notification(Method::Update, &Params { session_id: self.session, update })
    }

    fn extension(&self, method: Method, mut params: Value, tag: Tag, sink: &mut dyn FnMut(&[u8])) {
        params["sessionId"] = json!(self.session);
        self.emit(&write::notification(method, &params), tag, sink);
    }

    fn emit(&self, notification: &[u8], tag: Tag, sink: &mut (impl FnMut(&[u8]) + ?Sized)) {
        if self.reader.gates.extensions {
            let mut tagged = Vec::with_capacity(notification.len() + 64);
            tag.attach(notification, self.session, &mut tagged);
            sink(&tagged);
        } else {
            sink(notification);
        }
    }
}

fn read<'a, T: Deserialize<'a>>(entry: &Entry<'a>) -> Option<T> {
    serde_json::from_slice(entry.json).ok()
}
