//! One JSON-RPC message, kept as its original text. One pass finds the ids, and builds no tree.

use std::borrow::Cow;
use std::fmt;
use std::ops::Range;

use serde::de::{self, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Method, Update};
use crate::{Error, Reason, Result};

/// Ids are echoed and held while a request is open, so they may not be as large as a message.
const MAX_ID: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Request(Method),
    Notification(Method),
    Response,
}

/// A valid message. `T` is `&str` on the hot path, and `String` for one that is kept.
#[derive(Clone, Debug)]
pub struct Frame<T = String> {
    text: T,
    kind: Kind,
    update: Update,
    id: Option<Range<usize>>,
    session: Option<Range<usize>>,
    /// `params` has a `_meta`.
    has_meta: bool,
}

/// Why some text is no message, and the id to say so under.
#[derive(Debug)]
pub struct Invalid {
    /// JSON text.
    pub id: String,
    pub error: Error,
}

impl<'a> Frame<&'a str> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Invalid> {
        let invalid = |id: Option<&RawValue>, reason: Reason, message: &str| Invalid {
            id: id.map_or("null", RawValue::get).into(),
            error: reason.because(message),
        };
        let text = str::from_utf8(bytes)
            .map_err(|_| invalid(None, Reason::ParseError, "the message is not UTF-8"))?;
        let envelope = Envelope::parse(text).map_err(|problem| {
            if let Err(syntax) = serde_json::from_str::<IgnoredAny>(text) {
                return invalid(
                    None,
                    Reason::ParseError,
                    &format!("the message is not JSON: {syntax}"),
                );
            }
            let id = serde_json::from_str::<IdOnly>(text).ok().and_then(|only| only.id);
            let id = id.filter(|id| is_object(text) && is_id(id));
            invalid(id, Reason::InvalidRequest, &format!("not a JSON-RPC 2.0 message: {problem}"))
        })?;

        let span = |raw: &RawValue| {
            let start = raw.get().as_ptr().addr() - text.as_ptr().addr();
            start..start + raw.get().len()
        };
        Ok(Self {
            text,
            kind: match (&envelope.method, envelope.id) {
                (Some(name), Some(_)) => Kind::Request(Method::parse(name)),
                (Some(name), None) => Kind::Notification(Method::parse(name)),
                (None, _) => Kind::Response,
            },
            update: envelope.params.update,
            id: envelope.id.map(span),
            session: envelope.params.session.map(span),
            has_meta: envelope.params.has_meta,
        })
    }

    pub(crate) fn into_owned(self) -> Frame {
        let Self { text, kind, update, id, session, has_meta } = self;
        Frame { text: text.to_owned(), kind, update, id, session, has_meta }
    }
}

impl<T: AsRef<str>> Frame<T> {
    pub fn is_initialize(&self) -> bool {
        self.kind == Kind::Request(Method::Initialize)
    }

    pub(crate) fn borrowed(&self) -> Frame<&str> {
        Frame {
            text: self.text(),
            kind: self.kind,
            update: self.update,
            id: self.id.clone(),
            session: self.session.clone(),
            has_meta: self.has_meta,
        }
    }

    pub(crate) fn text(&self) -> &str {
        self.text.as_ref()
    }

    pub(crate) fn kind(&self) -> Kind {
        self.kind
    }

    pub(crate) fn update(&self) -> Update {
        self.update
    }

    /// The id, as JSON text.
    pub(crate) fn id(&self) -> &str {
        self.id.clone().map_or("null", |span| &self.text()[span])
    }

    /// `params.sessionId`, as JSON text.
    pub(crate) fn raw_session(&self) -> Option<&str> {
        self.session.clone().map(|span| &self.text()[span])
    }

    pub(super) fn has_meta(&self) -> bool {
        self.has_meta
    }

    /// `params.sessionId`, if it is a string.
    pub(crate) fn session(&self) -> Option<String> {
        serde_json::from_str(self.raw_session()?).ok()
    }

    /// Reads the parameters. Absent ones read like `{}`.
    pub(crate) fn params<'a, P: Deserialize<'a>>(&'a self) -> Result<P> {
        #[derive(Deserialize)]
        struct Only<P> {
            params: Option<P>,
        }
        serde_json::from_str::<Only<P>>(self.text())
            .and_then(|only| only.params.map_or_else(|| serde_json::from_str("{}"), Ok))
            .map_err(|error| Reason::InvalidParams.because(format!("invalid params: {error}")))
    }

    /// Reads a response's result, or its error. A null result reads like `{}`.
    pub(crate) fn result<'a, R: Deserialize<'a>>(&'a self) -> Result<R, crate::acp::schema::Error> {
        #[derive(Deserialize)]
        struct Outcome<R> {
            result: Option<R>,
            error: Option<crate::acp::schema::Error>,
        }
        let unreadable =
            |error| crate::acp::schema::Error::new(0, format!("unreadable answer: {error}"));
        match serde_json::from_str(self.text()).map_err(unreadable)? {
            Outcome { error: Some(error), .. } => Err(error),
            Outcome { result: Some(result), .. } => Ok(result),
            _ => serde_json::from_str("{}").map_err(unreadable),
        }
    }

