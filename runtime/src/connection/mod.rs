//! One client's ACP connection, whatever carries it. Here the gateway is the agent.

mod events;
mod lane;
mod list;
mod outbox;
mod render;
mod reply;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arrayvec::ArrayVec;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::OwnedSemaphorePermit;

pub use events::Events;
pub(crate) use lane::Item;
pub(crate) use list::Cursor;
pub use outbox::Lanes;
pub(crate) use outbox::Outbox;
pub use render::{Source, Updates};
pub(crate) use reply::Reply;

use crate::acp::capabilities::{self, Gates};
use crate::acp::extension::{self, Asked};
use crate::acp::schema::InitializeRequest;
use crate::acp::{Frame, Invalid, Kind, Method, write};
use crate::journal::Sender;
use crate::session::{
    Access, Command, Event, Handle, NewSession, Replay, Request, Response, Sessions, Setup, Wishes,
    question_id,
};
use crate::settings::AgentSpec;
use crate::tenant::Place;
use crate::{Caller, Error, Reason, Result, SessionId, Share};

/// Dropping it ends no session and no turn.
pub struct Connection {
    sessions: Arc<Sessions>,
    spec: Arc<AgentSpec>,
    outbox: Arc<Outbox>,
    /// The client's `initialize`, as agents get it.
    initialize: OnceLock<Box<InitializeRequest>>,
    /// Among the gateway's connections, and the tenant's.
    _places: (OwnedSemaphorePermit, Place),
}

impl Connection {
    pub(crate) fn new(
        sessions: Arc<Sessions>,
        caller: Caller,
        spec: Arc<AgentSpec>,
        places: (OwnedSemaphorePermit, Place),
    ) -> Self {
        let outbox = Outbox::new(&sessions, caller);
        Self { sessions, spec, outbox, initialize: OnceLock::new(), _places: places }
    }

    pub fn caller(&self) -> &Caller {
        &self.outbox.caller
    }

    /// As it was configured when the connection was opened.
    pub fn agent(&self) -> &AgentSpec {
        &self.spec
    }

    /// Takes one message from the client. All that follows from it comes out of [`Self::next`].
    pub async fn receive(&self, message: Result<Frame<&str>, Invalid>) {
        // Past the rate, a cancel or an answer must still get through.
        let refusal = match self.initialize.get() {
            None if message.as_ref().is_ok_and(Frame::is_initialize) => None,
            _ => self.caller().pace().await.err(),
        };
        let frame = match message {
            Ok(frame) => frame,
            Err(Invalid { id, error }) => {
                return self.outbox.push_frame(write::error_response(&id, &error));
            }
        };
        let limits = &self.sessions.limits;
        let too_large =
            (frame.text().len() > limits.max_message()).then(|| limits.message_too_large());
        let (id, outcome) = match (frame.kind(), too_large) {
            (Kind::Request(_), Some(error)) => (frame.id(), Err(error)),
            (_, Some(error)) => ("null", Err(error)),
            (Kind::Request(method), None) => {
                (frame.id(), self.on_request(method, &frame, refusal).await)
            }
            (Kind::Notification(Method::Other), None) if refusal.is_some() => return,
            (Kind::Notification(method), None) => return self.on_notification(method, frame).await,
            (Kind::Response, None) => return self.on_answer(frame).await,
        };
        if let Err(error) = outcome {
            self.outbox.push_frame(write::error_response(id, &error));
        }
    }

    /// Waits for messages to the client on `lanes`, and gives each to `sink`. The share covers them
    /// until they are written. Returns nothing once the connection is closed and they are all out.
    /// Cancel-safe.
    pub async fn next(&self, lanes: Lanes<'_>, sink: impl FnMut(&[u8], Source)) -> Option<Share> {
        self.outbox.next(lanes, sink).await
    }

    /// Gives `sink` the first of these updates again, and as many more as make a batch. They must
    /// have come out of [`Self::next`] as [`Source::Update`]. Returns nothing if they cannot be read.
    pub async fn repeat(
        &self,
        updates: &mut Updates,
        sink: impl FnMut(&[u8], Source),
    ) -> Option<Share> {
        self.outbox.repeat(updates, sink).await
    }

    /// Keeps a session's messages for its own stream, which has ended and may be resumed.
    pub fn hold(&self, session: SessionId, time: Duration) {
        self.outbox.hold(session, time);
    }

