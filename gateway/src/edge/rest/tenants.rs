//! Tenants: their settings, secrets and webhooks, and their ledger.

use acpgate_runtime::settings::{Layer, Webhook};
use acpgate_runtime::{Book, Filter, Page, Purpose, Reason, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Call;
use super::input::{Body, Query};
use super::output::Json;
use crate::egress::webhooks;

// These two are untagged, so that the error for a wrong one quotes no secret.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, deny_unknown_fields, expecting = r#"send {"secret": "..."}"#)]
pub(super) enum NewSecret {
    Given { secret: String },
}

#[derive(Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = r#"send {"url": "..."}, with a secret if you have one"#
)]
pub(super) enum NewWebhook {
    Given { url: String, secret: Option<String> },
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Webhook")]
pub(super) struct SetWebhook {
    url: String,
    /// It is shown only here.
    secret: String,
}

pub(super) async fn usage(
    call: Call<'_>,
    Query(filter): Query<Filter>,
) -> Result<Json<Page<Value>>> {
    call.runtime.ledger(call.caller, Book::Usage, filter).await.map(Json)
}

pub(super) async fn audit(
    call: Call<'_>,
    Query(filter): Query<Filter>,
) -> Result<Json<Page<Value>>> {
    call.runtime.ledger(call.caller, Book::Audit, filter).await.map(Json)
}

pub(super) async fn list_tenants(
    call: Call<'_>,
    Query(filter): Query<Filter>,
) -> Result<Json<Page<Value>>> {
    call.runtime.tenants(call.caller, filter).await.map(Json)
}

pub(super) async fn get_tenant(call: Call<'_>, (): ()) -> Result<Json<Value>> {
    call.runtime.tenant(call.caller, call.names[0]).await.map(Json)
}

pub(super) async fn set_tenant(
    call: Call<'_>,
    Body(overrides): Body<Layer>,
) -> Result<Json<Value>> {
    call.runtime.set_tenant(call.caller, call.names[0], overrides).await?;
    get_tenant(call, ()).await
}

pub(super) async fn delete_tenant(call: Call<'_>, (): ()) -> Result<()> {
    call.runtime.delete_tenant(call.caller, call.names[0]).await
}

pub(super) async fn set_model_key(call: Call<'_>, Body(new): Body<NewSecret>) -> Result<()> {
    set_secret(call, Purpose::ModelKeys, Some(new)).await
}

pub(super) async fn remove_model_key(call: Call<'_>, (): ()) -> Result<()> {
    set_secret(call, Purpose::ModelKeys, None).await
}

pub(super) async fn set_credential(call: Call<'_>, Body(new): Body<NewSecret>) -> Result<()> {
    set_secret(call, Purpose::Credentials, Some(new)).await
}

pub(super) async fn remove_credential(call: Call<'_>, (): ()) -> Result<()> {
    set_secret(call, Purpose::Credentials, None).await
}

async fn set_secret(call: Call<'_>, purpose: Purpose, new: Option<NewSecret>) -> Result<()> {
    let ([tenant, name], secret) = (call.names, new.map(|NewSecret::Given { secret }| secret));
    call.caller.must_manage(tenant)?;
    if secret.is_some() {
        call.edge.live.load().egress.check_use(purpose, name)?;
    }
    call.runtime.set_secret(call.caller, tenant, (purpose, name), secret.as_deref()).await
}

pub(super) async fn set_webhook(
    call: Call<'_>,
    Body(NewWebhook::Given { url, secret }): Body<NewWebhook>,
) -> Result<Json<SetWebhook>> {
    call.caller.must_manage(call.names[0])?;
    let secret = secret.unwrap_or_else(webhooks::new_secret);
    let webhook = webhooks::checked(&url, &secret)
        .map_err(|problem| Reason::InvalidParams.because(problem))?;
    let Webhook { url, secret } = webhook.clone();
    call.edge.live.load().egress.check_webhook_address(&url)?;
    call.runtime.set_webhook(call.caller, call.names[0], Some(webhook)).await?;
    Ok(Json(SetWebhook { url: url.into(), secret }))
}

pub(super) async fn remove_webhook(call: Call<'_>, (): ()) -> Result<()> {
    call.runtime.set_webhook(call.caller, call.names[0], None).await
}
