//! `acpgate connect`, with the test as the editor.

use std::cell::Cell;
use std::process::Command;
use std::time::Duration;

use acpgate_tests::Wire;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use tokio::time::sleep;

use crate::support::*;

async fn editor(command: Command) -> Client {
    Client::on(Wire::launch(command).unwrap()).initialized(json!({})).await
}

async fn editor_behind(proxy: &Proxy, gateway: &Gateway) -> (Client, String) {
    let mut command = gateway.client("connect");
    command.arg(&proxy.url).env("ACPGATE_TOKEN", format!("{}\r\n", gateway.token));
    let mut editor = editor(command).await;
    let session = editor.new_session().await.unwrap();
    (editor, session)
}

async fn exit_code(editor: &mut Client) -> Option<i32> {
    while editor.read().await {}
    let Wire::Stdio(program) = &mut editor.wire else { unreachable!() };
    program.process.wait().await.unwrap().code()
}

/// Each turn is checked as it ends, and each session's history at the end.
#[tokio::test]
async fn through_100_cuts_and_20_kills_nothing_is_lost_doubled_or_reordered() {
    const CHUNKS: usize = 150;
    let seed = std::env::var("ACPGATE_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut gateway = Gateway::start("").await;
    let proxy = Proxy::before(&gateway).await;
    let (mut editor, first) = editor_behind(&proxy, &gateway).await;
    let is_done = Cell::new(false);

    let faults = async {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut is_kill = [[false; 100].as_slice(), &[true; 20]].concat();
        is_kill.shuffle(&mut rng);
        for is_kill in is_kill {
            proxy.until_connected().await;
            sleep(Duration::from_millis(rng.random_range(0..150))).await;
            if is_kill {
                proxy.point_at(None);
                gateway.restart(Signal::KILL).await;
                proxy.point_at(&gateway);
            } else {
                proxy.freeze();
                sleep(Duration::from_millis(rng.random_range(0..30))).await;
                proxy.cut().await;
            }
        }
        is_done.set(true);
    };
    let work = async {
        let mut sessions = vec![(first, 0)];
        while !is_done.get() {
            if sessions.last().unwrap().1 == 8 {
                editor.call_on("session/close", &sessions.last().unwrap().0).await.unwrap();
                sessions.push((editor.new_session().await.unwrap(), 0));
            }
            let (session, turns) = sessions.last_mut().unwrap();
            *turns += 1;
            // The second prompt queues behind the first.
            let turn = editor
                .start_prompt(session, &format!("write runs x\nstream {CHUNKS} 1000\nask"))
                .await;
            let queued = editor.start_prompt(session, "write runs y\nread runs").await;
            let question = editor.question().await;
            editor.until_said("written").await;
            assert_eq!(editor.numbers(), Vec::from_iter(0..CHUNKS));
            editor.answer(&question, "allow_once").await;
            for id in [turn, queued] {
                assert_eq!(editor.stop_reason(id).await.unwrap(), "end_turn");
            }
            editor.until_said("allow_once-id").await;
            assert_eq!(editor.said(), ["written", &"xy".repeat(*turns)]);
            assert_eq!(editor.inbox, Vec::<Value>::new());
        }
        sessions
    };
    let ((), sessions) = tokio::join!(faults, work);

    assert!(sessions.len() > 1, "the faults met sessions being opened and closed");
    assert_eq!(editor.list().await.len(), sessions.len());
    for (session, turns) in sessions {
        editor.load(&session).await.unwrap();
        assert_eq!(editor.texts("user_message_chunk").len(), 2 * turns);
        assert_eq!(editor.said().len(), (CHUNKS + 4) * turns);
    }
}

#[tokio::test]
async fn it_needs_no_token_for_the_users_own_gateway_and_rides_out_its_redeployment() {
    let (_ours, port) = closed_port();
    let mut gateway = Gateway::start(&format!("listen = '127.0.0.1:{port}'")).await;
    let mut editor = editor(gateway.client("connect")).await;
    assert_eq!(editor.agent["agentInfo"]["name"], "scripted");
    let session = editor.new_session().await.unwrap();
    let turn = editor.start_turn(&session, "await go\nsay done").await;
    let unknown = editor.start("_never", json!({ "sessionId": session })).await;
    editor.call("_echo", json!({ "sessionId": session })).await.unwrap();

    gateway.restart(Signal::TERM).await;
    std::fs::write(gateway.workspace("go"), "").unwrap();
    assert_eq!(
        reason(&editor.finish(unknown).await),
        "shutting_down",
        "it may not be safe to repeat"
    );
    assert_eq!(
        (editor.stop_reason(turn).await.unwrap(), editor.said()),
        ("end_turn".into(), vec!["done".into()])
    );

    let Wire::Stdio(program) = &mut editor.wire else { unreachable!() };
    program.stdin = None;
    assert_eq!(exit_code(&mut editor).await, Some(0));
}

#[tokio::test]
async fn it_gives_the_local_token_to_no_other_listener() {
    let gateway = Gateway::start("").await;
    let stranger = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let output = gateway
        .client("connect")
        .arg(format!("http://{}", stranger.local_addr().unwrap()))
        .output()
        .unwrap();
    assert_has(
        String::from_utf8_lossy(&output.stderr),
        "set ACPGATE_TOKEN or give --token-command",
    );
    stranger.set_nonblocking(true).unwrap();
    assert!(!output.status.success() && stranger.accept().is_err());
}

#[tokio::test]
async fn an_expired_token_is_renewed_by_its_command_or_else_named() {
    let gateway = Gateway::start("").await;
    let (config, count) = (gateway.path("acpgate.toml"), gateway.path("count"));
    let mint = format!(
        "echo >> {count:?}; {:?} token --config {config:?} --tenant t --subject s --ttl 2s",
        gateway.program
    );
    let mut command = gateway.client("connect");
    command.args([&gateway.url, "--token-command", &mint]);
    let mut renewing = editor(command).await;
    let session = renewing.new_session().await.unwrap();
    renewing.prompt(&session, "stream 600 10000").await.unwrap();
    assert_eq!(renewing.numbers(), Vec::from_iter(0..600));
    assert!(std::fs::read(count).unwrap().len() > 2);

    let mut command = gateway.client("connect");
    command
        .env("ACPGATE_URL", &gateway.url)
        .env("ACPGATE_TOKEN", gateway.installation.token("t", "s", "5s"));
    let mut fixed = editor(command).await;
    assert_has(
        fixed.prompt(&session, "hang").await.unwrap_err(),
        "the token has expired. To renew tokens, use --token-command",
    );
    assert_eq!(exit_code(&mut fixed).await, Some(1));
}

#[tokio::test]
async fn a_half_open_connection_is_found_and_a_cancel_that_it_swallowed_is_sent_again() {
    let gateway = Gateway::start("").await;
    let proxy = Proxy::before(&gateway).await;
    let (mut editor, own) = editor_behind(&proxy, &gateway).await;
    let (mut other, others) = Client::with_session(&gateway.endpoint("scripted"), WebSocket).await;
    let (own_turn, others_turn) =
        (editor.start_turn(&own, "wait").await, other.start_turn(&others, "wait").await);
    editor.load(&others).await.unwrap();

    proxy.freeze();
    sleep(Duration::from_millis(50)).await;
    editor.cancel(&own).await;
    editor.cancel(&others).await;
    assert_eq!(other.stop_reason(others_turn).await.unwrap(), "cancelled");
    assert_eq!(editor.stop_reason(own_turn).await.unwrap(), "cancelled");
}

#[tokio::test]
async fn what_others_did_during_a_drop_reaches_the_editor() {
    let gateway = Gateway::start("").await;
    let proxy = Proxy::before(&gateway).await;
    let (mut editor, session) = editor_behind(&proxy, &gateway).await;
    let turn = editor.start_prompt(&session, "ask").await;
    let question = editor.question().await;
    proxy.point_at(None);
    proxy.cut().await;

    let mut other = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    other.load(&session).await.unwrap();
    other.answer(&question, "reject_once").await;
    other.prompt(&session, "say theirs").await.unwrap();
    proxy.point_at(&gateway);

    editor.finish(turn).await.unwrap();
    assert_eq!(editor.notifications("$/cancel_request"), [json!({ "requestId": question["id"] })]);
    assert_eq!(editor.texts("user_message_chunk"), ["say theirs"]);
    assert_eq!((editor.said().len(), &editor.inbox), (2, &vec![]));
}

#[tokio::test]
async fn a_message_that_the_gateway_will_never_take_fails_and_the_rest_goes_on() {
    let gateway = Gateway::start("limits.message = '1MiB'").await;
    let mut editor = editor(gateway.client("connect")).await;
    let session = editor.new_session().await.unwrap();
    assert_eq!(
        reason(&editor.prompt(&session, &"x".repeat(20_000_000)).await),
        "message_too_large"
    );
    editor.wire.send("not json".into(), None).await.unwrap();
    assert_eq!(editor.take(|_| true).await["error"]["code"], -32700);
    assert_eq!(editor.run(&session, "say fine").await, "fine");
}

#[tokio::test]
async fn a_gateway_that_is_wrong_or_stays_away_is_reported_to_the_editor() {
    let gateway = Gateway::start("").await;
    let mut command = gateway.client("connect");
    command.args(["--agent", "nobody"]);
    let mut lost = Client::on(Wire::launch(command).unwrap());
    let refused = lost.call("initialize", json!({ "protocolVersion": 1 })).await;
    assert_has(refused.unwrap_err(), "no agent has that name; choose one of scripted");

    let proxy = Proxy::before(&gateway).await;
    let mut command = gateway.client("connect");
    command.args([&proxy.url, "--reconnect-for", "1s"]).env("ACPGATE_TOKEN", &gateway.token);
    let mut editor = editor(command).await;
    let session = editor.new_session().await.unwrap();
    let turn = editor.start_turn(&session, "wait").await;
    proxy.point_at(None);
    proxy.cut().await;
    assert_eq!(reason(&editor.finish(turn).await), "connection_lost");
    assert_eq!(exit_code(&mut editor).await, Some(1));
}

#[tokio::test]
async fn a_prompt_that_is_cancelled_during_an_outage_is_answered_then_and_never_runs() {
    let gateway = Gateway::start("").await;
    let proxy = Proxy::before(&gateway).await;
    let (mut editor, session) = editor_behind(&proxy, &gateway).await;
    let unknown = editor.start("_never", json!({ "sessionId": session })).await;
    editor.call("_echo", json!({ "sessionId": session })).await.unwrap();
    proxy.point_at(None);
    proxy.cut().await;
    assert_eq!(reason(&editor.finish(unknown).await), "connection_lost");

    let turn = editor.start_prompt(&session, "write ran x").await;
    editor.cancel(&session).await;
    assert_eq!(editor.stop_reason(turn).await.unwrap(), "cancelled");

    // Half a surrogate pair, as JavaScript writes it.
    let prompt = json!({ "jsonrpc": "2.0", "id": "p", "method": "session/prompt", "params": { "sessionId": session, "prompt": [{ "type": "text", "text": "say HALF\nlist ." }] } });
    editor.wire.send(prompt.to_string().replace("HALF", r"\ud83d"), None).await.unwrap();
    proxy.point_at(&gateway);
    assert!(editor.read().await && editor.read().await);
    assert_eq!(editor.said(), ["\u{fffd}", ""]);
}
