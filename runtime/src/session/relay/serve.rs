//! The owner's end of a relay. To the session it is one more client.

use std::io;
use std::sync::{Arc, OnceLock};

use tokio::sync::mpsc;

use super::wire::{Ask, Nudge, Reader, Tell, Wire, Writer};
use crate::acp::{Frame, Method};
use crate::connection::{Item, Outbox, Reply};
use crate::session::{Access, Command, Event, Handle, Request, Response, Sessions, Ticket};
use crate::{Caller, Error, NodeStream, Result, SessionId};

struct Guest {
    all: Arc<Sessions>,
    session: Handle,
    /// It comes with the first request.
    outbox: OnceLock<Arc<Outbox>>,
    /// With a body. None only wakes the writer.
    answers: mpsc::Sender<Option<(Tell, Vec<u8>)>>,
}

impl Sessions {
    pub(crate) async fn serve_relay(self: Arc<Self>, stream: NodeStream) {
        let mut wire = Wire::new(stream);
        let Ok((id, _)) = wire.reader.receive::<SessionId>().await else { return };
        let Some(session) = self
            .reach(id, |_| true)
            .await
            .ok()
            .flatten()
            .filter(|session| session.elsewhere.is_none())
        else {
            return;
        };
        let (answers, due) = mpsc::channel(1);
        let guest = Guest { all: self, session, outbox: OnceLock::new(), answers };
        tokio::select! {
            _ = guest.read(&mut wire.reader) => {}
            _ = guest.write(&mut wire.writer, due) => {}
        }
        guest.outbox.get().into_iter().for_each(|outbox| outbox.end());
        tokio::time::timeout(super::CLOSE_TIMEOUT, wire.close()).await.ok();
    }
}

impl Guest {
    async fn read(&self, reader: &mut Reader) -> io::Result<()> {
        loop {
            let answer = match reader.receive().await?.0 {
                Ask::Request { bearer, origin, ticket, request } => {
                    let caller = self
                        .all
                        .tenants
                        .get(&bearer.owner.tenant)
                        .await
                        .and_then(|tenant| Caller::admit(bearer, tenant));
                    let refusal =
                        async { self.request(caller?, origin, ticket, request).await }.await.err();
                    refusal
                        .map(|error| (Tell::Response(ticket), Response::Error(error).to_line("0")))
                }
                Ask::Nudge(actor, nudge) => {
                    // The relay's node has checked this, but against the shares as they were then.
                    let may = self.outbox.get().is_none_or(|outbox| {
                        self.session.acl.require(&outbox.caller, Access::Drive).is_ok()
                    });
                    if let Some(event) = self.event_of(nudge).filter(|_| may) {
                        self.session.send(Command::Event(event, actor)).await;
                    }
                    None
                }
                Ask::Look => {
                    Some((Tell::Seen(self.session.look().await.ok().map(Box::new)), Vec::new()))
                }
                Ask::Errand(errand, audit) => {
                    Some((Tell::Done(self.session.run(errand, audit).await), Vec::new()))
                }
            };
            self.answers.send(answer).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
    }

    async fn request(
        &self,
        caller: Caller,
        origin: u64,
        ticket: Ticket,
        request: Request,
    ) -> Result<()> {
        self.session.acl.require(
            &caller,
            if matches!(request, Request::Attach { .. }) { Access::View } else { Access::Drive },
        )?;
        let outbox = self.outbox.get_or_init(|| Outbox::with_origin(&self.all, caller, origin));
        let (reply, _) = Reply::open(outbox, &self.session, Method::Other, &ticket.0.to_string())?;
        if let Some(unsent) = self.session.request(reply, request).await {
            unsent.send(Response::Error(Error::shutting_down()));
            outbox.forget(self.session.id);
        }
        Ok(())
    }

    fn event_of(&self, nudge: Nudge) -> Option<Event<'static>> {
        Some(match nudge {
            Nudge::Cancel => Event::Cancel,
            Nudge::Withdraw(ticket) => {
                Event::Withdraw(self.outbox.get()?.open_request(&ticket.0.to_string())?.1)
            }
            Nudge::Notify(frame) => Event::Notify(frame),
            Nudge::Answer { question, frame, subject } => {
                Event::Answer { question, frame, subject }
            }
        })
    }

    /// Returns when the session has no more for this client.
    async fn write(
        &self,
        writer: &mut Writer,
        mut answers: mpsc::Receiver<Option<(Tell, Vec<u8>)>>,
    ) -> io::Result<()> {
        let (acl, mut told) = (&self.session.acl, None);
        writer.feed(&Tell::Welcome, &[]).await?;
        loop {
            let (changed, grants) = (acl.changed.notified(), acl.grants.load_full());
            if told.replace(grants.clone()).is_none_or(|told| !Arc::ptr_eq(&told, &grants)) {
                writer.send(&Tell::Grants(grants.to_vec()), &[]).await?;
            }
            let items = async {
                let Some(outbox) = self.outbox.get() else { return std::future::pending().await };
                outbox.take_items(self.session.id).await
            };
            tokio::select! {
                biased;
                items = items => match items {
                    Some(items) => {
                        for item in items {
                            pass(writer, item).await?;
                        }
                    }
                    None => break,
                },
                () = changed => {}
                Some(answer) = answers.recv() => {
                    if let Some((tell, body)) = answer {
                        writer.feed(&tell, &body).await?;
                    }
                }
            }
            writer.flush().await?;
        }
        if self.outbox.get().is_some_and(|outbox| self.session.acl.access(&outbox.caller).is_none())
        {
            writer.send(&Tell::Expelled, &[]).await?;
        } else if matches!(self.all.store.session(self.session.id).await, Ok(None)) {
            writer.send(&Tell::Erased, &[]).await?;
        }
        Ok(())
    }
}

async fn pass(writer: &mut Writer, item: Item) -> io::Result<()> {
    match item {
        Item::Page(page) => {
            writer.feed(&Tell::Page { first: page.first, head: page.head }, &page.lines).await
        }
        Item::Stored(span) => writer.feed(&Tell::Span(span), &[]).await,
        Item::Response { line, .. } => {
            let ticket = Frame::parse(&line).ok().and_then(|frame| frame.id().parse().ok());
            writer
                .feed(&Tell::Response(Ticket(ticket.ok_or(io::ErrorKind::InvalidData)?)), &line)
                .await
        }
    }
}
