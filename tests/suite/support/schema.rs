//! Checks messages against the ACP schema that the official TypeScript SDK ships.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, LazyLock, Mutex};

use jsonschema::Validator;
use serde_json::{Value, json};

static SCHEMA: LazyLock<Value> = LazyLock::new(|| {
    let path = "tests/interop/node_modules/@agentclientprotocol/sdk/schema/v1/schema.json";
    let text = std::fs::read(acpgate_tests::repository().join(path))
        .expect("scripts/test installs the schema");
    serde_json::from_slice(&text).unwrap()
});

/// `answers` is the method of the request, if `message` is a response.
pub(super) fn check(message: &Value, answers: Option<&str>) {
    assert_eq!(message["jsonrpc"], "2.0");
    if std::env::var_os("ACPGATE_TEST_NO_SCHEMA").is_some() {
        return;
    }
    let (name, value) = match (message["method"].as_str(), answers) {
        (Some(method), _) => (definition(method, false), &message["params"]),
        _ if !message["error"].is_null() => (Some("Error"), &message["error"]),
        (None, method) => {
            (definition(method.expect("a result answers a request"), true), &message["result"])
        }
    };
    // The schema has no word on extensions.
    if let Some(Err(error)) =
        name.map(|name| validator(name).validate(value).map_err(|error| error.to_string()))
    {
        panic!("{message} is no valid {name:?}: {error}");
    }
}

/// The methods that a client can send an agent about a session.
pub(crate) fn session_methods() -> BTreeSet<&'static str> {
    let definitions =
        SCHEMA["$defs"].as_object().unwrap().values().filter(|body| body["x-side"] == "agent");
    definitions
        .filter_map(|body| body["x-method"].as_str())
        .filter(|method| method.starts_with("session/"))
        .collect()
}

fn definition(method: &str, is_response: bool) -> Option<&'static str> {
    let definitions = SCHEMA["$defs"].as_object().unwrap();
    let found = definitions.iter().find(|(name, body)| {
        body["x-method"] == method && name.ends_with("Response") == is_response
    });
    assert!(
        found.is_some() || method.starts_with('_') || method == "session/set_model",
        "ACP has no {method}"
    );
    found.map(|(name, _)| name.as_str())
}

fn validator(name: &'static str) -> Arc<Validator> {
    static VALIDATORS: LazyLock<Mutex<HashMap<&str, Arc<Validator>>>> =
        LazyLock::new(Mutex::default);
    let compile = || {
        let schema = json!({ "$schema": SCHEMA["$schema"], "$defs": SCHEMA["$defs"], "$ref": format!("#/$defs/{name}") });
        jsonschema::validator_for(&schema).unwrap().into()
    };
    VALIDATORS.lock().unwrap().entry(name).or_insert_with(compile).clone()
}

#[test]
#[should_panic(expected = "is no valid")]
fn a_message_that_breaks_the_schema_is_noticed() {
    check(
        &json!({ "jsonrpc": "2.0", "id": 1, "result": { "stopReason": "tired" } }),
        Some("session/prompt"),
    );
}
