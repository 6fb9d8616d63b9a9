//! Acting on a step that has been stored.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::Instant;

use super::Driver;
use crate::agent::Agent;
use crate::connection::Outbox;
use crate::session::machine::Action;
use crate::session::{Response, Sessions};
use crate::{Reason, Result};

impl Driver {
    pub(super) async fn perform(&mut self, actions: Vec<Action>) -> Result<()> {
        let id = self.summary.id;
        for action in actions {
            match action {
                Action::Record(page) => {
                    let page = Arc::new(page);
                    self.clients.retain(|client| client.push_page(id, &page));
                }
                Action::Respond(ticket, response) => {
                    if let Some(reply) = self.replies.remove(&ticket) {
                        reply.send(response);
                    }
                }
                Action::Open { ticket, before, result, after } => {
                    let Some(reply) = self.replies.remove(&ticket) else { continue };
                    let outbox = reply.outbox().clone();
                    outbox.push_spans(id, before);
                    reply.send(Response::Result(result));
                    outbox.push_spans(id, after);
                    self.attach(&outbox);
                }
                Action::Acquire => {
                    self.follow_terms();
                    let (pool, spec, folder) =
                        (self.all.pool.clone(), self.machine.spec().clone(), self.folder.clone());
                    let tenant = self.account.tenant.clone();
                    let acquiring = async move {
                        if !spec.serves(&tenant.name) {
                            return Err(
                                Reason::Forbidden.because("this agent now serves another tenant")
                            );
                        }
                        let place = pool.admit_tenant(&tenant).await?;
                        Ok((pool.acquire(spec, tenant.name.clone(), folder).await?, place))
                    };
                    self.acquiring = Some((Instant::now(), Box::pin(acquiring)));
                }
                Action::Prepare(preparation) => {
                    let sandbox =
                        self.agent.as_ref().map(|running| running.agent.sandbox.occupancy.clone());
                    self.preparing = sandbox.map(|sandbox| {
                        super::prepare::run(sandbox, self.spec.clone(), *preparation).boxed()
                    });
                }
                Action::Stop => Box::pin(self.stop()).await,
                Action::Erase(tickets) => {
                    Box::pin(self.all.erase(id, Vec::from_iter(self.books.deletion.take())))
                        .await?;
                    self.erasing.drain(..).for_each(|waiter| drop(waiter.send(Ok(()))));
                    for reply in tickets.iter().filter_map(|ticket| self.replies.remove(ticket)) {
                        reply.send(Response::empty());
                    }
                }
                Action::Send(line) => self.with_agent(|_, agent| agent.link.send_input(&line)),
                Action::Busy => self.with_agent(|all, agent| all.pool.busy(agent)),
                Action::Idle { spell, reserved_until } => {
                    let ttl = self.spec.lifecycle.idle_ttl;
                    self.with_agent(|all, agent| all.pool.idle(agent, spell, reserved_until, ttl));
                }
            }
        }
        Ok(())
    }

    pub(super) fn attach(&mut self, outbox: &Arc<Outbox>) {
        self.clients.retain(|client| !client.is_closed() && !Arc::ptr_eq(client, outbox));
        // Its request may have waited while the session was taken from it.
        match self.acl.access(&outbox.caller) {
            Some(_) => self.clients.push(outbox.clone()),
            None => outbox.expel(self.summary.id),
        }
    }

    pub(super) fn with_agent(&mut self, act: impl FnOnce(&Sessions, &mut Agent)) {
        if let Some(running) = &mut self.agent {
            act(&self.all, &mut running.agent);
        }
    }

    pub(super) async fn stop(&mut self) {
        (self.acquiring, self.preparing) = (None, None);
        if let Some(running) = self.agent.take() {
            tracing::info!(session = %self.summary.id, "a session's agent is stopped");
            self.all.pool.release(running.agent).await;
            self.measure_soon();
        }
    }
}
