//! What the manual and the OpenAPI document say of REST.

use std::process::Command;

use crate::support::*;

/// A line that begins with `# ` there is something that the commands before it print.
#[tokio::test]
async fn the_curl_walk_through_prints_what_it_says() {
    let gateway = Gateway::start("agents.demo.preset = 'demo'").await;
    let page = std::fs::read_to_string(acpgate_tests::repository().join("docs/rest.md")).unwrap();
    let section =
        page.split("\n## ").find(|section| section.starts_with("A walk-through")).unwrap();
    let script = String::from_iter(
        section.split("```sh\n").skip(1).map(|block| block.split("```").next().unwrap()),
    );
    let own = format!(
        "acpgate() {{ {:?} \"$@\" --config {:?}; }}\n",
        gateway.program,
        gateway.path("acpgate.toml")
    );
    let mut bash = Command::new("bash");
    bash.args([
        "-euo",
        "pipefail",
        "-c",
        &(own + &script.replace("http://127.0.0.1:8080", &gateway.url)),
    ]);
    let printed = run(bash.current_dir(gateway.path("")).env("no_proxy", "*"));

    let (promised, mut rest) = (
        Vec::from_iter(script.lines().filter_map(|line| line.strip_prefix("# "))),
        printed.as_str(),
    );
    assert!(promised.len() > 5);
    for line in promised {
        rest = rest
            .split_once(line)
            .unwrap_or_else(|| panic!("{line:?} is not in its place in {printed}"))
            .1;
    }
}

#[tokio::test]
async fn schemathesis_finds_no_server_error_and_no_answer_outside_the_schema() {
    // The tenant whose webhook it sets has no session, so none is ever sent. No sandbox has a way out.
    let gateway =
        Installation::layered(&[&with_shell(), "tenants.default.max_sessions = 6"]).start().await;
    let session = RestSession::create(&gateway, json!({})).await;
    session
        .must("POST /prompts", json!({ "text": "write a.txt hello\nask", "turnId": "first" }))
        .await;
    // Its own values would name no session, and so get no further than a 404.
    let settings = format!(
        "[parameters]\n'path.session' = '{}'\n'path.turn' = 'first'\n'path.agent' = 'scripted'\n'path.tenant' = 'globex'\n'query.waitMs' = 1\n",
        session.id
    );
    std::fs::write(gateway.path("schemathesis.toml"), settings).unwrap();

    let token = gateway.token_for("acme", "ann", "1h", "operator");
    let mut command = python("schemathesis");
    command.args([
        "run",
        &format!("{}/openapi.json", gateway.url),
        "--header",
        &format!("Authorization: Bearer {token}"),
    ]);
    command.args(["--checks", "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"]);
    command.args([
        "--seed",
        "1",
        "--max-examples",
        "15",
        "--phases",
        "coverage,fuzzing",
        "--request-timeout",
        "60",
        "--no-color",
    ]);
    // The first never ends, and the second would take the session from the others.
    command.args([
        "--exclude-operation-id",
        "follow_events",
        "--exclude-operation-id",
        "delete_session",
    ]);
    command.current_dir(gateway.path("")).env("no_proxy", "*");
    assert_has(run(&mut command), "Selected: 42/44");
}
