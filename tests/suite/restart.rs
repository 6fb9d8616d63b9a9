//! A gateway stops, and another takes its place on the same data folder.

use std::io::Write;
use std::os::fd::AsRawFd;

use rustix::process::{Pid, kill_process};

use crate::support::*;

async fn reload(gateway: &Gateway, session: &str) -> (Client, Value) {
    let mut client = Client::extended(&gateway.endpoint("scripted"), WebSocket).await;
    let state = client.load(session).await.unwrap()["_meta"]["acpgate"]["state"].take();
    (client, state)
}

/// Case 4. The output is many times what the shim holds, so the agent has to wait for the gateway.
#[tokio::test]
async fn a_turn_and_the_queue_behind_it_go_on_in_the_same_sandbox_and_end_once() {
    for signal in [Signal::TERM, Signal::KILL] {
        let (mut gateway, mut client, session) = session("agents.scripted.warm = 1").await;
        let script = "write /tmp/mark same\nstderr once\nstream 5000 200\nawait go\nstream 5000";
        let turn = client.start_prompt(&session, script).await;
        client.start_prompt(&session, "read /tmp/mark").await;
        client.call("_echo", json!({ "sessionId": session })).await.unwrap();
        client.until_said("000000100").await;

        assert_eq!(gateway.end(signal).success(), signal == Signal::TERM);
        if signal == Signal::TERM {
            let error = client.finish(turn).await.unwrap_err();
            assert_eq!(
                error["data"],
                json!({ "reason": "shutting_down" }),
                "it must not be sent again"
            );
        }
        std::fs::write(gateway.workspace("go"), "").unwrap();
        gateway.restart(signal).await;

        let (mut client, _) = reload(&gateway, &session).await;
        client.prompt(&session, "").await.unwrap();
        let ends = client
            .notifications("_acpgate/state")
            .into_iter()
            .filter(|params| params["stopReason"] == "end_turn");
        assert_eq!(ends.count(), 3);
        client.until_said("written").await;
        client.take(|message| message["params"]["update"]["content"]["text"] == "same").await;
        assert_eq!(client.numbers(), Vec::from_iter((0..5000).chain(0..5000)));
        assert_eq!(session_log(&gateway, &session).await, "once\n");
        eventually("only the session's agent and a new spare are left", async || {
            gateway.processes().len() == 4
        })
        .await;
    }
}

/// Case 16.
#[tokio::test]
async fn an_open_question_is_asked_again_and_its_answer_works() {
    let (mut gateway, mut client, session) = session("").await;
    client.start_prompt(&session, "ask allow_once,allow_always\nask allow_once").await;
    let asked = client.question().await;
    for signal in [Signal::KILL, Signal::TERM] {
        gateway.restart(signal).await;
        let state;
        (client, state) = reload(&gateway, &session).await;
        assert_eq!((client.question().await, state), (asked.clone(), json!("waiting")));
    }
    client.answer(&asked, "allow_always").await;
    client.take(|message| message["params"]["stopReason"] == "end_turn").await;
    assert_eq!(client.said().concat().matches("allow_once-id").count(), 2);
}

#[tokio::test]
async fn the_broker_still_knows_a_tool_call_that_began_before_the_restart() {
    let (mut gateway, mut client, session) = session(
        "permissions = { policy = 'allow', rules = [{ action = 'deny', command = 'rm' }] }",
    )
    .await;
    let call = json!({ "sessionUpdate": "tool_call", "toolCallId": "q", "title": "Tidy", "rawInput": { "command": "rm -r ." } });
    client.start_prompt(&session, &format!("update {call}\nsay called\nawait go\nask")).await;
    client.until_said("called").await;
    gateway.restart(Signal::KILL).await;
    std::fs::write(gateway.workspace("go"), "").unwrap();
    reload(&gateway, &session).await.0.until_said("reject_once-id").await;
}

#[tokio::test]
async fn a_cancel_that_a_restart_interrupts_still_ends_the_turn() {
    let (mut gateway, mut client, session) = session("lifecycle.cancel_grace = '1h'").await;
    client.start_turn(&session, "hang").await;
    client.cancel(&session).await;
    client.call("_echo", json!({ "sessionId": session })).await.unwrap();
    gateway.configure("");
    gateway.restart(Signal::KILL).await;
    reload(&gateway, &session)
        .await
        .0
        .take(|message| message["params"]["stopReason"] == "cancelled")
        .await;
    until_asleep(&gateway).await;
}