    /// Has every stream look again, after a change in which sessions have their own.
    pub fn reroute(&self) {
        self.outbox.reroute();
    }

    pub fn is_closed(&self) -> bool {
        self.outbox.is_closed()
    }

    /// Takes no more messages for the client.
    pub fn close(&self) {
        self.outbox.end();
    }

    /// Answers an `initialize` request, without going through the outbox.
    pub async fn initialize(&self, frame: &Frame<&str>) -> Result<Vec<u8>, Invalid> {
        let theirs: InitializeRequest = small(frame)
            .and_then(Frame::params)
            .map_err(|error| Invalid { id: frame.id().into(), error })?;
        let gates = Gates::of(&theirs.client_capabilities);
        if self.initialize.set(capabilities::toward_agent(theirs).into()).is_ok() {
            self.outbox.set_gates(gates);
        }
        let agent = self.sessions.pool.describe(&self.spec).await;
        Ok(write::response(frame.id(), &capabilities::toward_client(agent.as_deref())))
    }

    async fn on_request(
        &self,
        method: Method,
        frame: &Frame<&str>,
        refusal: Option<Error>,
    ) -> Result<()> {
        if let Some(refusal) = refusal.clone().filter(|_| method != Method::Prompt) {
            return Err(refusal);
        }
        let not_offered =
            || Reason::MethodNotFound.because("the gateway does not offer this method");
        let initialize = || {
            self.initialize
                .get()
                .ok_or_else(|| Reason::InvalidRequest.because("send initialize first"))
        };
        let request = match method {
            Method::Initialize => {
                self.outbox.push_frame(
                    Box::pin(self.initialize(frame)).await.map_err(|invalid| invalid.error)?,
                );
                return Ok(());
            }
            Method::List => {
                initialize()?;
                let page = Box::pin(list::sessions(
                    &*self.sessions.store,
                    self.caller().owner(),
                    &self.spec,
                    frame.params()?,
                ))
                .await?;
                self.outbox.push_frame(write::response(frame.id(), &page));
                return Ok(());
            }
            Method::New => {
                let (setup, cwd) = Setup::read(frame, initialize()?, &self.current_spec())?;
                let wishes = extension::of(frame)?.map(|json| Wishes::read(json.as_bytes()));
                let new =
                    NewSession { setup, cwd, wishes: wishes.transpose()?.unwrap_or_default() };
                let session =
                    Box::pin(self.sessions.create(self.caller().owner(), &self.spec.name, new))
                        .await?;
                return self.submit(&session, method, frame, Request::Create).await;
            }
            Method::Load | Method::Resume => {
                let (setup, _) = Setup::read(frame, initialize()?, &self.current_spec())?;
                let session = self.session_of(frame, Access::View).await?;
                let replay = match Asked::read(frame)?.after {
                    Some(seq) => Replay::After(seq),
                    None if method == Method::Load => Replay::All,
                    None => Replay::Nothing,
                };
                // A client that only goes on where it was is not about to prompt.
                let may_wake = !matches!(replay, Replay::After(_))
                    && session.acl.require(self.caller(), Access::Drive).is_ok()
                    && self.caller().tenant.admit_agent().is_ok()
                    && self.sessions.pool.has_room();
                let setup = (session.acl.owner == *self.caller().owner()).then(|| setup.into());
                return self
                    .submit(&session, method, frame, Request::Attach { setup, replay, may_wake })
                    .await;
            }
            Method::Prompt => {
                let asked = Asked::read(frame)?;
                if asked.credentials.is_some() {
                    return Err(Reason::InvalidParams
                        .because("a prompt is journaled, so it cannot carry credentials"));
                }
                check_prompt(frame)?;
                let sender =
                    Sender { origin: self.outbox.origin, turn_id: asked.turn_id.map(Arc::from) };
                Request::Prompt { frame: frame.clone().into_owned(), sender, refusal }
            }
            Method::Close => Request::Close,
            Method::Delete => Request::Delete,
            Method::SetMode | Method::SetModel | Method::SetConfigOption => {
                Request::Call(frame.clone().into_owned())
            }
            Method::Other if frame.raw_session().is_some() => {
                Request::Call(frame.clone().into_owned())
            }
            _ => return Err(not_offered()),
        };
        initialize()?;
        let needed = if method == Method::Delete { Access::Own } else { Access::Drive };
        let session = self.session_of(frame, needed).await?;
        self.submit(&session, method, frame, request).await
    }

