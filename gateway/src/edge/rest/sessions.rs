//! Sessions, their turns and their questions.

use std::io::Write;
use std::time::{Duration, SystemTime};

use acpgate_runtime::{
    Access, Answer, CredentialChanges, Events, NewPrompt, Page, Question, Reason, Result,
    SessionFilter, SessionSummary, SessionView, Share, Turn, Wishes,
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::Call;
use super::input::{Body, Client, Headers, Labelled, Message, Query};
use super::output::{Json, List, Media, Streamed, Text};
use crate::edge::respond::{EVENT_STREAM, KEEPALIVE};

const MAX_WAIT: Duration = Duration::from_secs(10 * 60);
const USUAL_PREVIEW: Duration = Duration::from_secs(60 * 60);

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Repeatable {
    /// Sent again with the same key, the request gives the same result and does nothing twice.
    idempotency_key: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Resuming {
    /// It counts before `after`.
    last_event_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct After {
    /// Only the events after this one.
    #[serde(default)]
    after: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Patience {
    /// Wait this long for the turn to end or to ask a question, up to 10 minutes.
    #[serde(default)]
    wait_ms: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct NewPreview {
    port: u16,
    /// An hour, if unset. It never outlasts the caller's token.
    ttl_ms: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Preview {
    /// It holds the grant.
    url: String,
    expires_at: String,
}

pub(super) struct EventStream;

impl Media for EventStream {
    const TYPE: &str = EVENT_STREAM;
}

pub(super) async fn create_session(
    call: Call<'_>,
    (Headers(headers), mut wishes): (Headers<Repeatable>, Wishes),
) -> Result<Json<SessionView, 201>> {
    let agent = call.edge.agent_or_default(call.caller, wishes.agent.take())?;
    wishes.idempotency_key = headers.idempotency_key.or(wishes.idempotency_key);
    call.runtime.create_session(call.caller, &agent, wishes).await.map(Json)
}

pub(super) async fn list_sessions(
    call: Call<'_>,
    Labelled(filter, labels): Labelled<SessionFilter>,
) -> Result<Json<Page<SessionSummary>>> {
    call.runtime.list_sessions(call.caller, filter, labels).await.map(Json)
}

pub(super) async fn get_session(call: Call<'_>, (): ()) -> Result<Json<SessionView>> {
    call.runtime.session(call.caller, call.names[0]).await.map(Json)
}

pub(super) async fn delete_session(call: Call<'_>, (): ()) -> Result<()> {
    call.runtime.delete_session(call.caller, call.names[0]).await
}

pub(super) async fn prompt(
    call: Call<'_>,
    (Headers(headers), Message(mut new, _share)): (Headers<Repeatable>, Message<NewPrompt>),
) -> Result<Json<Turn, 202>> {
    new.turn_id = headers.idempotency_key.or(new.turn_id);
    call.runtime.prompt(call.caller, call.names[0], new).await.map(Json)
}

pub(super) async fn get_turn(
    call: Call<'_>,
    (Query(patience), client): (Query<Patience>, Client<'_>),
) -> Result<Json<Turn>> {
    let ([session, turn], wait) =
        (call.names, Duration::from_millis(patience.wait_ms).min(MAX_WAIT));
    client
        .wait_for(call, Access::View, call.runtime.turn(call.caller, session, turn, wait))
        .await
        .map(Json)
}

pub(super) async fn cancel(call: Call<'_>, (): ()) -> Result<()> {
    call.runtime.cancel(call.caller, call.names[0]).await
}

pub(super) async fn close_session(call: Call<'_>, (): ()) -> Result<()> {
    call.runtime.close_session(call.caller, call.names[0]).await
}

pub(super) async fn follow_events(
    call: Call<'_>,
    (Headers(headers), Query(query)): (Headers<Resuming>, Query<After>),
) -> Result<Streamed<EventStream>> {
    let after = headers.last_event_id.map_or(Ok(query.after), |id| id.parse());
    let after = after
        .map_err(|_| Reason::InvalidParams.because("Last-Event-ID is not an event's number"))?;
    let (events, keepalive) =
        (call.runtime.events(call.caller, call.names[0], after).await?, call.edge.keepalive());
    let batches = stream::unfold((events, Share::default()), move |(events, written)| async move {
        drop(written);
        let (batch, share) = match timeout(keepalive, next_batch(&events)).await {
            Ok(batch) => batch?,
            Err(_) if events.is_over() => return None,
            Err(_) => (Bytes::from_static(KEEPALIVE), Share::default()),
        };
        Some((Ok(batch), (events, share)))
    });
    // A proxy may hold the head back until there is a body.
    let all = stream::iter([Ok(Bytes::from_static(KEEPALIVE))]).chain(batches);
    Ok(Streamed::new(all.boxed()))
}

async fn next_batch(events: &Events) -> Option<(Bytes, Share)> {
    let mut batch = Vec::new();
    let write = |seq: Option<u64>, name: &str, json: &[u8]| {
        seq.iter()
            .try_for_each(|seq| writeln!(batch, "id: {seq}"))
            .expect("a vector takes any write");
        [b"event: ", name.as_bytes(), b"\ndata: ", json, b"\n\n"]
            .iter()
            .for_each(|part| batch.extend_from_slice(part));
    };
    let share = events.next(write).await?;
    Some((batch.into(), share))
}

pub(super) async fn list_questions(call: Call<'_>, (): ()) -> Result<Json<List<Question>>> {
    Ok(Json(List { items: call.runtime.questions(call.caller, call.names[0]).await? }))
}

pub(super) async fn answer_question(call: Call<'_>, Body(answer): Body<Answer>) -> Result<()> {
    call.runtime.answer(call.caller, call.names[0], call.names[1], answer).await
}

pub(super) async fn get_log(call: Call<'_>, (): ()) -> Result<Text> {
    call.runtime.log(call.caller, call.names[0]).await.map(Text)
}

pub(super) async fn set_credentials(call: Call<'_>, changes: CredentialChanges) -> Result<()> {
    call.runtime.set_credentials(call.caller, call.names[0], changes).await
}

pub(super) async fn open_preview(
    call: Call<'_>,
    Body(new): Body<NewPreview>,
) -> Result<Json<Preview, 201>> {
    call.runtime.admit_preview(call.caller, call.names[0], new.port).await?;
    let ttl = new.ttl_ms.map_or(USUAL_PREVIEW, |millis| Duration::from_millis(millis.into()));
    let (url, ends) = call.edge.preview_link(call.principal, call.names[0], new.port, ttl)?;
    Ok(Json(Preview {
        url,
        expires_at: humantime::format_rfc3339(SystemTime::UNIX_EPOCH + ends).to_string(),
    }))
}
