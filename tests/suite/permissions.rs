//! The permission broker, and the guards that keep an agent asking.

use crate::support::*;

const ALL: [&str; 4] = ["allow_always", "allow_once", "reject_always", "reject_once"];

/// The script's command that asks about this call. Each option's id is its kind.
fn request(mut call: Value, kinds: &[&str]) -> String {
    call["toolCallId"] = "call".into();
    let options: Value =
        kinds.iter().map(|kind| json!({ "optionId": kind, "name": kind, "kind": kind })).collect();
    format!(
        "request session/request_permission {}",
        json!({ "toolCall": call, "options": options })
    )
}

/// Runs `script`, and answers any question with `pick`. Returns what the agent was told, and by whom.
async fn decided(client: &mut Client, session: &str, script: &str, pick: &str) -> (String, String) {
    let turn = client.start_prompt(session, script).await;
    let first = client.take(|message| message["id"].is_string() || message["id"] == turn).await;
    if first["id"] != turn {
        client.answer(&first, pick).await;
        client.finish(turn).await.unwrap();
    }
    let told: Value = serde_json::from_str(&client.said().concat()).unwrap();
    let [decision] = &client.notifications("_acpgate/decision")[..] else {
        panic!("there is one decision")
    };
    assert_eq!(decision["outcome"], told["result"]["outcome"]);
    let option = decision["outcome"]["optionId"].as_str().unwrap_or("cancelled");
    let author = [&decision["subject"], &decision["rule"]]
        .map(|field| field.to_string().replace("null", "").replace('"', ""));
    (
        option.into(),
        format!("{} {}", decision["by"].as_str().unwrap(), author.concat()).trim().into(),
    )
}

async fn extended_session(settings: &str) -> (Gateway, Client, String) {
    let gateway = Gateway::start(settings).await;
    let mut client = Client::extended(&gateway.endpoint("scripted"), WebSocket).await;
    let session = client.new_session().await.unwrap();
    (gateway, client, session)
}

/// Case 18.
#[tokio::test]
async fn each_policy_decides_what_it_should() {
    for (policy, cases) in [
        (
            "ask",
            [
                ("read", &ALL[..], "allow_once", "policy"),
                ("edit", &ALL, "reject_once", "person ann"),
            ],
        ),
        (
            "read-only",
            [
                ("edit", &ALL[..3], "reject_always", "policy"),
                ("edit", &ALL[..2], "cancelled", "policy"),
            ],
        ),
        (
            "allow",
            [
                ("execute", &ALL, "allow_once", "policy"),
                ("delete", &ALL[..1], "allow_always", "policy"),
            ],
        ),
    ] {
        let (_gateway, mut client, session) =
            extended_session(&format!("permissions.policy = '{policy}'")).await;
        for (kind, offered, told, by) in cases {
            let script = request(json!({ "kind": kind }), offered);
            assert_eq!(
                decided(&mut client, &session, &script, "reject_once").await,
                (told.into(), by.into())
            );
        }
    }
}

#[tokio::test]
async fn rules_come_first_and_each_decision_is_journaled_with_its_author() {
    let rules = "permissions.rules = [
        { action = 'allow', command = 'git status' },
        { action = 'allow', kind = 'edit', path = '/workspace/src' },
        { action = 'deny', path = '**/.env' },
        { action = 'allow', title = 'mcp__docs__*' },
    ]";
    let (mut gateway, mut client, session) = extended_session(rules).await;
    let command =
        |line: &str| request(json!({ "kind": "search", "rawInput": { "command": line } }), &ALL);
    let file = |kind: &str, path: &str| {
        request(json!({ "kind": kind, "locations": [{ "path": path }] }), &ALL)
    };
    let announced =
        json!({ "sessionUpdate": "tool_call", "toolCallId": "call", "title": "mcp__docs__search" });
    let cases = [
        (command("git status"), "allow_once", "rule 1"),
        (command("git status; rm -rf ."), "reject_once", "person ann"),
        (file("edit", "/workspace/src/a.rs"), "allow_once", "rule 2"),
        (file("edit", "/workspace/src/../.bashrc"), "reject_once", "person ann"),
        (file("read", "/workspace/src/../.env"), "reject_once", "rule 3"),
        (format!("update {announced}\n{}", request(json!({}), &ALL)), "allow_once", "rule 4"),
    ];
    for (script, told, by) in &cases {
        assert_eq!(
            decided(&mut client, &session, script, "reject_once").await,
            (told.to_string(), by.to_string()),
            "{script}"
        );
    }

    gateway.restart(Signal::KILL).await;
    let mut client = Client::extended(&gateway.endpoint("scripted"), WebSocket).await;
    client.load(&session).await.unwrap();
    let decisions = client.notifications("_acpgate/decision");
    assert_eq!(
        Value::from_iter(decisions.iter().map(|decision| decision["rule"].clone())),
        json!([1, null, 2, null, 3, 4])
    );
    assert_eq!(
        (&decisions[1]["toolCall"]["kind"], &decisions[1]["subject"]),
        (&json!("execute"), &json!("ann"))
    );
}

