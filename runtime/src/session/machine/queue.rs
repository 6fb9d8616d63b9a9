//! Prompts from their arrival to their turn, and those who wait for their responses.

use std::sync::Arc;

use super::turn::{Cut, cancelled};
use super::{Machine, Response, Ticket};
use crate::Error;
use crate::acp::Frame;
use crate::journal::{self, Kind, Sender};
use crate::store::TurnResult;

#[derive(Debug)]
pub(super) struct Prompt {
    pub(super) waiting: Waiting,
    pub(super) frame: Frame,
    /// The number of its `Queued` entry, if it has to wait.
    pub(super) seq: u64,
}

/// Whom a prompt's response is for.
#[derive(Debug)]
pub(super) struct Waiting {
    pub(super) sender: Sender,
    /// One for each time that it was sent. They end with their connections.
    pub(super) tickets: Vec<Ticket>,
    /// The number of its `Prompt` entry, once its turn has begun.
    pub(super) turn: Option<u64>,
}

impl Machine {
    /// The driver has looked for the result of a turn that ended before this step.
    pub(super) fn enqueue(
        &mut self,
        ticket: Ticket,
        frame: Frame,
        sender: Sender,
        refusal: Option<Error>,
    ) {
        if let Some(id) = &sender.turn_id {
            if let Some(same) =
                self.waiting().find(|waiting| waiting.sender.turn_id.as_ref() == Some(id))
            {
                return same.tickets.push(ticket);
            }
            let ended =
                self.step.results.iter().find(|(ended, result)| ended == id && !result.may_retry);
            if let Some(response) = ended.map(|(_, result)| Response::from_line(&result.response)) {
                return self.respond(ticket, response);
            }
        }
        if let Some(error) =
            refusal.or_else(|| self.check_journal().and_then(|()| self.check_queue(&frame)).err())
        {
            return self.fail(ticket, error);
        }
        let seq = match self.turn {
            Some(_) => {
                self.record(Kind::Queued, |out| journal::Prompt::write(&sender, &frame, out))
            }
            None => 0,
        };
        self.queue.push_back(Prompt {
            waiting: Waiting { sender, tickets: vec![ticket], turn: None },
            frame,
            seq,
        });
    }

    fn check_queue(&self, frame: &Frame) -> Result<(), Error> {
        let queued: usize = self.queue.iter().map(|prompt| prompt.frame.text().len()).sum();
        let limit = self.limits.queued_prompts;
        if self.turn.is_some() && self.queue.len() >= limit {
            Err(Error::at_capacity(format!("this session has {limit} prompts queued already")))
        } else if queued + frame.text().len() > self.limits.max_message() {
            Err(Error::at_capacity(format!(
                "queued prompts may take up to {}",
                self.limits.message
            )))
        } else {
            Ok(())
        }
    }

    fn waiting(&mut self) -> impl Iterator<Item = &mut Waiting> {
        let queued = self.queue.iter_mut().map(|prompt| &mut prompt.waiting);
        self.turn.iter_mut().map(|turn| &mut turn.waiting).chain(queued)
    }

    /// Whether a prompt with this id is in its turn, or waits for it.
    pub(crate) fn has_prompt(&mut self, turn_id: &str) -> bool {
        self.waiting().any(|waiting| waiting.sender.turn_id.as_deref() == Some(turn_id))
    }

    /// The `turnId` of the turn, and those of the prompts behind it.
    pub(crate) fn turn_ids(&self) -> (Option<Arc<str>>, Vec<Arc<str>>) {
        let queued = self.queue.iter().filter_map(|prompt| prompt.waiting.sender.turn_id.clone());
        (self.turn.as_ref().and_then(|turn| turn.waiting.sender.turn_id.clone()), queued.collect())
    }

    pub(super) fn abandon(&mut self, ticket: Ticket) {
        self.waiting().for_each(|waiting| waiting.tickets.retain(|other| *other != ticket));
    }

    /// Cancels the turn and every prompt behind it.
    pub(super) fn cancel(&mut self) {
        self.cut_turn(Cut::Cancelled);
        for prompt in std::mem::take(&mut self.queue) {
            self.answer_prompt(prompt.waiting, cancelled(), false);
        }
    }

    pub(super) fn withdraw_prompt(&mut self, ticket: Ticket) {
        let queued = self.queue.iter().position(|prompt| prompt.waiting.tickets.contains(&ticket));
        if let Some(prompt) = queued.and_then(|at| self.queue.remove(at)) {
            self.answer_prompt(prompt.waiting, cancelled(), false);
        } else if self.turn.as_ref().is_some_and(|turn| turn.waiting.tickets.contains(&ticket)) {
            self.cut_turn(Cut::Cancelled);
        }
    }

    pub(super) fn fail_queue(&mut self, error: &Error) {
        for prompt in std::mem::take(&mut self.queue) {
            self.answer_prompt(prompt.waiting, Response::Error(error.clone()), false);
        }
    }

    /// The response is final, unless it asks for a retry of a prompt that no agent has seen.
    pub(super) fn answer_prompt(&mut self, waiting: Waiting, response: Response, has_run: bool) {
        let may_retry =
            !has_run && matches!(&response, Response::Error(error) if error.retry_after.is_some());
        if let Some(id) = waiting.sender.turn_id {
            self.step.results.push((
                id,
                TurnResult { turn: waiting.turn, response: response.to_line("0"), may_retry },
            ));
        }
        let responses = std::iter::repeat_n(response, waiting.tickets.len());
        for (ticket, response) in waiting.tickets.into_iter().zip(responses) {
            self.respond(ticket, response);
        }
    }
}
