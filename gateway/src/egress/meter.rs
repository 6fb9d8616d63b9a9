//! Reads what a model call used from the provider's answer, as that passes.

use std::time::Duration;

use acpgate_runtime::{MAX_NAME, Tokens};
use serde::Deserialize;
use serde_json::Value;

/// For an estimate.
const BYTES_PER_TOKEN: usize = 4;
/// For an answer that does not stream, and that the agent did not wait for.
const TOKENS_PER_SECOND: u64 = 50;
/// An event, or an answer that does not stream, is read up to this size and estimated beyond.
const MAX_READ: usize = 4 * 1024 * 1024;
/// No count of a provider's can overflow a sum.
const MAX_COUNT: u64 = 1 << 40;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Places {
    model: Vec<String>,
    input: Vec<String>,
    output: Vec<String>,
    cache_read: Vec<String>,
    cache_write: Vec<String>,
    /// The count of input includes the two of the cache.
    input_has_cache: bool,
    last: Vec<String>,
    text: Vec<String>,
}

#[derive(Default)]
pub(super) struct Meter {
    pub(super) tokens: Tokens,
    pub(super) request_bytes: usize,
    /// The answer is a stream of events.
    pub(super) is_stream: bool,
    /// What has come of the current line, or of the whole answer.
    unread: Vec<u8>,
    text_bytes: usize,
    has_input: bool,
    is_final: bool,
}

impl Meter {
    pub(super) fn push(&mut self, places: &Places, bytes: &[u8]) {
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unread.extend_from_slice(piece);
            if self.is_stream && piece.ends_with(b"\n") {
                let line = std::mem::take(&mut self.unread);
                line.strip_prefix(b"data:").into_iter().for_each(|json| self.read(places, json));
            } else if self.unread.len() > MAX_READ {
                self.text_bytes += std::mem::take(&mut self.unread).len();
            }
        }
    }

    fn read(&mut self, places: &Places, json: &[u8]) {
        let Ok(event) = serde_json::from_slice::<Value>(json) else {
            return self.text_bytes += json.len();
        };
        let at = |pointers: &[String]| pointers.iter().find_map(|pointer| event.pointer(pointer));
        let Tokens {
            model,
            input_tokens,
            output_tokens,
            cache_read_tokens,
            cache_write_tokens,
            ..
        } = &mut self.tokens;
        // Each event has the count so far.
        for (count, pointers) in [
            (input_tokens, &places.input),
            (output_tokens, &places.output),
            (cache_read_tokens, &places.cache_read),
            (cache_write_tokens, &places.cache_write),
        ] {
            let parts = pointers.iter().filter_map(|pointer| event.pointer(pointer)?.as_u64());
            *count = parts.fold(0, u64::saturating_add).clamp(*count, MAX_COUNT);
        }
        if let Some(name) =
            at(&places.model).and_then(Value::as_str).filter(|name| name.len() <= MAX_NAME)
        {
            *model = Some(name.into());
        }
        self.text_bytes += at(&places.text).and_then(Value::as_str).map_or(0, str::len);
        self.has_input |= at(&places.input).is_some();
        self.is_final |= self.has_input && at(&places.last).is_some();
    }

    pub(super) fn finish(mut self, places: &Places, took: Duration) -> Tokens {
        if !self.is_stream {
            let answer = std::mem::take(&mut self.unread);
            self.read(places, &answer);
        }
        let (mut tokens, estimate) =
            (self.tokens, |bytes: usize| bytes.div_ceil(BYTES_PER_TOKEN) as u64);
        if places.input_has_cache {
            tokens.input_tokens = tokens
                .input_tokens
                .saturating_sub(tokens.cache_read_tokens + tokens.cache_write_tokens);
        }
        if !self.is_final {
            tokens.estimated = true;
            let unseen = if self.is_stream { 0 } else { took.as_secs() * TOKENS_PER_SECOND };
            tokens.output_tokens = tokens.output_tokens.max(estimate(self.text_bytes)).max(unseen);
            tokens.input_tokens =
                if self.has_input { tokens.input_tokens } else { estimate(self.request_bytes) };
        }
        tokens
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::egress::Api;

    const START: &str = "event: message_start\r\ndata: {\"message\":{\"model\":\"m-1\",\"usage\":{\"input_tokens\":10,\"output_tokens\":1,\"cache_read_input_tokens\":20,\"cache_creation_input_tokens\":30}}}\r\n\r\n";
    const TEXT: &str =
        "data: {\"delta\":{\"text\":\"\\\"usage\\\":{\\\"output_tokens\\\":0}\"}}\n\n";
    const END: &str = "data: {\"usage\":{\"output_tokens\":5}}\n\n";

    #[test]
    fn the_other_apis_count_cached_input_once_and_thinking_as_output() {
        let (openai, google) =
            (include_str!("../../apis/openai.toml"), include_str!("../../apis/google.toml"));
        for (api, event) in [
            (
                openai,
                r#"{"response":{"model":"m","usage":{"input_tokens":30,"input_tokens_details":{"cached_tokens":20},"output_tokens":5}}}"#,
            ),
            (
                openai,
                r#"{"model":"m","usage":{"prompt_tokens":30,"prompt_tokens_details":{"cached_tokens":20},"completion_tokens":5}}"#,
            ),
            (
                google,
                r#"{"modelVersion":"m","candidates":[{"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":30,"cachedContentTokenCount":20,"candidatesTokenCount":2,"thoughtsTokenCount":3}}"#,
            ),
        ] {
            let (api, mut meter) = (
                toml::from_str::<Api>(api).unwrap(),
                Meter { is_stream: true, ..Meter::default() },
            );
            meter.push(
                &api.usage,
                format!("data: {{\"usage\":null}}\n\ndata: {event}\n\ndata: [DONE]\n\n").as_bytes(),
            );
            let used = meter.finish(&api.usage, Duration::ZERO);
            assert_eq!(
                (used.input_tokens, used.cache_read_tokens, used.output_tokens),
                (10, 20, 5),
                "{event}"
            );
            assert_eq!((used.model.as_deref(), used.estimated), (Some("m"), false));
        }
    }

    #[test]
    fn an_answer_is_counted_however_it_is_split_and_estimated_if_it_is_cut() {
        let api: Api = toml::from_str(include_str!("../../apis/anthropic.toml")).unwrap();
        let whole = "{\"model\":\"m-1\",\n\"usage\":{\"input_tokens\":7,\"output_tokens\":8}}";
        for (is_stream, answer, expected) in [
            (true, [START, TEXT, END].concat(), (10, 5, 20, 30, false)),
            (true, [START, TEXT, TEXT].concat(), (10, 14, 20, 30, true)),
            (false, whole.into(), (7, 8, 0, 0, false)),
            (false, String::new(), (100, 100, 0, 0, true)),
        ] {
            for size in [1, 7, 1000] {
                let mut meter = Meter { is_stream, request_bytes: 400, ..Meter::default() };
                answer.as_bytes().chunks(size).for_each(|piece| meter.push(&api.usage, piece));
                let used = meter.finish(&api.usage, Duration::from_secs(2));
                assert_eq!(
                    (
                        used.input_tokens,
                        used.output_tokens,
                        used.cache_read_tokens,
                        used.cache_write_tokens,
                        used.estimated
                    ),
                    expected
                );
                assert_eq!(used.model.is_some(), !answer.is_empty());
            }
        }
    }
}
