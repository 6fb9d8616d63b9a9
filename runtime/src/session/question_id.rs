//! The request id under which clients are asked a question. It names the session and the entry, so
//! any connection can route the answer without having seen the question.

use crate::SessionId;

pub(crate) fn name(session: SessionId, question: u64) -> String {
    format!("{session}:{question}")
}

pub(crate) fn parse(json: &str) -> Option<(SessionId, u64)> {
    let (session, question) = json.trim_matches('"').split_once(':')?;
    Some((session.parse().ok()?, question.parse().ok()?))
}
