//! Turns, for callers who do not speak ACP.

use std::borrow::Cow;
use std::time::Duration;

use arrayvec::ArrayVec;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use tokio::time::timeout;

use super::Runtime;
use crate::acp::extension::check_key;
use crate::acp::{Frame, Method, write};
use crate::connection::{Events, MAX_BLOCKS, Reply, check_prompt};
use crate::journal::{Entry, Kind, Sender};
use crate::ledger::TokenSums;
use crate::session::{Access, Command, Event, Handle, Request};
use crate::{Caller, Error, Reason, Result, SessionId, Share};

const MAX_TEXT: usize = 1024 * 1024;
const BATCH: usize = 1024 * 1024;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewPrompt {
    text: Option<String>,
    /// ACP's content blocks, such as images. They come after the text.
    #[serde(default)]
    #[schemars(with = "Vec<Map<String, Value>>")]
    content: Option<Box<RawValue>>,
    /// A prompt with the same id runs once. It can also be the header `Idempotency-Key`.
    pub turn_id: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Turn {
    pub id: String,
    state: TurnState,
    stop_reason: Option<String>,
    /// Why it failed, if it did.
    error: Option<TurnError>,
    /// What the agent has said since its last tool call, up to 1 MiB.
    text: String,
    usage: TokenSums,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum TurnState {
    Queued,
    Running,
    /// For the answer to a question.
    Waiting,
    Ended,
}

#[derive(Serialize, JsonSchema)]
struct TurnError {
    /// Unset for an error of the agent's own.
    reason: Option<String>,
    message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Params<'a> {
    session_id: SessionId,
    prompt: &'a [&'a RawValue],
}

fn blocks_of(content: &RawValue) -> Result<ArrayVec<&RawValue, MAX_BLOCKS>> {
    serde_json::from_str(content.get())
        .map_err(|_| Reason::InvalidParams.because("content is a list of up to 1024 blocks"))
}

impl Runtime {
    /// Returns once the prompt is stored.
    pub async fn prompt(&self, caller: &Caller, session: &str, new: NewPrompt) -> Result<Turn> {
        let session = self.find(caller, session, Access::Drive).await?;
        check_key(new.turn_id.as_deref())?;
        let id = new.turn_id.unwrap_or_else(|| SessionId::random().to_string());
        let text = new.text.map(|text| write::raw(&json!({ "type": "text", "text": text })));
        let content = new.content.as_deref().map(blocks_of).transpose()?.unwrap_or_default();
        let blocks = Vec::from_iter(text.as_deref().into_iter().chain(content));
        let line =
            write::request(0, Method::Prompt, &Params { session_id: session.id, prompt: &blocks });
        if blocks.is_empty() {
            return Err(Reason::InvalidParams.because("a prompt needs text or content"));
        } else if line.len() > self.limits().max_message() {
            return Err(self.limits().message_too_large());
        }
        let frame = Frame::parse(&line).map_err(|invalid| invalid.error)?;
        check_prompt(&frame)?;

        let (reply, mut response) = Reply::direct(&self.sessions, caller);
        let sender = Sender { origin: reply.outbox().origin, turn_id: Some(id.as_str().into()) };
        session
            .request(reply, Request::Prompt { frame: frame.into_owned(), sender, refusal: None })
            .await;
        // A prompt that is refused has no turn, and has had its response by then.
        match (self.find_turn(&session, &id).await, response.try_recv()) {
            (Err(missing), Ok(response)) => response.into_outcome().and(Err(missing)),
            (turn, _) => turn,
        }
    }

    /// Waits up to `patience` for it to end, or for a question to be open.
    pub async fn turn(
        &self,
        caller: &Caller,
        session: &str,
        id: &str,
        patience: Duration,
    ) -> Result<Turn> {
        let session = self.find(caller, session, Access::View).await?;
        if !patience.is_zero() {
            timeout(patience, self.until_turn_rests(caller, &session, id))
                .await
                .unwrap_or(Ok(()))?;
        }
        self.find_turn(&session, id).await
    }

    async fn until_turn_rests(&self, caller: &Caller, session: &Handle, id: &str) -> Result<()> {
        let events =
            Events::open(&self.sessions, caller, session, session.look().await?.head.seq).await?;
        loop {
            let seen = session.look().await?;
            if (seen.turn_id.as_deref() == Some(id) && !seen.questions.is_empty())
                || seen.turn_id.iter().chain(&seen.queued).all(|open| &**open != id)
            {
                return Ok(());
            }
            let mut has_news = false;
            while !has_news {
                events
                    .next(|_, name, _| {
                        has_news |= matches!(name, "state" | "turn_end" | "question")
                    })
                    .await
                    .ok_or_else(Error::session_not_found)?;
            }
        }
    }

    /// Cancels the turn, and the prompts behind it.
    pub async fn cancel(&self, caller: &Caller, session: &str) -> Result<()> {
        let session = self.find(caller, session, Access::Drive).await?;
        session.send(Command::Event(Event::Cancel, caller.owner.clone())).await;
        session.look().await.map(drop)
    }

    pub async fn events(&self, caller: &Caller, session: &str, after: u64) -> Result<Events> {
        Events::open(
            &self.sessions,
            caller,
            &self.find(caller, session, Access::View).await?,
            after,
        )
        .await
    }

    async fn find_turn(&self, session: &Handle, id: &str) -> Result<Turn> {
        let (seen, store) = (session.look().await?, &self.sessions.store);
        let (state, first, response) = if seen.turn_id.as_deref() == Some(id) {
            (
                if seen.questions.is_empty() { TurnState::Running } else { TurnState::Waiting },
                seen.head.open_turn,
                Value::Null,
            )
        } else if seen.queued.iter().any(|queued| &**queued == id) {
            (TurnState::Queued, None, Value::Null)
        } else {
            let ended = store
                .turn_result(session.id, id)
                .await?
                .ok_or_else(|| Reason::NotFound.because("no such turn"))?;
            (
                TurnState::Ended,
                ended.turn,
                serde_json::from_slice(&ended.response).unwrap_or_default(),
            )
        };
        let (text, usage) = match first {
            Some(first) => (
                self.last_words(session, first).await?,
                store.tokens(session.id, Some(first)).await?,
            ),
            None => Default::default(),
        };
        let string = |value: &Value| value.as_str().map(String::from);
        let error = &response["error"];
        let error = string(&error["message"])
            .map(|message| TurnError { reason: string(&error["data"]["reason"]), message });
        Ok(Turn {
            id: id.into(),
            state,
            stop_reason: string(&response["result"]["stopReason"]),
            error,
            text,
            usage,
        })
    }

    /// The last message of the turn that begins at the entry `first`.
    async fn last_words(&self, session: &Handle, first: u64) -> Result<String> {
        let (mut words, mut next, mut share) = (Words::default(), first + 1, Share::default());

        loop {
            let rows = self.sessions.store.read(session.id, next, BATCH).await?;
            let Some(last) = rows.last() else { return Ok(words.text) };
            next = last.head.seq + 1;
            for row in &rows {
                self.budget(&session.acl.owner).grow(&mut share, row.size)?;
                for entry in row.unpack()?.entries().filter(|entry| entry.seq > first) {
                    match entry.kind {
                        Kind::TurnEnd => return Ok(words.text),
                        Kind::Update => words.follow(&entry),
                        _ => {}
                    }
                }
            }
        }
    }
}

#[derive(Default)]
struct Words {
    text: String,
    /// A tool has been called since, so the next chunk begins another message.
    is_over: bool,
}

impl Words {
    fn follow(&mut self, entry: &Entry) {
        #[derive(Deserialize)]
        struct Message<'a> {
            #[serde(borrow)]
            params: Params<'a>,
        }
        #[derive(Deserialize)]
        struct Params<'a> {
            #[serde(borrow)]
            update: Update<'a>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Update<'a> {
            session_update: &'a str,
            #[serde(borrow)]
            content: Option<&'a RawValue>,
        }
        #[derive(Deserialize)]
        struct Content<'a> {
            #[serde(borrow)]
            text: Cow<'a, str>,
        }
        let Ok(Message { params: Params { update } }) = serde_json::from_slice(entry.json) else {
            return;
        };
        self.is_over |= update.session_update == "tool_call";
        let chunk = update.content.filter(|_| update.session_update == "agent_message_chunk");
        if let Some(Ok(Content { text })) = chunk.map(|content| serde_json::from_str(content.get()))
        {
            if std::mem::take(&mut self.is_over) {
                self.text.clear();
            }
            self.text.push_str(&text[..text.floor_char_boundary(MAX_TEXT - self.text.len())]);
        }
    }
}
