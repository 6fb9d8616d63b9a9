//! The duty to answer one request. It can be met only once, and dropping it meets it too.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::Outbox;
use crate::acp::Method;
use crate::session::{Handle, Response, Ticket};
use crate::{Error, Result, SessionId};

pub(crate) struct Reply {
    outbox: Arc<Outbox>,
    session: SessionId,
    method: Method,
    /// The client's id, as JSON text.
    id: String,
    ticket: Ticket,
    response: Option<Response>,
}

impl Reply {
    pub(super) fn open(
        outbox: &Arc<Outbox>,
        session: &Handle,
        method: Method,
        id: &str,
    ) -> Result<Self> {
        static TICKETS: AtomicU64 = AtomicU64::new(0);
        let ticket = Ticket(TICKETS.fetch_add(1, Ordering::Relaxed));
        outbox.begin_request(session, method, id, ticket)?;
        Ok(Self {
            outbox: outbox.clone(),
            session: session.id,
            method,
            id: id.into(),
            ticket,
            response: None,
        })
    }

    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub(crate) fn outbox(&self) -> &Arc<Outbox> {
        &self.outbox
    }

    pub(crate) fn send(mut self, response: Response) {
        self.response = Some(response);
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        // With none, the session's task has ended, which it does when the session is deleted.
        let response =
            self.response.take().unwrap_or_else(|| Response::Error(Error::session_not_found()));
        let line = response.to_line(&self.id);
        self.outbox.end_request(self.session, self.method, &self.id, line);
    }
}
