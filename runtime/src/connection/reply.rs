//! The duty to answer one request. It can be met only once, and dropping it meets it too.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::oneshot;

use super::Outbox;
use crate::acp::Method;
use crate::session::{Handle, Response, Sessions, Ticket};
use crate::{Caller, Error, Result, SessionId};

pub(crate) struct Reply {
    outbox: Arc<Outbox>,
    ticket: Ticket,
    to: To,
    response: Option<Response>,
}

enum To {
    Client {
        session: SessionId,
        method: Method,
        /// The client's id, as JSON text.
        id: String,
    },
    /// A caller who has no connection, and gets nothing but the response.
    Caller(Option<oneshot::Sender<Response>>),
}

impl Reply {
    /// Also returns where to send it.
    pub(crate) fn open(
        outbox: &Arc<Outbox>,
        session: &Handle,
        method: Method,
        id: &str,
    ) -> Result<(Self, Handle)> {
        let ticket = new_ticket();
        let session = outbox.begin_request(session, method, id, ticket)?;
        let to = To::Client { session: session.id, method, id: id.into() };
        Ok((Self { outbox: outbox.clone(), ticket, to, response: None }, session))
    }

    pub(crate) fn direct(
        sessions: &Sessions,
        caller: &Caller,
    ) -> (Self, oneshot::Receiver<Response>) {
        let ((sender, response), outbox) =
            (oneshot::channel(), Outbox::new(sessions, caller.clone()));
        (
            Self { outbox, ticket: new_ticket(), to: To::Caller(Some(sender)), response: None },
            response,
        )
    }

    pub(crate) fn ticket(&self) -> Ticket {
        self.ticket
    }

    pub(crate) fn outbox(&self) -> &Arc<Outbox> {
        &self.outbox
    }

    /// Whether nobody is left to hear the response.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.outbox.is_closed()
            || matches!(&self.to, To::Caller(Some(sender)) if sender.is_closed())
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
        match &mut self.to {
            To::Client { session, method, id } => {
                self.outbox.end_request(*session, *method, id, response.to_line(id))
            }
            To::Caller(sender) => {
                self.outbox.close();
                sender.take().map(|sender| sender.send(response));
            }
        }
    }
}

fn new_ticket() -> Ticket {
    static TICKETS: AtomicU64 = AtomicU64::new(0);
    Ticket(TICKETS.fetch_add(1, Ordering::Relaxed))
}
