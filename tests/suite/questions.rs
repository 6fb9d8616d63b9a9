//! An agent's questions.

use crate::support::*;

fn outcome(client: &mut Client) -> Value {
    serde_json::from_str::<Value>(&client.said().concat()).unwrap()["result"]["outcome"].take()
}

#[tokio::test]
async fn a_question_goes_to_the_client_and_its_answer_to_the_agent() {
    let gateway = Gateway::start("").await;
    for transport in TRANSPORTS {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        assert_eq!(client.run_allowing(&session, "ask").await[0]["params"]["sessionId"], session);
        assert_eq!(
            outcome(&mut client),
            json!({ "outcome": "selected", "optionId": "allow_once-id" })
        );
        assert!(
            client.inbox.is_empty(),
            "the question is not withdrawn from the one who answered it"
        );
    }
}

#[tokio::test]
async fn a_client_that_comes_later_is_asked_and_the_first_answer_withdraws_the_others() {
    let (gateway, mut first, session) = session("").await;
    let turn = first.start_prompt(&session, "ask").await;
    let asked = first.question().await;

    let mut second = Client::connect(&gateway.endpoint("scripted"), Http1).await;
    second.load(&session).await.unwrap();
    let question = second.question().await;
    second.answer(&question, "reject_once").await;

    let withdrawal = first.take(|message| message["method"] == "$/cancel_request").await;
    assert_eq!(withdrawal["params"]["requestId"], asked["id"]);
    first.answer(&asked, "allow_once").await;
    first.finish(turn).await.unwrap();
    assert_eq!(outcome(&mut first)["optionId"], "reject_once-id");
}

/// Cases 15 and 18.
#[tokio::test]
async fn a_question_that_nobody_answers_is_rejected_and_the_turn_goes_on() {
    let (_gateway, mut client, session) = session("permissions.timeout = '200ms'").await;
    for (offered, expected) in [
        (
            "allow_once,reject_always,reject_once",
            json!({ "outcome": "selected", "optionId": "reject_once-id" }),
        ),
        (
            "allow_once,reject_always",
            json!({ "outcome": "selected", "optionId": "reject_always-id" }),
        ),
        ("allow_once,allow_always", json!({ "outcome": "cancelled" })),
    ] {
        assert_eq!(client.prompt(&session, &format!("ask {offered}")).await.unwrap(), "end_turn");
        assert_eq!(outcome(&mut client), expected);
    }
}

/// Case 13.
#[tokio::test]
async fn a_cancel_withdraws_the_open_question() {
    let (_gateway, mut client, session) = session("").await;
    let turn = client.start_prompt(&session, "ask").await;
    let question = client.question().await;
    client.cancel(&session).await;
    assert_eq!(client.stop_reason(turn).await.unwrap(), "cancelled");
    assert_eq!(client.inbox[0]["params"], json!({ "requestId": question["id"] }));
}

#[tokio::test]
async fn an_agent_can_withdraw_its_question() {
    let (_gateway, mut client, session) = session("").await;
    let script = "question q1 allow_once\nsend {\"method\":\"$/cancel_request\",\"params\":{\"requestId\":\"q1\"}}\nhear";
    client.prompt(&session, script).await.unwrap();
    let question = client.question().await;
    assert_eq!(client.inbox[0]["params"], json!({ "requestId": question["id"] }));
}

/// Case 16.
#[tokio::test]
async fn a_question_waits_with_nobody_attached_and_is_asked_again_after_a_load() {
    let (gateway, mut client, session) = session("").await;
    client.start_prompt(&session, "ask").await;
    let first = client.question().await;
    drop(client);

    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    assert_eq!(client.load(&session).await.unwrap()["_meta"]["acpgate"]["state"], "waiting");
    assert!(
        client.inbox.iter().all(|message| message["method"] == "session/update"),
        "it comes after the response"
    );
    let again = client.question().await;
    assert_eq!(again, first);
    client.answer(&again, "allow_once").await;
    client.until_said("allow_once-id").await;
}

/// Case 17.
#[tokio::test]
async fn an_open_question_blocks_neither_the_next_nor_another_session() {
    let (_gateway, mut client, session) = session("limits.open_questions = 2").await;
    let script = "question a allow_once\nquestion b allow_once\nquestion c allow_once,reject_once\nhear\nhear\nhear";
    let turn = client.start_prompt(&session, script).await;
    let (a, b) = (client.question().await, client.question().await);
    assert_has(client.until_said(r#""id":"c""#).await, "reject_once-id");

    let other = client.new_session().await.unwrap();
    assert_eq!(client.run_allowing(&other, "ask").await.len(), 1);
    for (question, id) in [(b, r#""id":"b""#), (a, r#""id":"a""#)] {
        client.answer(&question, "allow_once").await;
        client.until_said(id).await;
    }
    assert_eq!(client.stop_reason(turn).await.unwrap(), "end_turn");
}

#[tokio::test]
async fn an_elicitation_waits_for_a_client_that_can_show_it_under_any_policy() {
    const ELICIT: &str = r#"request elicitation/create {"mode":"form","message":"Name?","requestedSchema":{"type":"object"}}"#;
    let (mut gateway, mut client, session) = session("permissions.policy = 'allow'").await;
    client.start_turn(&session, ELICIT).await;
    gateway.restart(Signal::KILL).await;

    let (endpoint, capabilities) =
        (gateway.endpoint("scripted"), json!({ "elicitation": { "form": {} } }));
    let mut unable = Client::connect(&endpoint, WebSocket).await;
    unable.load(&session).await.unwrap();
    let mut able = Client::with_capabilities(&endpoint, WebSocket, capabilities).await;
    able.load(&session).await.unwrap();
    let question = able.take(|message| message["method"] == "elicitation/create").await;
    able.send(json!({ "id": question["id"], "result": { "action": "accept", "content": { "name": "Ann" } } })).await;
    unable.until_said(r#""name":"Ann""#).await;
    assert!(unable.inbox.iter().all(|message| message["method"] == "session/update"));

    let (_gateway, mut client, session) =
        crate::support::session("permissions.timeout = '200ms'").await;
    assert_eq!(client.run_json(&session, ELICIT).await["result"]["action"], "decline");
}
