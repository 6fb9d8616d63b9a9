//! The gateway's extensions to ACP, which live under `_meta.acpgate`.

use std::collections::BTreeMap;

use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::{Frame, write};
use crate::{Reason, Result, SessionId};

pub(crate) const NAME: &str = "acpgate";
const MAX_KEY: usize = 256;

/// What a client's request can ask for.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Asked {
    /// For a load: replay only the entries after this one.
    pub(crate) after: Option<u64>,
    /// For a prompt: it runs once, however often it is sent.
    pub(crate) turn_id: Option<String>,
    /// It has no place in a prompt.
    pub(crate) credentials: Option<IgnoredAny>,
}

/// The text of `_meta.acpgate`, if a request has that.
pub(crate) fn of<'a>(frame: &'a Frame<&str>) -> Result<Option<&'a str>> {
    #[derive(Deserialize)]
    struct Params<'a> {
        #[serde(borrow)]
        _meta: Option<Meta<'a>>,
    }
    #[derive(Deserialize)]
    struct Meta<'a> {
        #[serde(borrow)]
        acpgate: Option<&'a RawValue>,
    }
    if !frame.has_meta() {
        return Ok(None);
    }
    Ok(frame.params::<Params>()?._meta.and_then(|meta| meta.acpgate).map(RawValue::get))
}

pub(crate) fn check_key(key: Option<&str>) -> Result<()> {
    match key.is_none_or(|key| (1..=MAX_KEY).contains(&key.len())) {
        true => Ok(()),
        false => {
            Err(Reason::InvalidParams.because("a turnId or an idempotencyKey takes 1 to 256 bytes"))
        }
    }
}

impl Asked {
    pub(crate) fn read(frame: &Frame<&str>) -> Result<Self> {
        let asked: Self =
            of(frame)?.map_or_else(|| Ok(Self::default()), serde_json::from_str).map_err(
                |error| Reason::InvalidParams.because(format!("_meta.acpgate is wrong: {error}")),
            )?;
        check_key(asked.turn_id.as_deref()).map(|()| asked)
    }
}

/// Says which entry of the journal a notification comes from.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Tag<'a> {
    pub(crate) seq: u64,
    /// It was made before the client attached.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) replayed: bool,
    /// Another message with this `seq` follows.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) more: bool,
    /// The message repeats what the sender of this turn's prompt knows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) turn_id: Option<&'a str>,
}

impl Tag<'_> {
    /// Appends `notification` with this tag, in place of any that an agent put there.
    pub(crate) fn attach(&self, notification: &[u8], session: SessionId, out: &mut Vec<u8>) {
        match Frame::parse(notification) {
            Ok(frame) if !frame.has_meta() && frame.raw_session().is_some() => {
                let mut with_meta = format!(r#""{session}","_meta":{{"{NAME}":"#).into_bytes();
                write::json_into(self, &mut with_meta);
                with_meta.push(b'}');
                frame.splice_into(None, str::from_utf8(&with_meta).ok(), out);
            }
            _ => match self.rebuild(notification, session) {
                Ok(rebuilt) => out.extend_from_slice(rebuilt.get().as_bytes()),
                // Parameters that are a list have no place for it.
                Err(_) => out.extend_from_slice(notification),
            },
        }
    }

    fn rebuild(
        &self,
        notification: &[u8],
        session: SessionId,
    ) -> serde_json::Result<Box<RawValue>> {
        type Object = BTreeMap<String, Box<RawValue>>;
        let open = |parent: &mut Object, key| {
            let object =
                parent.remove(key).map(|raw| serde_json::from_str::<Option<Object>>(raw.get()));
            object.transpose().map(|object| object.flatten().unwrap_or_default())
        };
        let mut message: Object = serde_json::from_slice(notification)?;
        let mut params = open(&mut message, "params")?;
        let mut meta = open(&mut params, "_meta").unwrap_or_default();
        meta.insert(NAME.into(), to_raw_value(self)?);
        params.insert("_meta".into(), to_raw_value(&meta)?);
        params.insert("sessionId".into(), to_raw_value(&session)?);
        message.insert("params".into(), to_raw_value(&params)?);
        to_raw_value(&message)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_tag_keeps_an_agents_own_meta_and_replaces_a_forged_one() {
        let session = SessionId::random();
        for (params, kept) in [
            (json!({ "sessionId": session, "update": { "_meta": 1 } }), json!({})),
            (
                json!({ "sessionId": session, "_meta": { "own": 1, "acpgate": { "seq": 99 } } }),
                json!({ "own": 1 }),
            ),
            (json!({ "sessionId": session, "_meta": 5 }), json!({})),
            (Value::Null, json!({})),
        ] {
            let mut message = json!({ "jsonrpc": "2.0", "method": "_m", "params": params });
            let mut tagged = Vec::new();
            Tag { seq: 7, ..Tag::default() }.attach(
                message.to_string().as_bytes(),
                session,
                &mut tagged,
            );

            message["params"]["sessionId"] = json!(session);
            message["params"]["_meta"] = kept;
            message["params"]["_meta"]["acpgate"] = json!({ "seq": 7 });
            assert_eq!(serde_json::from_slice::<Value>(&tagged).unwrap(), message);
        }
    }
}
