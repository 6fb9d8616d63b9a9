//! The OpenAPI document, made from the table of operations.

use std::sync::LazyLock;

use http::{Method, StatusCode};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Value, json};

use super::{OPERATIONS, Operation};
use crate::edge::respond::{PROBLEM, Problem};

pub(super) const BYTES: &str = "application/octet-stream";
const JSON: &str = "application/json";

pub(in crate::edge) static DOCUMENT: LazyLock<Value> = LazyLock::new(|| {
    let settings = SchemaSettings::draft2020_12();
    let mut description = Description {
        operation: Value::Null,
        requests: settings.clone().with(|settings| settings.inline_subschemas = true).into(),
        responses: settings
            .for_serialize()
            .with(|settings| settings.definitions_path = "/components/schemas".into())
            .into(),
    };
    let mut paths = json!({});
    for operation in &*OPERATIONS {
        paths[operation.path][operation.method.as_str().to_lowercase()] = description.of(operation);
    }
    json!({
        "openapi": "3.1.0",
        "info": { "title": "acpgate", "version": env!("CARGO_PKG_VERSION"), "description": env!("CARGO_PKG_DESCRIPTION") },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer", "bearerFormat": "JWT" } },
            "schemas": description.responses.take_definitions(true),
        },
    })
});

/// One operation, as its input and its output fill it in.
pub(super) struct Description {
    operation: Value,
    /// A type has other required fields when it is read, so these schemas are not shared.
    requests: SchemaGenerator,
    responses: SchemaGenerator,
}

impl Description {
    fn of(&mut self, operation: &Operation) -> Value {
        let names =
            operation.path.split('/').filter_map(|step| step.strip_prefix('{')?.strip_suffix('}'));
        let names = names.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string", "minLength": 1 } }));
        let is_alias = operation.method == Method::POST
            && OPERATIONS.iter().filter(|other| other.name == operation.name).count() > 1;
        let problem = json!({ PROBLEM: { "schema": self.responses.subschema_for::<Problem>() } });
        self.operation = json!({
            "operationId": format!("{}{}", operation.name, if is_alias { "_by_post" } else { "" }),
            "summary": operation.summary,
            "parameters": Value::from_iter(names),
            "responses": { "default": { "description": "A refusal or a failure", "content": problem } },
        });
        (operation.describe)(self);
        self.operation.take()
    }

    /// Each field of `T` is a parameter in that `place`.
    pub(super) fn parameters<T: JsonSchema>(&mut self, place: &str) {
        let object = self.requests.subschema_for::<T>().to_value();
        for (name, schema) in object["properties"].as_object().into_iter().flatten() {
            let mut schema = schema.clone();
            // A parameter is left out, and never null.
            if let Some(kind) = schema["type"].get(0).cloned() {
                schema["type"] = kind;
            }
            let all = self.operation["parameters"].as_array_mut().expect("they are a list");
            all.push(json!({ "name": name, "in": place, "schema": schema }));
        }
    }

    pub(super) fn json_body<T: JsonSchema>(&mut self) {
        let content = json!({ JSON: { "schema": self.requests.subschema_for::<T>() } });
        self.operation["requestBody"] = json!({ "required": true, "content": content });
    }

    pub(super) fn raw_body(&mut self, media: &str) {
        self.operation["requestBody"] = json!({ "content": { media: raw() } });
    }

    pub(super) fn response(&mut self, status: StatusCode) -> &mut Value {
        let response = &mut self.operation["responses"][status.as_str()];
        response["description"] = status.canonical_reason().into();
        response
    }

    pub(super) fn json_response<T: JsonSchema>(&mut self, status: StatusCode) {
        let schema = self.responses.subschema_for::<T>();
        self.response(status)["content"][JSON] = json!({ "schema": schema });
    }

    pub(super) fn raw_response(&mut self, media: &str) {
        self.response(StatusCode::OK)["content"][media.split(';').next().unwrap_or(media)] = raw();
    }
}

fn raw() -> Value {
    json!({ "schema": { "type": "string", "format": "binary" } })
}
