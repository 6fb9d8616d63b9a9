//! Looks through a model request for what would get round the sandbox. It builds no tree, skips all
//! that no rule names, and sees every copy of a repeated key.

use std::borrow::Cow;
use std::cell::Cell;
use std::fmt;

use acpgate_runtime::{Error, MAX_NAME, Reason};
use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rule {
    what: String,
    at: Vec<String>,
    #[serde(default)]
    except: Vec<String>,
    only: Option<Vec<String>>,
}

/// The rules, as a tree of the places that they name.
#[derive(Default)]
pub(super) struct Rules {
    here: Option<Rule>,
    /// So few that a hash would cost more than a search.
    below: Vec<(String, Rules)>,
}

impl Rules {
    pub(super) fn new(rules: &[Rule]) -> Self {
        let mut root = Self::default();
        for rule in rules {
            for place in &rule.at {
                let node = place.split('/').fold(&mut root, Self::child);
                node.here = Some(rule.clone());
            }
        }
        root
    }

    fn child(&mut self, step: &str) -> &mut Self {
        let at = self.below.iter().position(|(name, _)| name == step).unwrap_or_else(|| {
            self.below.push((step.into(), Self::default()));
            self.below.len() - 1
        });
        &mut self.below[at].1
    }

    /// Returns the model that the body names.
    pub(super) fn check(&self, body: &[u8]) -> Result<Option<String>, Error> {
        let (broken, model) = (Cell::new(None), Cell::new(None));
        let mut json = serde_json::Deserializer::from_slice(body);
        let walked = Walk { rules: self, broken: &broken, model: Some(&model) }
            .deserialize(&mut json)
            .and_then(|()| json.end());
        walked.map(|()| model.take()).map_err(|_| match broken.get() {
            Some(rule) => Reason::Forbidden.because(format!("the gateway refuses {}", rule.what)),
            None => Reason::InvalidRequest
                .because("the body must be uncompressed JSON that names one model"),
        })
    }
}

/// Whether `text` is `pattern`, in which a last `*` is any ending.
pub(super) fn matches(pattern: &str, text: &str) -> bool {
    pattern.strip_suffix('*').map_or(pattern == text, |start| text.starts_with(start))
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    rules: &'a Rules,
    broken: &'a Cell<Option<&'a Rule>>,
    /// Set at the top of the body.
    model: Option<&'a Cell<Option<String>>>,
}

