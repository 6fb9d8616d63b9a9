//! A session's files and commands. The work is done in its sandbox, by [`crate::workspace`].

use std::time::Duration;

use acpgate_runtime::{
    Access, Context, Page, Process, Reason, Result, Share, Transcript, Visit, page_size,
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::Call;
use super::input::{Client, Message, Query, Upload};
use super::job::{Job, check_words};
use super::openapi::BYTES;
use super::output::{Either, Json, Media, Streamed};
use crate::workspace::files::FileEntry;

const USUAL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_TIMEOUT: Duration = Duration::from_secs(2 * 60 * 60);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct NewCommand {
    // It is read apart, once it is known to be small.
    #[schemars(with = "Words")]
    command: Box<RawValue>,
    #[serde(default)]
    stdin: String,
    /// Ten minutes if unset, and at most two hours.
    timeout_ms: Option<u32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = "a command is a line for sh, or a list of a program and its arguments"
)]
enum Words {
    Line(String),
    List(Vec<String>),
}

#[derive(Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Ran {
    /// Null if it was killed at its timeout.
    exit_code: Option<i32>,
    timed_out: bool,
    stdout: String,
    stderr: String,
    /// One of those is only the last MiB.
    truncated: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Paging {
    #[serde(default)]
    cursor: String,
    limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Packing {
    #[serde(default)]
    gzip: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Unpacking {
    /// An entry for the character device 0:0 deletes the file of its name.
    #[serde(default)]
    deletions: bool,
}

pub(super) struct File;
pub(super) struct Tar;
pub(super) struct Gzip;
pub(super) struct Patch;

impl Media for File {
    const TYPE: &str = BYTES;
}

impl Media for Tar {
    const TYPE: &str = "application/x-tar";
}

impl Media for Gzip {
    const TYPE: &str = "application/gzip";
}

impl Media for Patch {
    const TYPE: &str = "text/x-diff; charset=utf-8";
}

pub(super) async fn exec(
    call: Call<'_>,
    (Message(new, _share), client): (Message<NewCommand>, Client<'_>),
) -> Result<Json<Ran>> {
    check_words(&[new.command.get()])?;
    let command = serde_json::from_str(new.command.get())
        .map_err(|error| Reason::InvalidParams.because(error.to_string()))?;
    let words = match &command {
        Words::Line(line) => vec!["sh", "-c", line],
        Words::List(words) => words.iter().map(String::as_str).collect(),
    };
    check_words(&words)?;
    let visit = call.runtime.visit(call.caller, call.names[0], Access::Drive).await?;
    let (mut transcript, mut share) = (Transcript::default(), Share::default());
    call.runtime.budget(call.caller.owner()).grow(&mut share, Transcript::MAX_SIZE)?;
    visit.note("session.exec").await?;
    let Process { input, output, .. } = &mut visit.run(words).await?;
    let feeding = async {
        input.write(new.stdin.as_bytes()).await.ok();
        input.end().await;
        std::future::pending().await
    };
    let limit = new
        .timeout_ms
        .map_or(USUAL_TIMEOUT, |millis| Duration::from_millis(millis.into()))
        .min(MAX_TIMEOUT);
    let running = async {
        tokio::select! {
            ended = timeout(limit, output.finish(&mut transcript)) => ended.ok().transpose(),
            never = feeding => never,
        }
    };
    let exit_code = client.wait_for(call, Access::Drive, running).await?;
    let (stdout, stderr, truncated) = transcript.into_texts();
    Ok(Json(Ran { exit_code, timed_out: exit_code.is_none(), stdout, stderr, truncated }))
}

pub(super) async fn list_files(
    call: Call<'_>,
    Query(paging): Query<Paging>,
) -> Result<Json<Page<FileEntry>>> {
    let limit = page_size(paging.limit).to_string();
    let mut job = Job::start(
        visit(call, Access::View).await?,
        &["list", "--", call.names[1], &paging.cursor, &limit],
    )
    .await?;
    let mut json = Vec::new();
    while let Some(piece) = job.next().await?.filter(|_| json.len() < Transcript::MAX_SIZE) {
        json.extend_from_slice(&piece);
    }
    serde_json::from_slice(&json).map(Json).or_fail(Reason::AgentExited, "the sandbox gave no list")
}

pub(super) async fn read_file(
    call: Call<'_>,
    paging: Query<Paging>,
) -> Result<Either<Streamed<File>, Json<Page<FileEntry>>>> {
    let mut job =
        Job::start(visit(call, Access::View).await?, &["read", "--", call.names[1]]).await?;
    match job.next().await {
        Err(_) if job.found_a_folder() => list_files(call, paging).await.map(Either::Second),
        first => Ok(Either::First(job.stream_after(first?))),
    }
}

pub(super) async fn write_file(call: Call<'_>, body: Upload<'_>) -> Result<()> {
    let visit = visit(call, Access::Drive).await?;
    visit.check_room()?;
    change(call, visit, &["write", "--", call.names[1]], Some(body), "session.write").await
}

pub(super) async fn remove_file(call: Call<'_>, (): ()) -> Result<()> {
    change(
        call,
        visit(call, Access::Drive).await?,
        &["remove", "--", call.names[1]],
        None,
        "session.write",
    )
    .await
}

pub(super) async fn upload(
    call: Call<'_>,
    (Query(how), body): (Query<Unpacking>, Upload<'_>),
) -> Result<()> {
    let visit = visit(call, Access::Drive).await?;
    visit.check_room()?;
    // The start is kept as a copy.
    let limit =
        (call.runtime.limits().disk.as_u64() / if visit.is_at_start { 2 } else { 1 }).to_string();
    let mut words = vec!["unpack", "--limit", &limit];
    words.extend(
        visit
            .is_at_start
            .then_some("--mark")
            .into_iter()
            .chain(how.deletions.then_some("--deletions")),
    );
    change(call, visit, &words, Some(body), "session.upload").await
}

pub(super) async fn download(
    call: Call<'_>,
    (Query(how), client): (Query<Packing>, Client<'_>),
) -> Result<Either<Streamed<Tar>, Streamed<Gzip>>> {
    let visit = visit(call, Access::View).await?;
    match how.gzip {
        false => Job::start(visit, &["pack"]).await?.stream(call, client).await.map(Either::First),
        true => Job::start(visit, &["pack", "--gzip"])
            .await?
            .stream(call, client)
            .await
            .map(Either::Second),
    }
}

pub(super) async fn diff(call: Call<'_>, client: Client<'_>) -> Result<Streamed<Patch>> {
    let visit = visit(call, Access::View).await?;
    if visit.is_mounted() {
        return Err(
            Reason::InvalidRequest.because("a folder of the host has no start to compare with")
        );
    }
    Job::start(visit, &["diff"]).await?.stream(call, client).await
}

pub(super) async fn changes(call: Call<'_>, manifest: Upload<'_>) -> Result<Streamed<Tar>> {
    let mut job = Job::start(visit(call, Access::View).await?, &["changes"]).await?;
    let first = job.feed(call, Some(manifest)).await?;
    Ok(job.stream_after(first))
}

async fn visit(call: Call<'_>, needed: Access) -> Result<Visit> {
    call.runtime.visit(call.caller, call.names[0], needed).await
}

async fn change(
    call: Call<'_>,
    visit: Visit,
    words: &[&str],
    body: Option<Upload<'_>>,
    action: &str,
) -> Result<()> {
    let mut job = Job::start(visit, words).await?;
    job.feed(call, body).await?;
    job.visit.note(action).await
}
