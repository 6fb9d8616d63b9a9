//! What a handler can take from its request.

use std::collections::BTreeMap;

use acpgate_runtime::{Access, CredentialChanges, Reason, Result, Share, Wishes};
use async_trait::async_trait;
use pingora::protocols::http::ServerSession;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::Call;
use super::openapi::{BYTES, Description};
use crate::edge::body;

/// An input that keeps the connection takes it out, and so comes last.
type Http<'a> = Option<&'a mut ServerSession>;

#[async_trait]
pub(super) trait Input<'a>: Sized + Send + 'a {
    fn describe(_: &mut Description) {}
    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self>;
}

/// Data that can be read, and described.
trait Shape: DeserializeOwned + JsonSchema + Send + 'static {}

impl<T: DeserializeOwned + JsonSchema + Send + 'static> Shape for T {}

fn borrow<'h>(http: &'h mut Http) -> &'h mut ServerSession {
    http.as_mut().expect("no input comes after one that keeps the connection")
}

#[async_trait]
impl<'a> Input<'a> for () {
    async fn read(_: Call<'a>, _: &mut Http<'a>) -> Result<Self> {
        Ok(())
    }
}

#[async_trait]
impl<'a, A: Input<'a>, B: Input<'a>> Input<'a> for (A, B) {
    fn describe(description: &mut Description) {
        A::describe(description);
        B::describe(description);
    }

    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        Ok((A::read(call, http).await?, B::read(call, http).await?))
    }
}

/// A JSON body of up to 256 KiB.
pub(super) struct Body<T>(pub(super) T);

#[async_trait]
impl<'a, T: Shape> Input<'a> for Body<T> {
    fn describe(description: &mut Description) {
        description.json_body::<T>();
    }

    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        parse(&body::read_small(call.edge, borrow(http), call.caller).await?.0).map(Self)
    }
}

/// A JSON body that may be as large as a message of ACP.
pub(super) struct Message<T>(pub(super) T, pub(super) Share);

#[async_trait]
impl<'a, T: Shape> Input<'a> for Message<T> {
    fn describe(description: &mut Description) {
        description.json_body::<T>();
    }

    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        let (body, share) = body::read_message(call.edge, borrow(http), call.caller).await?;
        Ok(Self(parse(body::without_bom(&body))?, share))
    }
}

fn parse<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    serde_json::from_slice(body)
        .map_err(|error| Reason::InvalidParams.because(format!("the body is wrong: {error}")))
}

#[async_trait]
impl<'a> Input<'a> for Wishes {
    fn describe(description: &mut Description) {
        description.json_body::<Self>();
    }

    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        let (body, _) = body::read_small(call.edge, borrow(http), call.caller).await?;
        if body.is_empty() { Ok(Self::default()) } else { Self::read(&body) }
    }
}

#[async_trait]
impl<'a> Input<'a> for CredentialChanges {
    fn describe(description: &mut Description) {
        description.json_body::<BTreeMap<String, Option<String>>>();
    }

    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        Self::read(&body::read_small(call.edge, borrow(http), call.caller).await?.0)
    }
}

pub(super) struct Query<T>(pub(super) T);

#[async_trait]
impl<'a, T: Shape> Input<'a> for Query<T> {
    fn describe(description: &mut Description) {
        description.parameters::<T>("query");
    }

    async fn read(_: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        parse_query(borrow(http).req_header().uri.query().unwrap_or_default()).map(Self)
    }
}

/// A query that may also have `metadata.KEY=VALUE`.
pub(super) struct Labelled<T>(pub(super) T, pub(super) BTreeMap<String, String>);

#[async_trait]
impl<'a, T: Shape> Input<'a> for Labelled<T> {
    fn describe(description: &mut Description) {
        description.parameters::<T>("query");
    }

    async fn read(_: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        let pairs = borrow(http).req_header().uri.query().unwrap_or_default().split('&');
        let (labels, rest): (Vec<_>, Vec<_>) =
            pairs.partition(|pair| pair.starts_with("metadata."));
        let labels = Vec::from_iter(labels.into_iter().map(|pair| &pair["metadata.".len()..]));
        Ok(Self(parse_query(&rest.join("&"))?, parse_query(&labels.join("&"))?))
    }
}

fn parse_query<T: DeserializeOwned>(query: &str) -> Result<T> {
    let pairs = serde_urlencoded::Deserializer::new(url::form_urlencoded::parse(query.as_bytes()));
    serde_path_to_error::deserialize(pairs)
        .map_err(|error| Reason::InvalidParams.because(format!("the query is wrong: {error}")))
}

/// The headers that `T` has fields for, by their names in lower case.
pub(super) struct Headers<T>(pub(super) T);

#[async_trait]
impl<'a, T: Shape> Input<'a> for Headers<T> {
    fn describe(description: &mut Description) {
        description.parameters::<T>("header");
    }

    async fn read(_: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        let all = borrow(http).req_header().headers.iter();
        let all = all.map(|(name, value)| {
            (name.to_string(), String::from_utf8_lossy(value.as_bytes()).into())
        });
        let read = serde_json::from_value(serde_json::Value::Object(all.collect())).map(Self);
        read.map_err(|error| Reason::InvalidParams.because(format!("a header is wrong: {error}")))
    }
}

/// A body of any bytes, which the handler passes on as it comes.
pub(super) struct Upload<'a>(pub(super) body::Reader<'a>);

#[async_trait]
impl<'a> Input<'a> for Upload<'a> {
    fn describe(description: &mut Description) {
        description.raw_body(BYTES);
    }

    async fn read(call: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        let http = http.take().expect("one input keeps the connection");
        body::Reader::new(call.edge, http, call.runtime.limits().disk).map(Self)
    }
}

/// Tells a handler that takes long when its client has left.
pub(super) struct Client<'a>(&'a mut ServerSession);

#[async_trait]
impl<'a> Input<'a> for Client<'a> {
    async fn read(_: Call<'a>, http: &mut Http<'a>) -> Result<Self> {
        Ok(Self(http.take().expect("one input keeps the connection")))
    }
}

impl Client<'_> {
    /// Gives up on `work` when the client leaves, its token ends, or it loses that access to the session.
    pub(super) async fn wait_for<T>(
        self,
        call: Call<'_>,
        needed: Access,
        work: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.0.set_read_timeout(None);
        tokio::select! {
            done = work => done,
            _ = self.0.read_body_or_idle(true) => Err(Reason::InvalidRequest.because("the client has left")),
            ended = call.until_cut() => Err(ended),
            denied = call.runtime.until_denied(call.caller, call.names[0], needed) => Err(denied),
        }
    }
}
