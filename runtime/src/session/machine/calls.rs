//! A client's other messages, which pass to the agent with their ids replaced.

use serde_json::json;

use super::{Machine, Response, Ticket, cancelled};
use crate::Error;
use crate::acp::{Frame, Method, write};

#[derive(Debug)]
pub(super) struct Call {
    ticket: Ticket,
    frame: Frame,
    /// The id under which it went to the agent.
    sent: Option<u64>,
}

impl Machine {
    pub(super) fn accept_call(&mut self, ticket: Ticket, frame: Frame) {
        if self.calls.len() >= self.limits.requests {
            self.fail(ticket, Error::at_capacity("the agent has too many requests to answer"));
        } else {
            self.calls.push(Call { ticket, frame, sent: None });
        }
    }

    pub(super) fn deliver_calls(&mut self) {
        if !self.is_ready() {
            return;
        }
        let mut calls = std::mem::take(&mut self.calls);
        for call in calls.iter_mut().filter(|call| call.sent.is_none()) {
            call.sent = Some(self.forward(&call.frame));
            // A call is work, so the agent is reserved anew. One that is never answered must not
            // hold the agent for ever, so the session still counts as idle.
            if self.turn.is_none() {
                self.idle = None;
            }
        }
        self.calls = calls;
    }

    /// Returns whether `id` was a call's.
    pub(super) fn finish_call(&mut self, id: u64, response: &Frame<&str>) -> bool {
        let Some(at) = self.calls.iter().position(|call| call.sent == Some(id)) else {
            return false;
        };
        let call = self.calls.remove(at);
        self.step.save |= self.memory.settings.note_call(&call.frame, response);
        self.respond(call.ticket, Response::Agent(response.clone().into_owned()));
        true
    }

    pub(super) fn withdraw_call(&mut self, ticket: Ticket) {
        let Some(at) = self.calls.iter().position(|call| call.ticket == ticket) else { return };
        match self.calls[at].sent {
            Some(id) => {
                self.send(write::notification(Method::CancelRequest, &json!({ "requestId": id })))
            }
            None => {
                self.calls.remove(at);
                self.fail(ticket, cancelled());
            }
        }
    }

    pub(super) fn fail_calls(&mut self, error: &Error) {
        for call in std::mem::take(&mut self.calls) {
            self.fail(call.ticket, error.clone());
        }
    }

    /// A notification wakes nobody.
    pub(super) fn notify(&mut self, frame: &Frame) {
        if self.is_ready() {
            self.send(frame.splice(None, Some(&self.agent_id_json)));
        }
    }
}