#[tokio::test]
async fn an_adopted_agent_counts_against_max_agents_and_is_evicted_like_any_other() {
    let (mut gateway, _, session) =
        session("sandbox.max_agents = 1\nlimits.capacity_wait = '100ms'").await;
    let sandboxes = gateway.sandboxes();
    gateway.restart(Signal::TERM).await;
    let (mut client, state) = reload(&gateway, &session).await;
    assert_eq!((state, gateway.sandboxes()), (json!("idle"), sandboxes));
    assert_eq!(reason(&client.new_session().await), "at_capacity");

    gateway.configure("lifecycle.idle_ttl = '1s'");
    gateway.restart(Signal::TERM).await;
    until_asleep(&gateway).await;
}

/// Cases 26 and 4.
#[tokio::test]
async fn sandboxes_end_themselves_if_no_gateway_comes_and_their_turns_do_not_run_for_ever() {
    let (mut gateway, mut client, session) =
        session("lifecycle.orphan_timeout = '2s'\nagents.scripted.warm = 1").await;
    let (bystander, ..) = crate::support::session("").await;
    client.start_prompt(&session, "remember blue\nspawn rest\nhang").await;
    eventually("a spare agent and the child run", async || gateway.processes().len() == 5).await;
    gateway.end(Signal::KILL);
    eventually("every process is gone", async || gateway.processes().is_empty()).await;

    gateway.configure("lifecycle.orphan_timeout = '2s'");
    gateway.restart(Signal::KILL).await;
    let (mut client, _) = reload(&gateway, &session).await;
    let end = client.notifications("_acpgate/state").remove(0);
    assert_eq!(
        end["error"]["message"],
        "the gateway was restarted, and the agent's sandbox has stopped"
    );
    client.inbox.clear();
    assert_eq!(client.run(&session, "recall").await, "blue\n");
    assert_eq!((gateway.folders().len(), bystander.processes().len()), (1, 2));
}

#[tokio::test]
async fn sigint_ends_the_turns_and_leaves_no_sandbox() {
    let (mut gateway, mut client, session) = session("agents.scripted.warm = 1").await;
    let turn = client.start_prompt(&session, "remember blue\nsay noted\nhang").await;
    client.until_said("noted").await;
    assert!(gateway.end(Signal::INT).success());
    assert_has(client.finish(turn).await.unwrap_err(), "stopped with the gateway");
    assert_eq!(
        (gateway.processes().len(), gateway.sandboxes().len(), gateway.folders().len()),
        (0, 0, 1)
    );

    gateway.restart(Signal::INT).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

/// The real shim is stopped, and the test says hello in its place, with a version that never was.
#[tokio::test]
async fn a_shim_of_another_version_puts_its_session_to_sleep_and_that_is_said() {
    let (mut gateway, mut client, session) = session("").await;
    client.run(&session, "remember blue").await;
    gateway.end(Signal::TERM);
    let (shim, _) = gateway.processes().into_iter().find(|(_, name)| name == "shim").unwrap();
    kill_process(Pid::from_raw(shim as i32).unwrap(), Signal::STOP).unwrap();

    gateway.restart(Signal::TERM).await;
    let folder =
        std::fs::File::open(gateway.path("data/links").join(&gateway.sandboxes()[0])).unwrap();
    let socket = format!("/proc/self/fd/{}/gateway.sock", folder.as_raw_fd());
    let hello = [&b"H"[..], &8u32.to_le_bytes(), &0u64.to_le_bytes()].concat();
    eventually("the gateway listens", async || {
        std::os::unix::net::UnixStream::connect(&socket)
            .and_then(|mut link| link.write_all(&hello))
            .is_ok()
    })
    .await;
    until_asleep(&gateway).await;

    let (mut client, state) = reload(&gateway, &session).await;
    assert_eq!(state, "asleep");
    assert_has(
        client.said().concat(),
        "put to sleep: the gateway was restarted, and this version of acpgate cannot speak to",
    );
    assert_eq!(client.run(&session, "recall").await, "blue\n");
}

#[tokio::test]
async fn a_session_whose_key_is_lost_says_so_and_can_be_deleted() {
    let (mut gateway, _, session) = session("").await;
    std::fs::remove_file(gateway.path("data/store.key")).unwrap();
    gateway.restart(Signal::INT).await;
    let mut client = Client::connect(&gateway.endpoint("scripted"), WebSocket).await;
    for _ in 0..2 {
        assert_has(client.load(&session).await.unwrap_err(), "cannot be decrypted");
    }
    client.call_on("session/delete", &session).await.unwrap();
    assert_eq!(client.list().await, Vec::<Value>::new());
}