impl Walk<'_> {
    /// Meets a value, which is `text` if it is a string.
    fn meet<E: de::Error>(self, text: Option<&str>) -> Result<(), E> {
        let is_excepted = |rule: &Rule| {
            let is_among = |names: &[String]| {
                text.is_some_and(|text| names.iter().any(|name| matches(name, text)))
            };
            is_among(&rule.except) || rule.only.as_deref().is_some_and(|only| !is_among(only))
        };
        match self.rules.here.as_ref().filter(|rule| !is_excepted(rule)) {
            None => Ok(()),
            broken => {
                self.broken.set(broken);
                Err(E::custom("refused"))
            }
        }
    }

    fn step(self, step: &str) -> Option<Self> {
        let (_, rules) = self.rules.below.iter().find(|(name, _)| name == step)?;
        Some(Self { rules, model: None, ..self })
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_bool<E: de::Error>(self, is_set: bool) -> Result<(), E> {
        if is_set { self.meet(None) } else { Ok(()) }
    }

    fn visit_i64<E: de::Error>(self, _: i64) -> Result<(), E> {
        self.meet(None)
    }

    fn visit_u64<E: de::Error>(self, _: u64) -> Result<(), E> {
        self.meet(None)
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<(), E> {
        self.meet(None)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<(), E> {
        self.meet(Some(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.meet(None)?;
        match self.step("*") {
            Some(walk) => while items.next_element_seed(walk)?.is_some() {},
            None => drop(IgnoredAny.visit_seq(items)?),
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        #[derive(Deserialize)]
        struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

        self.meet(None)?;
        // Some servers take one item in the place of a list.
        let item = self.step("*");
        item.map_or(Ok(()), |item| item.meet(None))?;
        while let Some(Key(key)) = fields.next_key()? {
            let step = |name: &str| self.step(name).or_else(|| item?.step(name));
            step("~").map_or(Ok(()), |keys| keys.meet(Some(&key)))?;
            // Some servers read keys without regard to case.
            if let Some(model) = self.model.filter(|_| key.eq_ignore_ascii_case("model")) {
                let name =
                    Some(fields.next_value::<String>()?).filter(|name| name.len() <= MAX_NAME);
                if name.is_none() || model.replace(name).is_some() {
                    return Err(de::Error::custom("not one model"));
                }
                continue;
            }
            match step(&key) {
                Some(walk) => fields.next_value_seed(walk)?,
                None => drop(fields.next_value::<IgnoredAny>()?),
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::egress::Api;

    fn check(body: &str) -> Option<Reason> {
        check_for(include_str!("../../apis/anthropic.toml"), body)
    }

    fn check_for(api: &str, body: &str) -> Option<Reason> {
        let api: Api = toml::from_str(api).unwrap();
        Rules::new(&api.refuse).check(body.as_bytes()).err().map(|error| error.reason)
    }

    fn with_block(block: &str) -> String {
        format!(r#"{{"messages":[{{"content":"hi"}},{{"content":[{{"type":"text"}},{block}]}}]}}"#)
    }

    #[test]
    fn ordinary_requests_pass() {
        for body in [
            r#"{"tools":[{"name":"web_search","input_schema":{"type":"object"}},{"type":"custom"},{"type":"bash_20250124"}]}"#,
            r#"{"container":null,"mcp_servers":[],"system":"container"}"#,
            &with_block(r#"{"type":"image","source":{"type":"base64","data":""}}"#),
            &with_block(r#"{"type":"tool_use","input":{"source":{"type":"url"},"file_id":"f"}}"#),
        ] {
            assert_eq!(check(body), None, "{body}");
        }
    }

    #[test]
    fn network_tools_and_stored_objects_are_refused_however_they_are_written() {
        for body in [
            r#"{"tools":[{"type":"custom"},{"type":"web_search_20250305"}]}"#,
            r#"{"tools":[{"type":"web_fetch_20250910","type":"custom"}]}"#,
            r#"{"tools":[],"t\u006fols":[{"type":"code_execution_20250825"}]}"#,
            r#"{"tools":[{"type":["custom"]}]}"#,
            r#"{"mcp_servers":[{"url":"https://example.com"}]}"#,
            r#"{"container":"container_1"}"#,
            &with_block(r#"{"type":"container_upload","file_id":"file_1"}"#),
            &with_block(r#"{"type":"document","source":{"type":"file","file_id":"file_1"}}"#),
            &with_block(
                r#"{"type":"tool_result","content":[{"type":"image","source":{"type":"url"}}]}"#,
            ),
        ] {
            assert_eq!(check(body), Some(Reason::Forbidden), "{body}");
        }
    }

    #[test]
    fn the_other_apis_refuse_the_same_kinds_of_thing() {
        let (openai, google) =
            (include_str!("../../apis/openai.toml"), include_str!("../../apis/google.toml"));
        for (api, passes, body) in [
            (openai, true, r#"{"tools":[{"type":"function"}],"background":false,"input":"hi"}"#),
            (
                openai,
                true,
                r#"{"input":[{"type":"new_kind","content":[{"image_url":"data:image/png;base64,"}]}]}"#,
            ),
            (openai, true, r#"{"messages":[{"content":[{"image_url":{"url":"data:,"}}]}]}"#),
            (openai, false, r#"{"tools":[{"type":"web_search"}]}"#),
            (
                openai,
                false,
                r#"{"input":[{"tools":[{"type":"namespace","tools":[{"type":"mcp"}]}]}]}"#,
            ),
            (openai, false, r#"{"input":[{"type":"item_reference","id":"msg_1"}]}"#),
            (openai, false, r#"{"input":[{"output":[{"file_url":"https://example.com"}]}]}"#),
            (
                openai,
                false,
                r#"{"messages":[{"content":[{"image_url":{"url":"https://example.com"}}]}]}"#,
            ),
            (openai, false, r#"{"previous_response_id":"resp_1"}"#),
            (openai, false, r#"{"background":true}"#),
            (
                google,
                true,
                r#"{"tools":[{"functionDeclarations":[]}],"contents":[{"parts":[{"functionCall":{"args":{"fileData":1}}}]}]}"#,
            ),
            (google, false, r#"{"tools":[{"functionDeclarations":[],"urlContext":{}}]}"#),
            (google, false, r#"{"tools":{"google_search":{}}}"#),
            (
                google,
                false,
                r#"{"contents":{"parts":{"file_data":{"file_uri":"https://example.com"}}}}"#,
            ),
            (google, false, r#"{"cachedContent":"cachedContents/1"}"#),
        ] {
            assert_eq!(check_for(api, body), (!passes).then_some(Reason::Forbidden), "{body}");
        }
    }

    #[test]
    fn a_body_that_cannot_be_read_is_refused() {
        for body in
            ["", r#"{"model":"a","Model":"b"}"#, "\u{1f}\u{8b}", r#"{"a":1} {"container":"c"}"#]
        {
            assert_eq!(check(body), Some(Reason::InvalidRequest), "{body}");
        }
    }
}
