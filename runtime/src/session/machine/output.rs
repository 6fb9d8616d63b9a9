//! What the agent prints: its notifications, requests and responses, and its noise.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{Machine, Phase, Response};
use crate::acp::{self, Frame, Method, Update, write};
use crate::journal::Kind;
use crate::session::settings;
use crate::{Reason, agent};

/// How much of a line that is not JSON-RPC reaches the log.
const MAX_NOISE: usize = 16 * 1024;

impl Machine {
    pub(super) fn on_stdout(&mut self, mut lines: &[u8]) {
        let before = self.head.seq;
        while let Some(end) = memchr::memchr(b'\n', lines).filter(|_| self.has_agent()) {
            let line = &lines[..end];
            lines = &lines[end + 1..];
            match Frame::parse(line) {
                Ok(frame) => match frame.kind() {
                    acp::Kind::Notification(_) => self.on_notification(frame),
                    acp::Kind::Request(method) => self.on_agent_request(method, &frame),
                    acp::Kind::Response => self.on_response(frame),
                },
                Err(_) if line.trim_ascii().is_empty() => {}
                Err(_) => {
                    self.step.log.extend_from_slice(&line[..line.len().min(MAX_NOISE)]);
                    self.step.log.push(b'\n');
                }
            }
        }
        if self.head.seq > before {
            self.restart_idle_clock();
            if let Err(full) = self.check_journal() {
                self.stop_agent(&full);
            }
        }
    }

    pub(super) fn on_notification(&mut self, frame: Frame<&str>) {
        if let Phase::Handshake(handshake) = &mut self.phase {
            return handshake.hold(frame);
        }
        let acp::Kind::Notification(method) = frame.kind() else { return };
        let kind = match (method, frame.update()) {
            (Method::CancelRequest, _) => return self.withdraw_question(&frame),
            (Method::ElicitationComplete, _) => Kind::Gated,
            (Method::Other, _) if frame.raw_session().is_none() => Kind::Update,
            _ if !self.is_ours(&frame) => {
                return self.log("dropped a notification that is not for this session");
            }
            (Method::Update, Update::Conversation | Update::ToolCall) if self.muted => return,
            (Method::Update, Update::ToolCall) => {
                self.tool_calls.note(self.head.seq + 1, &frame);
                Kind::Update
            }
            (Method::Update, Update::Conversation | Update::Other) | (Method::Other, _) => {
                Kind::Update
            }
            (Method::Update, Update::Notice | Update::Compaction) => Kind::Gated,
            (Method::Update, Update::Mode | Update::ConfigOptions | Update::Info) => {
                return self.on_setting_update(&frame);
            }
            _ => return self.log("dropped a notification that clients are not offered"),
        };
        self.step
            .record(&mut self.head, kind, |out| frame.splice_into(None, Some(&self.id_json), out));
    }

    /// Follows an update of the mode, the options or the title.
    fn on_setting_update(&mut self, frame: &Frame<&str>) {
        let small = Some(frame).filter(|frame| frame.text().len() <= settings::MAX_SIZE);
        let mut params = small.and_then(|frame| frame.params().ok()).unwrap_or(Value::Null);
        let Some(Value::Object(update)) = params.get_mut("update") else {
            return self
                .log("dropped an update of settings that is unreadable, or larger than 1 MiB");
        };
        self.memory.note_update(frame.update(), update.clone());
        self.step.save = true;

        let line =
            if self.memory.guard(&self.spec).is_some_and(|guard| settings::hide(update, guard)) {
                params["sessionId"] = json!(self.id);
                write::notification(Method::Update, &params)
            } else {
                frame.splice(None, Some(&self.id_json))
            };
        self.record(Kind::Update, |out| out.extend(line));
        self.guard_mode();
    }

    fn on_agent_request(&mut self, method: Method, frame: &Frame<&str>) {
        let for_clients =
            matches!(method, Method::RequestPermission | Method::Elicit | Method::Other);
        if for_clients && self.is_ready() && self.is_ours(frame) {
            self.ask(method, frame);
        } else {
            let refusal = Reason::MethodNotFound.because("the gateway does not offer this method");
            self.send(write::error_response(frame.id(), &refusal));
        }
    }

    fn on_response(&mut self, frame: Frame<&str>) {
        let lacked_memory =
            self.ran_out_of_memory.is_some_and(|at| self.now - at < agent::OUT_OF_MEMORY_ECHO);
        match frame.id().parse() {
            // An agent whose worker was killed may live on to report that, and be of no more use.
            Ok(id)
                if self.ends_turn(id) && lacked_memory && frame.result::<IgnoredAny>().is_err() =>
            {
                self.lose_agent(agent::out_of_memory(&self.spec));
            }
            Ok(id) if self.ends_turn(id) => self.end_turn(Response::Agent(frame.into_owned())),
            Ok(id) if self.advance_handshake(id, &frame) || self.finish_call(id, &frame) => {}
            _ => self.log("dropped a response to no open request"),
        }
    }

    fn is_ours(&self, frame: &Frame<&str>) -> bool {
        frame.raw_session() == Some(&self.agent_id_json)
            || frame.session().is_some_and(|id| Some(id) == self.memory.agent_session)
    }
}