    async fn submit(
        &self,
        session: &Handle,
        method: Method,
        frame: &Frame<&str>,
        request: Request,
    ) -> Result<()> {
        let (reply, session) = Reply::open(&self.outbox, session, method, frame.id())?;
        let unsent = session.request(reply, request).await;
        if let Some(reply) = unsent {
            self.outbox.forget(session.id);
            let is_stopping = self.sessions.stop.is_cancelled() || session.elsewhere.is_some();
            reply.send(Response::Error(if is_stopping {
                Error::shutting_down()
            } else {
                Error::session_not_found()
            }));
        }
        Ok(())
    }

    /// A notification has no response, so one that cannot be delivered is dropped.
    async fn on_notification(&self, method: Method, frame: Frame<&str>) {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct CancelRequest<'a> {
            #[serde(borrow)]
            request_id: &'a RawValue,
        }
        let (session, event) = match method {
            Method::Cancel => (self.session_of(&frame, Access::Drive).await, Event::Cancel),
            Method::Other => {
                (self.session_of(&frame, Access::Drive).await, Event::Notify(frame.into_owned()))
            }
            Method::CancelRequest => {
                let open = frame.params().ok().and_then(|CancelRequest { request_id }| {
                    self.outbox.open_request(request_id.get())
                });
                let Some((session, ticket)) = open else { return };
                (self.session(session, Access::Drive).await, Event::Withdraw(ticket))
            }
            _ => return,
        };
        if let Ok(session) = session {
            session.send(Command::Event(event, self.caller().owner().clone())).await;
        }
    }

    async fn on_answer(&self, frame: Frame<&str>) {
        let Some((id, question)) = question_id::parse(frame.id()) else { return };
        self.outbox.mark_answered(id, question);
        if let Ok(session) = self.session(id, Access::Drive).await {
            let answer = Event::Answer {
                question,
                frame: frame.into_owned(),
                subject: self.caller().owner().subject.clone(),
            };
            session.send(Command::Event(answer, self.caller().owner().clone())).await;
        }
    }

    fn current_spec(&self) -> Arc<AgentSpec> {
        self.sessions.spec(&self.spec.name).unwrap_or_else(|| self.spec.clone())
    }

    async fn session_of(&self, frame: &Frame<&str>, needed: Access) -> Result<Handle> {
        let id = frame
            .session()
            .ok_or_else(|| Reason::InvalidParams.because("sessionId must be a string"))?;
        self.session(id.parse().map_err(|_| Error::session_not_found())?, needed).await
    }

    /// A session of another agent is not found here.
    async fn session(&self, id: SessionId, needed: Access) -> Result<Handle> {
        let handle = match self.outbox.attached(id) {
            Some(handle) => handle,
            None => Box::pin(self.sessions.find(self.caller(), id, Access::View)).await?,
        };
        if *handle.agent != self.spec.name {
            return Err(Error::session_not_found());
        }
        handle.acl.require(self.caller(), needed).map(|()| handle)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.close();
    }
}

/// An `initialize` is kept for the life of its connection and its sessions.
fn small<'a, 't>(frame: &'a Frame<&'t str>) -> Result<&'a Frame<&'t str>> {
    const MAX_INITIALIZE: usize = 64 * 1024;
    let too_large = || Reason::MessageTooLarge.because("initialize may take up to 64 KiB");
    Some(frame).filter(|frame| frame.text().len() <= MAX_INITIALIZE).ok_or_else(too_large)
}

/// Other clients get each block of a prompt as a message, so their number is bounded.
pub(crate) const MAX_BLOCKS: usize = 1024;

pub(crate) fn check_prompt(frame: &Frame<&str>) -> Result<()> {
    #[derive(Deserialize)]
    struct Params<'a> {
        #[serde(borrow)]
        prompt: ArrayVec<&'a RawValue, MAX_BLOCKS>,
    }
    let Params { prompt } = frame.params()?;
    match prompt.iter().all(|block| block.get().starts_with('{')) {
        true => Ok(()),
        false => Err(Reason::InvalidParams.because("a prompt is a list of content blocks")),
    }
}
