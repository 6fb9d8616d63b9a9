//! Sessions, turns, events and questions over REST, and `acpgate sessions`.

use futures_util::future::join_all;

use crate::support::*;

/// Reads events until one of that type, and returns their ids and data.
async fn events_until(
    session: &RestSession,
    last: Option<&str>,
    kind: &str,
) -> Vec<(Option<String>, Value)> {
    let request =
        last.into_iter().fold(session.user.request(&session.line("GET /events")), |request, id| {
            request.header("last-event-id", id)
        });
    let (mut response, mut text) = (request.send().await.unwrap(), String::new());
    while !text.contains(&format!("event: {kind}\n")) || !text.ends_with("\n\n") {
        text += str::from_utf8(&response.chunk().await.unwrap().unwrap()).unwrap();
    }
    let field = |event: &str, name: &str| {
        event.lines().find_map(|line| line.strip_prefix(name)).map(String::from)
    };
    text.split("\n\n")
        .filter_map(|event| {
            Some((field(event, "id: "), serde_json::from_str(&field(event, "data: ")?).unwrap()))
        })
        .collect()
}

#[tokio::test]
async fn a_turn_runs_with_nobody_attached_and_its_record_outlives_the_gateway() {
    let mut gateway = Gateway::start("").await;
    let session = RestSession::create(&gateway, json!({})).await;
    let call = r#"update {"sessionUpdate":"tool_call","toolCallId":"1","title":"Look"}"#;
    let turn = session.turn(&format!("say First.\n{call}\nsay All \nsay done.")).await;
    assert_eq!(
        (&turn["state"], &turn["stopReason"], &turn["text"]),
        (&json!("ended"), &json!("end_turn"), &json!("All done."))
    );

    let failed = session.turn("crash 3").await;
    assert_eq!(
        (&failed["stopReason"], &failed["error"]["reason"]),
        (&Value::Null, &json!("agent_exited"))
    );
    gateway.restart(Signal::KILL).await;
    let session =
        RestSession { user: User::with_token(&gateway, gateway.token.clone()), ..session };
    assert_eq!(session.until_rest(&turn).await, turn);
    assert_has(session.text("GET /turns/none", "").await, "404");
}

#[tokio::test]
async fn a_key_makes_one_session_and_runs_a_prompt_once_even_when_sent_at_once() {
    let gateway = Gateway::start("").await;
    let ann = User::with_token(&gateway, gateway.token.clone());
    let twice = async |user: &User, line: &str, body: Value| {
        let send = async |_| {
            user.request(line)
                .header("idempotency-key", "k")
                .json(&body)
                .send()
                .await
                .unwrap()
                .json::<Value>()
                .await
                .unwrap()
        };
        let mut answers = join_all((0..4).map(send)).await;
        assert!(
            answers
                .iter()
                .all(|answer| answer["id"].is_string() && answer["id"] == answers[0]["id"]),
            "{answers:?}"
        );
        answers.remove(0)
    };
    let id = twice(&ann, "POST /v1/sessions", json!({})).await["id"].take();
    let bob = User::new(&gateway, "acme", "bob", "sessions");
    assert_ne!(twice(&bob, "POST /v1/sessions", json!({})).await["id"], id);

    let session = RestSession { user: ann.clone(), id: id.as_str().unwrap().into() };
    for _ in 0..2 {
        session
            .until_rest(
                &twice(&ann, &session.line("POST /prompts"), json!({ "text": "write f once" }))
                    .await,
            )
            .await;
    }
    assert_eq!(session.text("GET /files/f", "").await, "200 once");
}

