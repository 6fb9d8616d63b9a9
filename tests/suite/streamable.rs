//! The rules of Streamable HTTP: connection ids, streams, and resuming them.

use std::time::Duration;

use crate::support::*;

#[tokio::test]
async fn the_connections_stream_carries_what_came_before_it_and_sessions_that_have_no_stream() {
    let gateway = Gateway::start("").await;
    let plain = Plain::initialize(gateway.endpoint("scripted")).await;
    assert_eq!(plain.post("session/new", json!({ "cwd": "/", "mcpServers": [] })).await, 202);
    let mut stream = plain.stream(&[]).await;
    let session = stream.until("session/new").await[0]["result"]["sessionId"].take();

    plain
        .post(
            "session/prompt",
            json!({ "sessionId": session, "prompt": [{ "type": "text", "text": "say hi" }] }),
        )
        .await;
    assert_eq!(
        stream.until("session/prompt").await[0]["params"]["update"]["content"]["text"],
        "hi"
    );

    assert_eq!(plain.request("DELETE").send().await.unwrap().status(), 202);
    stream.response.text().await.unwrap();
    assert_eq!(plain.post("session/list", json!({})).await, 404);
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    assert_eq!(client.run(session.as_str().unwrap(), "say still here").await, "still here");
}

#[tokio::test]
async fn a_connection_id_outlives_its_last_stream_by_the_reuse_grace() {
    let gateway = Gateway::start("lifecycle.reuse_grace = '3s'").await;
    let plain = Plain::initialize(gateway.endpoint("scripted")).await;
    let stream = plain.stream(&[]).await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    drop(stream);
    assert_eq!(plain.post("session/list", json!({})).await, 202);
    // That answer may have gone to the old stream, before the gateway saw it close.
    let mut stream = plain.stream(&[]).await;
    assert_eq!(plain.post("session/list", json!({})).await, 202);
    stream.until("session/list").await;
    drop(stream);

    // Each try is a use, so the tries are further apart than the grace.
    eventually("the id is forgotten", async || {
        tokio::time::sleep(Duration::from_secs(5)).await;
        plain.post("session/list", json!({})).await == 404
    })
    .await;
}

#[tokio::test]
async fn requests_that_break_the_transports_rules_get_its_statuses() {
    let gateway = Gateway::start("").await;
    let plain = Plain::initialize(gateway.endpoint("scripted")).await;
    let list = json!({ "jsonrpc": "2.0", "id": 1, "method": "session/list" });
    let no_connection =
        plain.http.post(&plain.endpoint.url).bearer_auth(&gateway.token).json(&list);
    for (request, status) in [
        (plain.request("POST").body(list.to_string()), 415),
        (plain.request("POST").json(&json!([list])), 400),
        (plain.request("GET"), 406),
        (plain.request("PUT"), 405),
        (no_connection, 400),
    ] {
        assert_eq!(request.send().await.unwrap().status(), status);
    }
}

#[tokio::test]
async fn a_connection_id_is_good_only_for_its_owner_and_its_agent() {
    let gateway = Gateway::start(&Installation::scripted("other")).await;
    let owner = Plain::initialize(gateway.endpoint("scripted")).await;
    let as_someone = |tenant, subject| Endpoint {
        token: gateway.installation.token(tenant, subject, "1h"),
        ..gateway.endpoint("scripted")
    };
    for endpoint in
        [as_someone("acme", "bob"), as_someone("globex", "ann"), gateway.endpoint("other")]
    {
        let stranger =
            Plain { endpoint, http: owner.http.clone(), connection: owner.connection.clone() };
        assert_eq!(stranger.post("session/list", json!({})).await, 404);
        assert_eq!(stranger.stream(&[]).await.response.status(), 404);
        assert_eq!(stranger.request("DELETE").send().await.unwrap().status(), 404);
    }
    assert_eq!(owner.post("session/list", json!({})).await, 202);
}

async fn session_on(plain: &Plain, stream: &mut Events) -> String {
    plain.post("session/new", json!({ "cwd": "/", "mcpServers": [] })).await;
    stream.until("session/new").await[0]["result"]["sessionId"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_stream_goes_on_from_its_last_event_id_with_nothing_lost_or_doubled() {
    let gateway = Gateway::start("").await;
    for is_sessions_own in [true, false] {
        let plain = Plain::initialize(gateway.endpoint("scripted")).await;
        let mut first = plain.stream(&[]).await;
        let session = session_on(&plain, &mut first).await;
        let named = Vec::from_iter(is_sessions_own.then_some(("acp-session-id", &*session)));
        let mut stream = if is_sessions_own { plain.stream(&named).await } else { first };
        let script = "stream 300 1000\nquestion q allow_once\nstream 300";
        plain
            .post(
                "session/prompt",
                json!({ "sessionId": session, "prompt": [{ "type": "text", "text": script }] }),
            )
            .await;

        // Each stream is dropped with much unread, the response included.
        let mut messages: Vec<Value> = Vec::new();
        while messages.last().is_none_or(|message| message["id"] != "session/prompt") {
            messages.push(stream.next().await);
            if messages.len().is_multiple_of(43) || messages.len() == 601 {
                let last = std::mem::take(&mut stream.last_id);
                drop(stream);
                stream = plain.stream(&[&named[..], &[("last-event-id", &last)]].concat()).await;
            }
        }
        assert_eq!(messages.remove(300)["method"], "session/request_permission");
        let numbers = messages
            .iter()
            .filter_map(|message| message["params"]["update"]["content"]["text"].as_str());
        let numbers = numbers.map(|text| text[..9].parse::<usize>().unwrap());
        assert_eq!(
            (messages.len(), Vec::from_iter(numbers)),
            (601, Vec::from_iter((0..300).chain(0..300)))
        );
    }
}

#[tokio::test]
async fn an_event_id_that_a_stream_cannot_go_on_from_is_refused() {
    let gateway = Gateway::start("").await;
    let plain = Plain::initialize(gateway.endpoint("scripted")).await;
    for (id, status) in [("1", 404), ("one", 400), ("0", 200)] {
        assert_eq!(plain.stream(&[("last-event-id", id)]).await.response.status(), status);
    }
}