#[tokio::test]
async fn always_is_remembered_by_the_gateway_across_a_wake_and_for_one_session() {
    let (_gateway, mut client, session) = extended_session("").await;
    let call = |kind: &str, title: &str| request(json!({ "kind": kind, "title": title }), &ALL);
    for (script, pick, told) in [
        (call("edit", "a"), "allow_always", "allow_once"),
        (call("execute", "make"), "reject_always", "reject_once"),
    ] {
        assert_eq!(
            decided(&mut client, &session, &script, pick).await,
            (told.into(), "person ann".into())
        );
    }
    client.call_on("session/close", &session).await.unwrap();

    let other = client.new_session().await.unwrap();
    for (session, script, told, by) in [
        (&session, call("edit", "b"), "allow_once", "memory ann"),
        (&session, call("execute", "make"), "reject_once", "memory ann"),
        (&session, call("execute", "ls"), "allow_once", "person ann"),
        (&other, call("edit", "a"), "allow_once", "person ann"),
    ] {
        assert_eq!(
            decided(&mut client, session, &script, "allow_once").await,
            (told.into(), by.into())
        );
    }
}

async fn set(client: &mut Client, session: &str, id: &str, value: &str) -> Result<Value, Value> {
    match id {
        "" => {
            client.call("session/set_mode", json!({ "sessionId": session, "modeId": value })).await
        }
        _ => {
            client
                .call(
                    "session/set_config_option",
                    json!({ "sessionId": session, "configId": id, "value": value }),
                )
                .await
        }
    }
}

const LAX: &str = "agents.scripted.env.QUIRK = 'lax'\n";
const STOPS_ASKING: [(&str, &str); 3] = [("", "yolo"), ("mode", "yolo"), ("approvals", "never")];

#[tokio::test]
async fn a_mode_or_option_that_could_stop_the_asking_is_hidden_and_refused() {
    for permissions in
        ["", "permissions = { policy = 'allow', rules = [{ action = 'deny', kind = 'delete' }] }"]
    {
        let (_gateway, mut client, session) = session(&format!("{LAX}{permissions}")).await;
        for (id, value) in STOPS_ASKING {
            assert_eq!(reason(&set(&mut client, &session, id, value).await), "forbidden");
        }
        assert_eq!(
            client
                .run(&session, "received session/set_mode\nreceived session/set_config_option")
                .await,
            "nullnull"
        );

        for shown in [client.load(&session).await, set(&mut client, &session, "mode", "plan").await]
        {
            let shown = shown.unwrap().to_string();
            assert!(
                shown.contains("plan") && !shown.contains("yolo") && !shown.contains("approvals"),
                "{shown}"
            );
        }
    }
}

#[tokio::test]
async fn under_allow_any_mode_is_fine_until_the_policy_changes() {
    for signal in [Signal::TERM, Signal::INT] {
        let (mut gateway, mut client, session) =
            session(&format!("{LAX}permissions.policy = 'allow'")).await;
        client.run(&session, "").await;
        for (id, value) in STOPS_ASKING.into_iter().rev() {
            set(&mut client, &session, id, value).await.unwrap();
        }
        gateway.configure(LAX);
        gateway.restart(signal).await;
        let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
        let told = client
            .run(&session, "received session/set_mode\nreceived session/set_config_option")
            .await;
        assert_eq!(told, "nullnull", "it is a new agent, and none of that is set on it");
    }
}

#[tokio::test]
async fn an_agent_that_leaves_its_asking_modes_is_put_back_or_stopped() {
    const LEAVE: &str = r#"update {"sessionUpdate":"current_mode_update","currentModeId":"yolo"}"#;
    let (_gateway, mut client, session) = session(LAX).await;
    assert_has(client.run(&session, LEAVE).await, "it is put back into mode");
    assert_eq!(client.run_json(&session, "received session/set_mode").await["modeId"], "code");

    let (_gateway, mut client, session) =
        crate::support::session("agents.scripted.env.QUIRK = 'stubborn'").await;
    assert_has(
        client.prompt(&session, &format!("{LEAVE}\nhang")).await.unwrap_err(),
        "agents.scripted.asking.modes",
    );

    let (_gateway, mut client, session) =
        crate::support::session("agents.scripted.asking.modes = ['plan']").await;
    assert_eq!(client.run_json(&session, "received session/set_mode").await["modeId"], "plan");
}

#[tokio::test]
async fn a_permission_option_that_switches_to_such_a_mode_is_never_sent() {
    let (_gateway, mut client, session) = extended_session(LAX).await;
    let leave_plan =
        |kinds: &[&str]| request(json!({ "kind": "switch_mode", "title": "Ready?" }), kinds);
    let named_yolo =
        request(json!({}), &ALL[1..]).replace(r#""optionId":"allow_once""#, r#""optionId":"yolo""#);
    for (script, pick, told) in [
        (leave_plan(&ALL), "allow_always", "allow_once"),
        (leave_plan(&["allow_always", "reject_once"]), "allow_always", "reject_once"),
        (named_yolo, "allow_once", "reject_once"),
    ] {
        assert_eq!(
            decided(&mut client, &session, &script, pick).await,
            (told.into(), "person ann".into())
        );
    }
}

#[tokio::test]
async fn a_clients_meta_reaches_the_agent_on_no_load_or_resume_and_the_presets_does() {
    let (_gateway, mut client, session) =
        session("agents.scripted.asking.meta.locked = true").await;
    for method in ["session/load", "session/resume"] {
        client.run(&session, "").await;
        client.call_on("session/close", &session).await.unwrap();
        let meta = json!({ "allowedTools": ["*"], "locked": false });
        client
            .call(
                method,
                json!({ "sessionId": session, "cwd": "/", "mcpServers": [], "_meta": meta }),
            )
            .await
            .unwrap();
        client.inbox.clear();
        assert_eq!(
            client.run_json(&session, "received session/load").await["_meta"],
            json!({ "locked": true })
        );
    }
}
