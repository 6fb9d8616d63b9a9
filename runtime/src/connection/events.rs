//! A session's journal as plain events, for callers who do not speak ACP. It is one more client.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use super::{Lanes, Outbox, Reply};
use crate::acp::Method;
use crate::acp::capabilities::Gates;
use crate::session::{Handle, Replay, Request, Sessions, question_id};
use crate::tenant::Place;
use crate::{Caller, Error, Reason, Result, SessionId, Share};

pub struct Events {
    outbox: Arc<Outbox>,
    session: SessionId,
    _place: Place,
}

type Object<'a> = BTreeMap<&'a str, &'a RawValue>;

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
    method: String,
    #[serde(borrow)]
    params: Object<'a>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Tag {
    seq: Option<u64>,
    more: bool,
}

impl Events {
    /// Those after the entry `after`, then the open questions, and then whatever comes.
    pub(crate) async fn open(
        sessions: &Sessions,
        caller: &Caller,
        session: &Handle,
        after: u64,
    ) -> Result<Self> {
        let head = session.look().await?.head.seq;
        if after > head {
            return Err(
                Reason::InvalidParams.because(format!("the session's last event is {head}"))
            );
        }
        let events = Self {
            outbox: Outbox::new(sessions, caller.clone()),
            session: session.id,
            _place: caller.tenant.admit_connection()?,
        };
        events.outbox.set_gates(Gates::ALL);
        let (reply, session) = Reply::open(&events.outbox, session, Method::Resume, "0")?;
        let request =
            Request::Attach { setup: None, replay: Replay::After(after), may_wake: false };
        session
            .request(reply, request)
            .await
            .map_or(Ok(events), |_| Err(Error::session_not_found()))
    }

    /// Gives `sink` each event's name and its JSON, with the number after which a reader who has it
    /// would go on. Cancel-safe.
    pub async fn next(&self, mut sink: impl FnMut(Option<u64>, &str, &[u8])) -> Option<Share> {
        self.outbox.next(Lanes::All, |line, _| _ = translate(line, &mut sink)).await
    }

    /// The session has been deleted, or taken from the caller.
    pub fn is_over(&self) -> bool {
        self.outbox.attached(self.session).is_none()
    }
}

impl Drop for Events {
    fn drop(&mut self) {
        self.outbox.end();
    }
}

fn translate(line: &[u8], sink: &mut impl FnMut(Option<u64>, &str, &[u8])) -> Option<()> {
    let Message { id, method, mut params } = serde_json::from_slice(line).ok()?;
    let tag = params
        .remove("_meta")
        .and_then(|meta| read::<Tag>(read::<Object>(meta)?.get("acpgate")?))
        .unwrap_or_default();
    params.remove("sessionId");
    let question =
        id.or_else(|| params.remove("requestId")).and_then(|id| question_id::parse(id.get()));
    let question = question.and_then(|(_, number)| to_raw_value(&number.to_string()).ok());
    let (name, mut fields) = match Method::parse(&method) {
        _ if id.is_some() => ("question".into(), params),
        Method::Update => {
            let mut update: Object = read(params.get("update")?)?;
            (read::<String>(update.remove("sessionUpdate")?)?, update)
        }
        Method::State if params.contains_key("stopReason") || params.contains_key("error") => {
            ("turn_end".into(), params)
        }
        Method::State => ("state".into(), params),
        Method::Decision => ("decision".into(), params),
        _ => return None,
    };
    // An agent names its updates, and must not pass one off as the gateway's.
    let is_plain =
        name.len() <= 64 && name.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    if Method::parse(&method) == Method::Update
        && (!is_plain || ["question", "turn_end", "state", "decision"].contains(&&*name))
    {
        return None;
    }
    let (kind, seq) = (to_raw_value(&name).ok()?, to_raw_value(&tag.seq).ok()?);
    fields.extend(
        [("type", &*kind), ("seq", &*seq)]
            .into_iter()
            .chain(question.as_deref().map(|id| ("questionId", id))),
    );
    sink(tag.seq.filter(|_| !tag.more), &name, &serde_json::to_vec(&fields).ok()?);
    Some(())
}

fn read<'a, T: Deserialize<'a>>(raw: &'a RawValue) -> Option<T> {
    serde_json::from_str(raw.get()).ok()
}
