//! Acting on a step that has been stored.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::time::{Instant, timeout};

use super::{Acquired, Driver};
use crate::agent::Agent;
use crate::connection::Outbox;
use crate::sandbox::Files;
use crate::session::machine::Action;
use crate::session::{Response, Sessions};
use crate::{Error, Reason, Result};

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
                    self.acquiring = Some((Instant::now(), self.acquire().boxed()));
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
                    Box::pin(self.give_up_files()).await?;
                    Box::pin(self.all.erase(id, Vec::from_iter(self.books.deletion.take())))
                        .await?;
                    self.erasing.drain(..).for_each(|waiter| drop(waiter.send(Ok(()))));
                    for reply in tickets.iter().filter_map(|ticket| self.replies.remove(ticket)) {
                        reply.send(Response::empty());
                    }
                }
                Action::Send(line) => self.with_agent(|_, agent| agent.link.send_input(&line)),
                Action::Busy => {
                    self.keeper.iter_mut().for_each(|keeper| keeper.on_busy());
                    self.with_agent(|all, agent| all.pool.busy(agent));
                }
                Action::Idle { spell, reserved_until } => {
                    let ttl = self.spec.lifecycle.idle_ttl;
                    self.with_agent(|all, agent| all.pool.idle(agent, spell, reserved_until, ttl));
                    self.save_soon(None);
                }
            }
        }
        Ok(())
    }

    fn acquire(&self) -> impl Future<Output = Acquired> + use<> {
        let (all, spec, tenant) =
            (self.all.clone(), self.machine.spec().clone(), self.account.tenant.clone());
        let parted = self.keeper.as_ref().map(|keeper| keeper.parted.clone());
        let files = self.folder.clone().map(|folder| {
            self.keeper
                .as_ref()
                .map_or(Files::Here(folder), |keeper| Files::Saved(keeper.lease.clone()))
        });
        async move {
            if !spec.serves(&tenant.name) {
                return Err(Reason::Forbidden.because("this agent now serves another tenant"));
            }
            if let Some(parted) = parted {
                let saved = timeout(spec.lifecycle.start_timeout, parted.cancelled()).await;
                saved.map_err(|_| {
                    Error::at_capacity(
                        "the files of the session's last sandbox have not been saved yet",
                    )
                })?;
            }
            let place = all.pool.admit_tenant(&tenant, all.cluster.as_deref()).await?;
            Ok((all.pool.clone().acquire(spec, tenant.name.clone(), files).await?, place))
        }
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
        if let Some(mut running) = self.agent.take() {
            tracing::info!(session = %self.summary.id, "a session's agent is stopped");
            if self.keeper.is_some() && self.machine.exists() {
                self.all.pool.dismiss(&running.agent);
                let (sandbox, place) = (running.agent.sandbox.clone(), running.place.take());
                drop(running);
                return self.part_with(Ok(sandbox), place).await;
            }
            self.give_up_files().await.ok();
            self.all.pool.release(running.agent).await;
            self.measure_soon();
        }
    }
}
