//! `/v1/agents`, and the options of each.

use crate::support::*;

const OPTIONS: &str = "GET /v1/agents/scripted/options";

fn ids(list: &Value) -> Value {
    list.as_array().unwrap().iter().map(|item| item["id"].clone()).collect()
}

#[tokio::test]
async fn options_are_loaded_once_leave_no_session_and_follow_the_agent_and_the_tenants_policy() {
    let settings = "tenants.globex.policy = 'allow'\nagents.scripted.env.QUIRK = 'lax'";
    let mut installation = Installation::new(settings);
    installation.env.push(("ACPGATE_LOG".into(), "debug".into()));
    let gateway = installation.start().await;
    let [ann, gus] =
        ["acme", "globex"].map(|tenant| User::new(&gateway, tenant, "ann", "sessions"));
    let menus =
        futures_util::future::join_all((0..8).map(|_| ann.must(OPTIONS, Value::Null))).await;
    let choice = |id| json!({ "id": id, "name": id, "description": null });
    let expected = json!({
        "models": [choice("small"), choice("large")], "defaultModel": "small",
        "modes": [choice("code"), choice("plan")], "defaultMode": "code", "options": [], "allowedModels": null,
    });
    assert_eq!(menus, vec![expected; 8]);

    let lax = gus.must(OPTIONS, Value::Null).await;
    assert_eq!(
        [ids(&lax["modes"]), ids(&lax["options"]), ids(&lax["options"][0]["values"])],
        [json!(["code", "plan", "yolo"]), json!(["approvals"]), json!(["always", "never"])]
    );
    assert_eq!(gateway.log().matches("started an agent").count(), 1);
    eventually("nothing is left", async || {
        gateway.sandboxes().is_empty() && gateway.folders().is_empty()
    })
    .await;

    gateway.configure("agents.scripted.env.LARGEST_MODEL = 'huge'");
    gateway.reload().await;
    assert_eq!(ids(&ann.must(OPTIONS, Value::Null).await["models"]), json!(["small", "huge"]));
}

#[tokio::test]
async fn a_tenant_sees_only_its_agents_and_an_operator_why_one_fails() {
    let wrong = Installation::scripted("wrong").replace("['/agent']", "['/nothing']");
    let gateway = Gateway::start(&format!(
        "{wrong}tenants.acme.agents = ['wrong']\nagents.scripted.env.QUIRK = 'login'"
    ))
    .await;
    let (ann, operator) =
        (User::new(&gateway, "acme", "ann", "sessions"), User::operator(&gateway));
    assert_eq!(ann.status(OPTIONS).await, 404);
    assert_has(&operator.send(OPTIONS, Value::Null).await.1["detail"], "wants a login");
    assert_eq!(ann.status("GET /v1/agents/wrong/options").await, 502);

    let failed = json!({ "name": "wrong", "version": null, "source": "system", "state": "failed", "detail": null, "remedy": null, "needs": [] });
    assert_eq!(ann.must("GET /v1/agents", Value::Null).await["items"], json!([failed]));
    let report = operator.must("GET /v1/agents", Value::Null).await;
    assert_eq!(
        (&report["backend"]["state"], &report["items"][0]["version"]),
        (&json!("installed"), &json!("1"))
    );
    assert_has(&report["items"][1]["detail"], "cannot run /nothing");
}
