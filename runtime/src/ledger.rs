//! The two books that outlive sessions: what was used, and who did what. Lines are only added, and
//! hold nothing that was said in a session.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{Owner, SessionId};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[repr(u8)]
pub enum Book {
    Usage = 1,
    Audit = 2,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Line {
    pub(crate) book: Book,
    /// Milliseconds since 1970.
    pub(crate) at: u64,
    /// Whom it is about. An operator who acts on it may belong to another.
    pub(crate) tenant: Arc<str>,
    pub(crate) issuer: Arc<str>,
    pub(crate) subject: Arc<str>,
    pub(crate) session: Option<SessionId>,
    /// What it adds to the tenant's spending.
    pub(crate) tokens: u64,
    /// A JSON object with the rest.
    pub(crate) body: String,
}

/// Each line has all fields, so that any set of lines can be summed.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Usage<'a> {
    pub(crate) agent: &'a str,
    /// For a model call, the number of the event that began its turn.
    pub(crate) turn: Option<u64>,
    pub(crate) turns: u64,
    pub(crate) sandbox_seconds: f64,
    #[serde(flatten)]
    pub(crate) tokens: Tokens,
}

/// What one model call used.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Tokens {
    pub model: Option<String>,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    /// The call was cut before the provider had said.
    pub estimated: bool,
    /// The tenant's own key paid for it.
    pub own_key: bool,
}

#[derive(Debug, Default, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct TokenSums {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
}

impl TokenSums {
    /// Of the bodies of usage lines, in one turn or in all.
    pub(crate) fn of(bodies: Vec<String>, turn: Option<u64>) -> Self {
        let lines = bodies.iter().filter_map(|body| serde_json::from_str::<Value>(body).ok());
        let lines =
            Vec::from_iter(lines.filter(|line| turn.is_none_or(|turn| line["turn"] == turn)));
        let sum = |field: &str| {
            lines.iter().filter_map(|line| line[field].as_u64()).fold(0, u64::saturating_add)
        };
        Self {
            input_tokens: sum("inputTokens"),
            output_tokens: sum("outputTokens"),
            cache_read_tokens: sum("cacheReadTokens"),
            cache_write_tokens: sum("cacheWriteTokens"),
        }
    }

    pub(crate) fn total(&self) -> u64 {
        self.input_tokens + self.output_tokens + self.cache_read_tokens + self.cache_write_tokens
    }
}

impl Line {
    /// Usage is the session's owner's, whoever drives it.
    pub(crate) fn usage(owner: &Owner, session: SessionId, usage: &Usage) -> Self {
        let Tokens { input_tokens, output_tokens, cache_read_tokens, cache_write_tokens, .. } =
            usage.tokens;
        let tokens = input_tokens + output_tokens + cache_read_tokens + cache_write_tokens;
        Self { tokens, ..Self::new(Book::Usage, owner, Some(session), usage) }
    }

    /// `detail` is an object, or null.
    pub(crate) fn audit(
        actor: &Owner,
        tenant: &Arc<str>,
        session: Option<SessionId>,
        action: &str,
        mut detail: Value,
    ) -> Self {
        detail["action"] = action.into();
        if actor.tenant != *tenant {
            detail["actorTenant"] = json!(actor.tenant);
        }
        Self { tenant: tenant.clone(), ..Self::new(Book::Audit, actor, session, &detail) }
    }

    fn new(book: Book, who: &Owner, session: Option<SessionId>, body: &impl Serialize) -> Self {
        let Owner { issuer, tenant, subject } = who.clone();
        let body = serde_json::to_string(body).expect("the gateway's own types serialize");
        Self { book, at: now(), tenant, issuer, subject, session, tokens: 0, body }
    }

    pub(crate) fn to_json(&self, id: u64) -> Value {
        let mut line: Value = serde_json::from_str(&self.body).unwrap_or_default();
        line["id"] = id.to_string().into();
        line["time"] = rfc3339(self.at).into();
        line["tenant"] = json!(self.tenant);
        line["issuer"] = json!(self.issuer);
        line["subject"] = json!(self.subject);
        line["session"] = json!(self.session);
        line
    }
}

/// In milliseconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

pub(crate) fn day_of(millis: u64) -> u64 {
    millis / (24 * 60 * 60 * 1000)
}

pub(crate) fn rfc3339(millis: u64) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(millis))
        .to_string()
}