    /// Appends the message as one line, without a newline. `id` and `session` are JSON texts that
    /// replace the message's own, where it has them.
    pub(crate) fn splice_into(&self, id: Option<&str>, session: Option<&str>, out: &mut Vec<u8>) {
        let mut edits = [self.id.clone().zip(id), self.session.clone().zip(session)];
        edits.sort_by_key(|edit| edit.as_ref().map(|(span, _)| span.start));

        let (text, start) = (self.text().as_bytes(), out.len());
        let mut copied = 0;
        for (span, replacement) in edits.into_iter().flatten() {
            out.extend_from_slice(&text[copied..span.start]);
            out.extend_from_slice(replacement.as_bytes());
            copied = span.end;
        }
        out.extend_from_slice(&text[copied..]);
        super::write::flatten(&mut out[start..]);
    }

    pub(crate) fn splice(&self, id: Option<&str>, session: Option<&str>) -> Vec<u8> {
        let mut out = Vec::with_capacity(self.text().len() + 64);
        self.splice_into(id, session, &mut out);
        out
    }
}

fn is_object(json: &str) -> bool {
    json.trim_ascii_start().starts_with('{')
}

fn is_id(raw: &RawValue) -> bool {
    raw.get().len() <= MAX_ID && matches!(raw.get().as_bytes()[0], b'"' | b'-' | b'0'..=b'9' | b'n')
}

/// Deriving refuses a repeated key, which the two ends might otherwise read differently.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    jsonrpc: Cow<'a, str>,
    #[serde(borrow, default, deserialize_with = "present")]
    id: Option<&'a RawValue>,
    #[serde(borrow)]
    method: Option<Text<'a>>,
    #[serde(borrow, default)]
    params: Params<'a>,
    #[serde(default, deserialize_with = "present")]
    result: Option<IgnoredAny>,
    error: Option<IgnoredAny>,
}

impl<'a> Envelope<'a> {
    fn parse(text: &'a str) -> Result<Self, String> {
        if !is_object(text) {
            return Err("it must be one object; batches are not supported".into());
        }
        let this: Self = serde_json::from_str(text).map_err(|error| error.to_string())?;
        let problem = match (&this.method, this.id, this.result, this.error) {
            _ if this.jsonrpc != "2.0" => "jsonrpc must be \"2.0\"",
            (_, Some(id), ..) if !is_id(id) => "id must be a number or a short string",
            (Some(_), _, None, None)
            | (None, Some(_), Some(_), None)
            | (None, Some(_), None, Some(_)) => {
                return Ok(this);
            }
            _ => "it needs a method, or an id with either a result or an error",
        };
        Err(problem.into())
    }
}

#[derive(Deserialize)]
struct IdOnly<'a> {
    #[serde(borrow)]
    id: Option<&'a RawValue>,
}

/// A string that is borrowed unless it has escapes, even inside an `Option`.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::ops::Deref for Text<'_> {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

/// Tells `null` from a missing field.
fn present<'de, D: Deserializer<'de>, T: Deserialize<'de>>(from: D) -> Result<Option<T>, D::Error> {
    T::deserialize(from).map(Some)
}

/// What is read of `params`, and of `params.update` within it.
#[derive(Default)]
struct Params<'a> {
    session: Option<&'a RawValue>,
    update: Update,
    has_meta: bool,
}

impl<'de: 'a, 'a> Deserialize<'de> for Params<'a> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        from.deserialize_any(ParamsVisitor { in_update: false })
    }
}

struct ParamsVisitor {
    in_update: bool,
}

impl<'de> de::DeserializeSeed<'de> for ParamsVisitor {
    type Value = Params<'de>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        from.deserialize_any(self)
    }
}

/// An extension's own `update` field may hold any value.
macro_rules! scalars_only_in_update {
    ($($visit:ident($type:ty)),*) => {$(
        fn $visit<E: de::Error>(self, _: $type) -> Result<Self::Value, E> {
            self.in_update.then(Params::default).ok_or_else(|| E::custom("params must be an object or an array"))
        }
    )*};
}

impl<'de> Visitor<'de> for ParamsVisitor {
    type Value = Params<'de>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("params")
    }

    scalars_only_in_update!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str)
    );

    fn visit_unit<E>(self) -> Result<Self::Value, E> {
        Ok(Params::default())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Self::Value, A::Error> {
        IgnoredAny.visit_seq(items).map(|_| Params::default())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let (mut session, mut update, mut meta) = (None, None, None::<IgnoredAny>);
        while let Some(key) = map.next_key::<Text>()? {
            let repeated = match (&*key, self.in_update) {
                ("sessionId", false) => session.replace(map.next_value()?).is_some(),
                ("_meta", false) => meta.replace(map.next_value()?).is_some(),
                ("update", false) => {
                    update.replace(map.next_value_seed(Self { in_update: true })?.update).is_some()
                }
                ("sessionUpdate", true) => update.replace(map.next_value()?).is_some(),
                _ => map.next_value::<IgnoredAny>().map(|_| false)?,
            };
            if repeated {
                return Err(de::Error::custom(format_args!("duplicate field `{}`", &*key)));
            }
        }
        Ok(Params { session, update: update.unwrap_or_default(), has_meta: meta.is_some() })
    }
}

