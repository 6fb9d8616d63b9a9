//! Connections come and go, and sessions do not notice.

use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::support::*;

/// Case 1.
#[tokio::test]
async fn a_turn_outlives_its_socket_and_a_load_gives_every_chunk_once_in_order() {
    let gateway = Gateway::start("").await;
    for transport in TRANSPORTS {
        let (mut client, session) =
            Client::with_session(&gateway.endpoint("scripted"), transport).await;
        client.start_prompt(&session, "stream 1000 1000").await;
        while client.inbox.len() < 100 {
            assert!(client.read().await);
        }
        drop(client);

        // The load lands in the turn, and the empty prompt queues behind it.
        let mut client = Client::connect(&gateway.endpoint("scripted"), transport).await;
        client.load(&session).await.unwrap();
        assert_eq!(client.prompt(&session, "").await.unwrap(), "end_turn");
        assert_eq!(client.numbers(), Vec::from_iter(0..1000));
        client.load(&session).await.unwrap();
        assert_eq!(client.numbers(), Vec::from_iter(0..1000));
    }
}

#[tokio::test]
async fn a_client_that_stops_reading_holds_nobody_up_and_catches_up() {
    let (gateway, mut stalled, session) = session("").await;
    let mut other = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let script = "big 1000000\n".repeat(30) + "stream 2000";
    let turn = stalled.start_prompt(&session, &script).await;
    eventually("the turn has begun", async || !other.list().await[0]["title"].is_null()).await;
    assert_eq!(other.prompt(&session, "").await.unwrap(), "end_turn");

    assert_eq!(stalled.stop_reason(turn).await.unwrap(), "end_turn");
    assert!(
        stalled.inbox.drain(..30).all(|big| big["params"]["update"]["content"]["text"]
            .as_str()
            .unwrap()
            .len()
            == 1_000_000)
    );
    assert_eq!(stalled.numbers(), Vec::from_iter(0..2000));
}

/// Case 5, on a shorter clock.
#[tokio::test]
async fn a_proxy_that_cuts_silent_connections_cuts_nothing() {
    const CUT_AFTER: Duration = Duration::from_secs(2);
    let gateway = Gateway::start("keepalive = '500ms'").await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (near, far) =
        (listener.local_addr().unwrap().to_string(), gateway.url.replace("http://", ""));
    let endpoint = Endpoint {
        url: gateway.endpoint("scripted").url.replace(&far, &near),
        ..gateway.endpoint("scripted")
    };
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (mut from_server, mut to_server) =
                TcpStream::connect(&far).await.unwrap().into_split();
            let (mut from_client, mut to_client) = client.into_split();
            let upward =
                tokio::spawn(
                    async move { tokio::io::copy(&mut from_client, &mut to_server).await },
                );
            tokio::spawn(async move {
                let mut buffer = [0; 4096];
                while let Ok(Ok(count @ 1..)) =
                    tokio::time::timeout(CUT_AFTER, from_server.read(&mut buffer)).await
                {
                    to_client.write_all(&buffer[..count]).await.ok();
                }
                upward.abort();
            });
        }
    });

    // A first agent is started here, so that no POST through the proxy waits for one.
    Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    let turns = TRANSPORTS.map(async |transport| {
        let (mut client, session) = Client::with_session(&endpoint, transport).await;
        client.run(&session, "sleep 10000\nsay done").await
    });
    assert_eq!(futures_util::future::join_all(turns).await, ["done"; 3]);
}

#[tokio::test]
async fn a_socket_that_answers_no_ping_is_closed() {
    let gateway = Gateway::start("keepalive = '100ms'").await;
    let mut socket = gateway.endpoint("scripted").websocket().await.unwrap();
    // Reading below the WebSocket layer sends no pongs.
    let mut pings = Vec::new();
    tokio::time::timeout(acpgate_tests::PATIENCE, socket.get_mut().read_to_end(&mut pings))
        .await
        .unwrap()
        .unwrap();
    assert_eq!(pings[..2], [0x89, 0]);
}

struct Plain {
    endpoint: Endpoint,
    http: reqwest::Client,
    connection: String,
}

impl Plain {
    async fn initialize(endpoint: Endpoint) -> Self {
        let http = endpoint.http(Http1);
        let message = json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": { "protocolVersion": 1 } });
        let response = http
            .post(&endpoint.url)
            .bearer_auth(&endpoint.token)
            .json(&message)
            .send()
            .await
            .unwrap();
        Self {
            connection: response.headers()["acp-connection-id"].to_str().unwrap().into(),
            endpoint,
            http,
        }
    }

    fn request(&self, method: &str) -> reqwest::RequestBuilder {
        let request = self.http.request(method.parse().unwrap(), &self.endpoint.url);
        request.bearer_auth(&self.endpoint.token).header("acp-connection-id", &self.connection)
    }

    async fn post(&self, method: &str, params: Value) -> u16 {
        let message = json!({ "jsonrpc": "2.0", "id": method, "method": method, "params": params });
        self.request("POST").json(&message).send().await.unwrap().status().as_u16()
    }

    async fn stream(&self) -> reqwest::Response {
        self.request("GET").header("accept", "text/event-stream").send().await.unwrap()
    }
}

/// Reads `stream` up to the response with this id, and returns the messages.
async fn read_until(stream: &mut reqwest::Response, id: &str) -> Vec<Value> {
    let mut text = String::new();
    while !(text.contains(&format!(r#""id":"{id}""#)) && text.ends_with("\n\n")) {
        text += str::from_utf8(&stream.chunk().await.unwrap().unwrap()).unwrap();
    }
    text.lines()
        .filter_map(|line| line.strip_prefix("data: "))
        .map(|json| serde_json::from_str(json).unwrap())
        .collect()
}

#[tokio::test]
async fn the_connections_stream_carries_what_came_before_it_and_sessions_that_have_no_stream() {
    let gateway = Gateway::start("").await;
    let plain = Plain::initialize(gateway.endpoint("scripted")).await;
    assert_eq!(plain.post("session/new", json!({ "cwd": "/", "mcpServers": [] })).await, 202);
    let mut stream = plain.stream().await;
    let session = read_until(&mut stream, "session/new").await[0]["result"]["sessionId"].take();

    plain
        .post(
            "session/prompt",
            json!({ "sessionId": session, "prompt": [{ "type": "text", "text": "say hi" }] }),
        )
        .await;
    assert_eq!(
        read_until(&mut stream, "session/prompt").await[0]["params"]["update"]["content"]["text"],
        "hi"
    );

    assert_eq!(plain.request("DELETE").send().await.unwrap().status(), 202);
    stream.text().await.unwrap();
    assert_eq!(plain.post("session/list", json!({})).await, 404);
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    assert_eq!(client.run(session.as_str().unwrap(), "say still here").await, "still here");
}

#[tokio::test]
async fn a_connection_id_outlives_its_last_stream_by_the_reuse_grace() {
    let gateway = Gateway::start("lifecycle.reuse_grace = '3s'").await;
    let plain = Plain::initialize(gateway.endpoint("scripted")).await;
    let stream = plain.stream().await;
    tokio::time::sleep(Duration::from_secs(5)).await;
    drop(stream);
    assert_eq!(plain.post("session/list", json!({})).await, 202);
    read_until(&mut plain.stream().await, "session/list").await;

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
        assert_eq!(stranger.stream().await.status(), 404);
        assert_eq!(stranger.request("DELETE").send().await.unwrap().status(), 404);
    }
    assert_eq!(owner.post("session/list", json!({})).await, 202);
}
