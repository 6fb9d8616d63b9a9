//! A client's other messages, which pass to the agent with their ids replaced.

use serde_json::json;

use super::{Machine, Response, Ticket, cancelled};
use crate::Error;
use crate::acp::{Frame, Method, write};
use crate::session::settings::{self, Setting};

#[derive(Debug)]
pub(super) struct Call {
    ticket: Ticket,
    /// What it chooses, if it is such a request.
    setting: Option<Setting>,
    delivery: Delivery,
}

/// Where a client's request is on its way to the agent.
#[derive(Debug)]
pub(super) enum Delivery {
    /// The agent is not ready yet.
    Held(Frame),
    /// Sent under this id. It is never sent again.
    Sent(u64),
}

impl Machine {
    pub(super) fn accept_call(&mut self, ticket: Ticket, frame: Frame) {
        let held = self.calls.iter().map(|call| match &call.delivery {
            Delivery::Held(frame) => frame.text().len(),
            Delivery::Sent(_) => 0,
        });
        if self.calls.len() >= self.limits.requests
            || held.sum::<usize>() + frame.text().len() > self.limits.max_message()
        {
            return self
                .fail(ticket, Error::at_capacity("the agent has too many requests to answer"));
        }
        match Setting::read(&frame) {
            Ok(setting) => {
                self.calls.push(Call { ticket, setting, delivery: Delivery::Held(frame) })
            }
            Err(error) => self.fail(ticket, error),
        }
    }

    pub(super) fn deliver_calls(&mut self) {
        if !self.is_ready() {
            return;
        }
        let mut calls = std::mem::take(&mut self.calls);
        for call in &mut calls {
            let Delivery::Held(frame) = &call.delivery else { continue };
            call.delivery = Delivery::Sent(self.forward(frame));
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
        let Some(at) = self
            .calls
            .iter()
            .position(|call| matches!(call.delivery, Delivery::Sent(sent) if sent == id))
        else {
            return false;
        };
        let call = self.calls.remove(at);
        if let Some(setting) = &call.setting
            && let Ok(result) = settings::read_result(response)
        {
            self.memory.settings.apply(setting, result);
            self.step.save = true;
        }
        self.respond(call.ticket, Response::Agent(response.clone().into_owned()));
        true
    }

    pub(super) fn withdraw_call(&mut self, ticket: Ticket) {
        let Some(at) = self.calls.iter().position(|call| call.ticket == ticket) else { return };
        match self.calls[at].delivery {
            Delivery::Sent(id) => {
                self.send(write::notification(Method::CancelRequest, &json!({ "requestId": id })))
            }
            Delivery::Held(_) => {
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