impl serde::Serialize for Frame {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.text())
    }
}

impl<'de> Deserialize<'de> for Frame {
    fn deserialize<D: serde::Deserializer<'de>>(text: D) -> Result<Self, D::Error> {
        let text = String::deserialize(text)?;
        Frame::parse(text.as_bytes())
            .map(Frame::into_owned)
            .map_err(|invalid| serde::de::Error::custom(invalid.error))
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::SliceRandom;
    use rand::{Rng, SeedableRng};
    use serde_json::{Value, json};

    use super::*;

    fn spliced(text: &str) -> String {
        let frame = Frame::parse(text.as_bytes()).unwrap();
        String::from_utf8(frame.splice(Some("7"), Some("\"ours\""))).unwrap()
    }

    #[test]
    fn splicing_changes_the_two_ids_and_no_other_byte() {
        let message = |id, session| {
            format!(
                r#"{{"params":{{"x":{{"sessionId":"inner","id":1}}, "session\u0049d": {session},"n":1.0e400}},"method":"_x","jsonrpc":"2.0","id" :{id}}}"#
            )
        };
        assert_eq!(spliced(&message("\"a\"", "\"theirs\"")), message("7", "\"ours\""));
    }

    #[test]
    fn splicing_agrees_with_a_full_parse() {
        let mut rng = StdRng::seed_from_u64(1);
        let tricky = [
            json!("\"sessionId\":\n"),
            json!({"id": 1, "sessionId": 2}),
            json!([null, "é\u{2028}"]),
        ];
        for _ in 0..500 {
            let pick = |rng: &mut StdRng| tricky[rng.random_range(0..tricky.len())].clone();
            let mut params =
                [("sessionId", json!("s")), ("update", pick(&mut rng)), ("z", pick(&mut rng))];
            params.shuffle(&mut rng);
            let mut fields = [
                ("jsonrpc", json!("2.0")),
                ("id", json!(rng.random::<i32>())),
                ("method", json!("_m")),
                ("extra", pick(&mut rng)),
                ("params", Value::from_iter(params)),
            ];
            fields.shuffle(&mut rng);
            let mut message = Value::from_iter(fields);

            let line = spliced(&format!("{message:#}").replace('\n', "\r\n"));
            message["id"] = json!(7);
            message["params"]["sessionId"] = json!("ours");
            assert!(!line.contains(['\n', '\r']));
            assert_eq!(serde_json::from_str::<Value>(&line).unwrap(), message);
        }
    }

    #[test]
    fn text_that_is_no_message_gets_the_standard_error() {
        use Reason::{InvalidRequest, ParseError};
        for (text, id, reason) in [
            ("", "null", ParseError),
            (r#"{"jsonrpc":"2.0","id":1,"method":"m""#, "null", ParseError),
            (r#"{"jsonrpc":"2.0","method":"m"} {}"#, "null", ParseError),
            (r#"[{"jsonrpc":"2.0","id":1,"method":"m"}]"#, "null", InvalidRequest),
            ("[1]", "null", InvalidRequest),
            (r#"{"id":1,"method":"m"}"#, "1", InvalidRequest),
            (r#"{"jsonrpc":"1.0","id":"a","method":"m"}"#, "\"a\"", InvalidRequest),
            (r#"{"jsonrpc":"2.0","id":{},"method":"m"}"#, "null", InvalidRequest),
            (r#"{"jsonrpc":"2.0","id":1,"method":5}"#, "1", InvalidRequest),
            (r#"{"jsonrpc":"2.0","id":1}"#, "1", InvalidRequest),
            (r#"{"jsonrpc":"2.0","id":1,"method":"m","params":3}"#, "1", InvalidRequest),
            (r#"{"jsonrpc":"2.0","id":1,"method":"m","result":{}}"#, "1", InvalidRequest),
            (r#"{"jsonrpc":"2.0","id":1,"method":"m","method":"n"}"#, "1", InvalidRequest),
            (
                r#"{"jsonrpc":"2.0","id":1,"method":"m","params":{"sessionId":"a","sessionId":"b"}}"#,
                "1",
                InvalidRequest,
            ),
        ] {
            let invalid = Frame::parse(text.as_bytes()).unwrap_err();
            assert_eq!((invalid.id.as_str(), invalid.error.reason), (id, reason), "{text}");
        }
    }

    #[test]
    fn deep_nesting_needs_no_stack() {
        let deep = format!("{}{}", "[".repeat(100_000), "]".repeat(100_000));
        let text = format!(
            r#"{{"jsonrpc":"2.0","method":"_m","params":{{"update":{{"update":{deep}}}}}}}"#
        );
        assert_eq!(
            Frame::parse(text.as_bytes()).unwrap().kind(),
            Kind::Notification(Method::Other)
        );
    }
}
