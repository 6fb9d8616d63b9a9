//! A client's other messages, which pass to the agent with their ids replaced.

use serde_json::json;

use super::{Machine, Response, Ticket, cancelled};
use crate::acp::{Frame, Method, write};
use crate::session::settings::{self, Setting};
use crate::{Error, Reason};

#[derive(Debug)]
pub(super) struct Call {
    /// Unset if the gateway made the call itself, to put the mode back.
    ticket: Option<Ticket>,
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

impl Delivery {
    pub(super) fn sent(&self) -> Option<u64> {
        match self {
            Self::Held(_) => None,
            Self::Sent(id) => Some(*id),
        }
    }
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
        let checked = Setting::read(&frame).and_then(|setting| {
            if let Some((setting, guard)) = setting.as_ref().zip(self.memory.guard(&self.spec)) {
                self.memory.settings.check(setting, guard)?;
            }
            Ok(setting)
        });
        match checked {
            Ok(setting) => self.calls.push(Call {
                ticket: Some(ticket),
                setting,
                delivery: Delivery::Held(frame),
            }),
            Err(error) => self.fail(ticket, error),
        }
    }

    /// The policy may be stricter than when the agent was set up. Only a new one is sure to keep to it.
    pub(super) fn follow_policy(&mut self) {
        if self.has_agent() && self.spec.permissions.need_asking() && !self.is_guarded {
            self.retires_at = Some(self.now);
        }
        self.guard_mode();
    }

    /// Takes an agent that has gone into a mode in which it may not ask back out of it.
    pub(super) fn guard_mode(&mut self) {
        let correction =
            self.memory.guard(&self.spec).and_then(|guard| self.memory.settings.correction(guard));
        let is_under_way = self.calls.iter().any(|call| call.ticket.is_none());
        if let Some(setting) = correction.filter(|_| self.is_ready() && !is_under_way) {
            self.notice(format!("The agent went into a mode in which it may not ask for permission, so it is put back into {setting}."));
            let (method, params) = setting.request(&self.memory.agent_session);
            let delivery = Delivery::Sent(self.request(method, &params));
            self.calls.push(Call { ticket: None, setting: Some(setting), delivery });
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
        let Some(at) = self.calls.iter().position(|call| call.delivery.sent() == Some(id)) else {
            return false;
        };
        let call = self.calls.remove(at);
        let mut passed = Response::Agent(response.clone().into_owned());
        if let Some(setting) = &call.setting
            && let Ok(mut result) = settings::read_result(response)
        {
            self.memory.settings.apply(setting, result.clone());
            self.step.save = true;
            if self.memory.guard(&self.spec).is_some_and(|guard| settings::hide(&mut result, guard))
            {
                passed = Response::Result(result.into());
            }
        }
        match call.ticket {
            Some(ticket) => {
                self.respond(ticket, passed);
                self.guard_mode();
            }
            None => _ = self.insist_on_asking(),
        }
        true
    }

    /// Stops an agent that has not left a mode in which it may not ask. Returns whether it lives.
    pub(super) fn insist_on_asking(&mut self) -> bool {
        let guard = self.memory.guard(&self.spec);
        if guard.is_some_and(|guard| self.memory.settings.correction(guard).is_some()) {
            let why = format!(
                "the agent stays in a mode that is not in agents.{}.asking.modes, so it was stopped",
                self.spec.name
            );
            self.lose_agent(Reason::AgentExited.because(why));
        }
        self.has_agent()
    }

    pub(super) fn withdraw_call(&mut self, ticket: Ticket) {
        let Some(at) = self.calls.iter().position(|call| call.ticket == Some(ticket)) else {
            return;
        };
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
        for ticket in std::mem::take(&mut self.calls).iter().filter_map(|call| call.ticket) {
            self.fail(ticket, error.clone());
        }
    }

    /// A notification wakes nobody.
    pub(super) fn notify(&mut self, frame: &Frame) {
        if self.is_ready() {
            self.send(frame.splice(None, Some(&self.agent_id_json)));
        }
    }
}
