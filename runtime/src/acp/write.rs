//! The messages that the gateway writes itself. Each is one line, and ids are JSON text.

use serde::Serialize;
use serde_json::json;

use super::Method;
use crate::Error;

pub(crate) fn request(id: u64, method: Method, params: &impl Serialize) -> Vec<u8> {
    message(format!(r#""id":{id},"method":"{}","params""#, method.name()), params)
}

pub(crate) fn notification(method: Method, params: &impl Serialize) -> Vec<u8> {
    message(format!(r#""method":"{}","params""#, method.name()), params)
}

pub(crate) fn response(id: &str, result: &impl Serialize) -> Vec<u8> {
    message(format!(r#""id":{id},"result""#), result)
}

/// The response that reports `error` to the sender of the request `id`.
pub fn error_response(id: &str, error: &Error) -> Vec<u8> {
    message(format!(r#""id":{id},"error""#), &error_object(error))
}

pub(crate) fn error_object(error: &Error) -> crate::acp::schema::Error {
    let mut data = json!({ "reason": error.reason });
    if let Some(wait) = error.retry_after {
        data["retryAfterMs"] = json!(wait.as_millis() as u64);
    }
    crate::acp::schema::Error::new(error.reason.json_rpc_code(), &error.message).data(data)
}

fn message(fields: String, last_value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(256);
    out.extend_from_slice(br#"{"jsonrpc":"2.0","#);
    out.extend_from_slice(fields.as_bytes());
    out.push(b':');
    json_into(last_value, &mut out);
    out.push(b'}');
    out
}

pub(crate) fn json(value: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(256);
    json_into(value, &mut out);
    out
}

/// Appends `value` as JSON on one line.
pub(crate) fn json_into(value: &impl Serialize, out: &mut Vec<u8>) {
    let start = out.len();
    serde_json::to_writer(&mut *out, value).expect("the gateway's own types serialize");
    // Raw values keep their sender's line breaks.
    flatten(&mut out[start..]);
}

/// Puts valid JSON on one line. A raw line break can only be white space there.
pub(super) fn flatten(mut json: &mut [u8]) {
    while let Some(at) = memchr::memchr2(b'\n', b'\r', json) {
        json[at] = b' ';
        json = &mut json[at + 1..];
    }
}

/// JSON that can be put beside other JSON which is left unparsed.
pub(crate) fn raw(value: &impl Serialize) -> Box<serde_json::value::RawValue> {
    serde_json::value::to_raw_value(value).expect("the gateway's own types serialize")
}
