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
