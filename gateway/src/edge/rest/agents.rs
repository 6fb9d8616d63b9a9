//! The agents, and what can be chosen in them.

use acpgate_runtime::Result;
use acpgate_runtime::install::Report;
use serde_json::{Value, json};

use super::Call;
use super::output::Json;

pub(super) async fn list_agents(call: Call<'_>, (): ()) -> Result<Json<Report>> {
    Ok(Json(call.runtime.agents(call.caller).await))
}

pub(super) async fn agent_options(call: Call<'_>, (): ()) -> Result<Json<Value>> {
    let mut menu = call.runtime.options(call.caller, call.names[0]).await?;
    menu["allowedModels"] = json!(call.edge.live.load().egress.models_of(call.names[0]));
    Ok(Json(menu))
}
