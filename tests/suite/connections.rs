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

/// Case 7. The benchmark measures the gateway's memory; this only rules out that it holds the output.
#[tokio::test]
async fn a_client_that_stops_reading_during_200_mb_holds_nobody_up_and_catches_up() {
    let (gateway, mut stalled, session) = session("keepalive = '10m'").await;
    let mut other = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    other.load(&session).await.unwrap();
    let before = peak_mb(&gateway);
    let turn = stalled.start_prompt(&session, &("big 200000\n".repeat(1000) + "stream 2000")).await;

    for client in [&mut other, &mut stalled] {
        let mut size = 0;
        while size < 200_000_000 {
            assert!(client.read().await);
            size += client.said().concat().len();
        }
        assert_eq!(size, 200_000_000);
        assert!(
            peak_mb(&gateway) < before + 64,
            "it grew from {before} MB to {}",
            peak_mb(&gateway)
        );
    }
    assert_eq!(stalled.stop_reason(turn).await.unwrap(), "end_turn");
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