#[tokio::test]
async fn a_question_is_answered_and_events_go_on_after_the_last_one_seen() {
    let gateway = Gateway::start("").await;
    let session = RestSession::create(&gateway, json!({})).await;
    let turn = session.turn("say before\nask").await;
    assert_eq!(
        (&turn["state"], &session.get("").await["state"]),
        (&json!("waiting"), &json!("waiting"))
    );
    let first = events_until(&session, None, "question").await;
    let question = session.get("/permissions").await["items"][0].take();
    assert_eq!(first.last().unwrap().1["questionId"], question["id"]);

    let line = format!("POST /permissions/{}", question["id"].as_str().unwrap());
    assert_has(session.text(&line, r#"{"optionId":"other"}"#).await, "does not offer");
    session.must(&line, json!({ "allow": true })).await;
    assert_has(session.text(&line, r#"{"allow":false}"#).await, "404");
    assert_has(&session.until_rest(&turn).await["text"], "allow_once-id");

    let seen = first.iter().rev().find_map(|(id, _)| id.as_deref());
    let all = [first.clone(), events_until(&session, seen, "turn_end").await].concat();
    let kinds = all
        .iter()
        .map(|(_, event)| event["type"].as_str().unwrap())
        .filter(|kind| *kind != "state");
    assert_eq!(
        Vec::from_iter(kinds),
        [
            "user_message_chunk",
            "agent_message_chunk",
            "question",
            "decision",
            "agent_message_chunk",
            "turn_end"
        ]
    );
    assert_has(session.text("GET /events?after=999", "").await, "400");
}

#[tokio::test]
async fn rest_and_acp_share_a_session_and_a_cancel_ends_what_is_queued() {
    let (gateway, mut client, id) = session("").await;
    let session = RestSession { user: User::with_token(&gateway, gateway.token.clone()), id };
    let running = session.must("POST /prompts", json!({ "text": "say begun\nwait" })).await;
    client.until_said("begun").await;
    let queued = session.must("POST /prompts", json!({ "text": "say never" })).await;
    assert_eq!(queued["state"], "queued");
    session.must("POST /cancel", Value::Null).await;
    for turn in [running, queued] {
        assert_eq!(session.until_rest(&turn).await["stopReason"], "cancelled");
    }
}

#[tokio::test]
async fn the_events_of_a_deleted_session_end() {
    let gateway = Gateway::start("keepalive = '100ms'").await;
    let session = RestSession::create(&gateway, json!({})).await;
    let events = session.user.request(&session.line("GET /events")).send().await.unwrap();
    session.must("DELETE", Value::Null).await;
    assert_has(events.text().await.unwrap(), "keepalive");
}

#[tokio::test]
async fn a_list_is_paged_and_filtered_by_labels() {
    let gateway = Gateway::start("").await;
    let mut ids = Vec::new();
    for number in 0..5 {
        let labels = json!({ "job": format!("n{number}"), "kind & more": if number < 4 { "a=b" } else { "other" } });
        ids.push(RestSession::create(&gateway, json!({ "metadata": labels })).await.id);
    }
    let ann = User::with_token(&gateway, gateway.token.clone());
    let listed = async |user: &User, query: &str| {
        Vec::from_iter(
            user.all(&format!("/v1/sessions?{query}"))
                .await
                .iter()
                .rev()
                .map(|found| found["id"].as_str().unwrap().to_owned()),
        )
    };
    assert_eq!(listed(&ann, "metadata.kind+%26+more=a%3Db").await, ids[..4]);
    assert_eq!(listed(&ann, "agent=scripted&metadata.job=n4").await, ids[4..]);
    assert_eq!(listed(&User::new(&gateway, "acme", "boss", "tenant:admin"), "").await, ids);
    assert_eq!(listed(&User::new(&gateway, "acme", "bob", "sessions"), "").await, [""; 0]);
}

#[tokio::test]
async fn the_sessions_command_lists_shows_downloads_and_deletes() {
    let gateway = Gateway::start("").await;
    let script = "stderr grumble\nwrite a.txt hello\nupdate {\"sessionUpdate\":\"session_info_update\",\"title\":\"A\\u001b[2J\"}";
    run(gateway.client("run").arg(script));
    let sessions =
        |words: &[&str]| run(gateway.client("sessions").args(words).current_dir(gateway.path("")));
    let listed: Value = serde_json::from_str(&sessions(&["list", "--json"])).unwrap();
    let id = listed["items"][0]["id"].as_str().unwrap();

    assert_has(sessions(&["list"]), r"A\u001b[2J");
    assert_has(sessions(&["show", id]), "idle");
    assert_has(sessions(&["logs", id]), "grumble");
    assert_has(sessions(&["diff", id]), "+hello");
    sessions(&["download", id, "-o", "out.tgz"]);
    assert_eq!(sh(gateway.path(""), "tar -xzOf out.tgz a.txt"), "hello");
    sessions(&["delete", id]);
    let gone = gateway.client("sessions").args(["show", id]).output().unwrap();
    assert_has(String::from_utf8_lossy(&gone.stderr), "no such session");
}

#[tokio::test]
async fn a_prompt_that_finds_no_agent_has_a_record_and_can_be_sent_again() {
    let gateway = Gateway::start("sandbox.max_agents = 1\nlimits.capacity_wait = '2s'").await;
    let session = RestSession::create(&gateway, json!({})).await;
    session.sleep().await;
    let other = RestSession::create(&gateway, json!({})).await;
    let send = async || {
        session
            .until_rest(
                &session.must("POST /prompts", json!({ "text": "say ran", "turnId": "t" })).await,
            )
            .await
    };
    assert_eq!(send().await["error"]["reason"], "at_capacity");
    other.sleep().await;
    until_asleep(&gateway).await;
    let again = send().await;
    assert_eq!(again["text"], "ran", "{again}");
}
