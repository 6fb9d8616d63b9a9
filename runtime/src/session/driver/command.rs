//! What clients and the API ask of a session.

use std::sync::Arc;

use serde_json::{Value, json};
use tokio::time::Instant;

use super::{DELETE, Driver, Waiter};
use crate::Owner;
use crate::connection::Reply;
use crate::journal::State;
use crate::ledger::Line;
use crate::session::{Command, Errand, Event, Request, Response, Snapshot, Ticket};

/// Stands for the errands, which have no client.
const ERRANDS: Ticket = Ticket(u64::MAX);

impl Driver {
    pub(super) async fn obey(&mut self, command: Command) {
        match command {
            Command::Request(reply, request) => self.accept(reply, request).await,
            Command::Event(event, actor) => {
                let action = match event {
                    Event::Cancel | Event::Withdraw(_) => Some("turn.cancel"),
                    Event::Answer { .. } => Some("question.answer"),
                    _ => None,
                };
                self.handle_for(&actor, action, event);
            }
            Command::Detach(outbox) => self.clients.retain(|client| !Arc::ptr_eq(client, &outbox)),
            Command::Errand(errand, audit, waiter) => self.run_errand(errand, audit, waiter),
            Command::Look(sender) if self.machine.exists() => drop(sender.send(self.snapshot())),
            Command::Look(_) => {}
            Command::Measured(size) => self.note_size(size),
        }
    }

    async fn accept(&mut self, reply: Reply, mut request: Request) {
        if let Request::Prompt { sender, refusal, .. } = &mut request {
            if let Some(turn_id) = &sender.turn_id {
                match self.all.store.turn_result(self.summary.id, turn_id).await {
                    Ok(Some(ended)) if !ended.may_retry => {
                        return reply.send(Response::from_line(&ended.response));
                    }
                    Ok(_) => {}
                    Err(error) => return reply.send(Response::Error(error)),
                }
            }
            if refusal.is_none()
                && sender.turn_id.as_ref().is_none_or(|id| !self.machine.has_prompt(id))
            {
                *refusal = self
                    .account
                    .check_budget()
                    .and_then(|()| self.account.tenant.admit_prompt(&self.spec.name))
                    .err();
            }
        }
        // A client that keeps coming back to one turn leaves a request behind each time.
        for (ticket, _) in self.replies.extract_if(|_, reply| reply.is_abandoned()) {
            self.machine.handle(Event::Abandon(ticket), Instant::now());
        }

        let (ticket, outbox) = (reply.ticket(), reply.outbox().clone());
        let actor = outbox.caller.owner();
        match request {
            // These two attach their client as they are answered, after any history.
            Request::Attach { .. } if *actor != self.acl.owner => {
                self.audit(actor, "session.load", Value::Null)
            }
            Request::Create | Request::Attach { .. } | Request::Visit => {}
            _ => self.attach(&outbox),
        }
        let action = match request {
            Request::Prompt { .. } => Some("turn.prompt"),
            Request::Close => Some("session.close"),
            Request::Delete => {
                self.books.deletion = Some(Line::audit(
                    actor,
                    &actor.tenant,
                    Some(self.summary.id),
                    DELETE,
                    Value::Null,
                ));
                None
            }
            _ => None,
        };
        self.replies.insert(ticket, reply);
        self.handle_for(actor, action, Event::Request(ticket, request));
    }

    fn snapshot(&self) -> Snapshot {
        let (machine, (turn_id, queued)) = (&self.machine, self.machine.turn_ids());
        let running = self.agent.as_ref().filter(|_| machine.is_ready());
        Snapshot {
            summary: self.summary.clone(),
            state: machine.state(),
            head: machine.head(),
            policy: machine.spec().permissions.policy,
            spec: Some(machine.spec().clone()),
            base_commit: machine.memory().base_commit.clone().filter(|commit| !commit.is_empty()),
            has_had_turn: machine.memory().has_had_turn,
            turn_id,
            queued,
            questions: machine.open_questions_by_number(),
            sandbox: running.map(|running| running.agent.sandbox.occupancy.clone()),
        }
    }

    /// An event that changes nothing is not audited, so no flood of them fills the ledger.
    fn handle_for(&mut self, actor: &Owner, action: Option<&str>, event: Event) {
        let before = (self.machine.head().seq, self.machine.is_cut());
        self.machine.handle(event, Instant::now());
        if let Some(action) =
            action.filter(|_| before != (self.machine.head().seq, self.machine.is_cut()))
        {
            self.audit(actor, action, json!({ "seq": before.0 + 1 }));
        }
    }

    fn run_errand(&mut self, errand: Errand, audit: Option<Line>, waiter: Waiter) {
        match errand {
            Errand::Expire { before }
                if self.machine.state() != State::Asleep || self.summary.updated_at >= before => {}
            Errand::Delete | Errand::Expire { .. } => {
                self.books.deletion = audit;
                self.erasing.push(waiter);
                return self
                    .machine
                    .handle(Event::Request(ERRANDS, Request::Delete), Instant::now());
            }
            Errand::SetCredentials(changes) => {
                match self.machine.memory().credentials.changed(changes, &self.spec.routes) {
                    Ok(credentials) => {
                        self.books.lines.extend(audit);
                        self.machine.handle(Event::Credentials(credentials), Instant::now());
                    }
                    Err(error) => return drop(waiter.send(Err(error))),
                }
            }
            Errand::Note { has_filled } => {
                self.books.lines.extend(audit);
                if has_filled && !self.machine.memory().prompted {
                    self.machine.handle(Event::Refilled, Instant::now());
                }
            }
            Errand::Recheck => {
                let barred =
                    self.clients.extract_if(.., |client| self.acl.access(&client.caller).is_none());
                barred.for_each(|client| client.expel(self.summary.id));
                self.replies.retain(|_, reply| self.acl.access(&reply.outbox().caller).is_some());
            }
        }
        self.storing.push(waiter);
    }
}
