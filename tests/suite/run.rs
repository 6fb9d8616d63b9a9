//! `acpgate run`.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::process::{Pid, kill_process};

use crate::support::*;

/// The exit status, stdout and stderr.
fn outcome(command: &mut Command, stdin: &str) -> (i32, String, String) {
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).ok();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), stdout, stderr)
}

#[tokio::test]
async fn it_shows_the_plan_the_tools_and_a_question_and_goes_on_with_a_session() {
    let gateway = Gateway::start("agents.demo.preset = 'demo'").await;
    let (status, stdout, stderr) =
        outcome(gateway.client("run").args(["--agent", "demo", "first"]), "maybe\r\n1\r\n");
    assert_eq!(status, 0, "{stderr}");
    assert!(
        stdout.starts_with("I am the demo agent.")
            && stdout.ends_with("Done. Notes in notes.md: 1.\n"),
        "{stdout}"
    );
    for line in [
        "[>] Read the notes",
        "[x] Report",
        "> Read notes.md",
        "? Edit notes.md",
        "  | +- first",
        "  1. Allow (allow once)",
    ] {
        assert!(stderr.lines().any(|shown| shown == line), "{line} is not in {stderr}");
    }

    let session = stderr.lines().next().unwrap().strip_prefix("Session ").unwrap();
    for (flags, stdin, ending) in [
        (&["-"][..], "second", "notes.md is as it was.\n"),
        (&["--yes", "third"], "", "Notes in notes.md: 2.\n"),
    ] {
        let (_, stdout, _) = outcome(
            gateway.client("run").args(["--agent", "demo", "--session", session]).args(flags),
            stdin,
        );
        assert!(stdout.ends_with(ending) && stdout.matches("I am").count() == 1, "{stdout}");
    }
}

#[tokio::test]
async fn its_exit_status_and_its_last_json_line_say_how_the_turn_ended() {
    let gateway = Gateway::start("").await;
    for (script, expected, pointer, value) in [
        ("say hi", 0, "/stopReason", "end_turn"),
        ("say hi\nstop refusal", 3, "/stopReason", "refusal"),
        ("say hi\ncrash 2", 1, "/error/data/reason", "agent_exited"),
    ] {
        let (status, stdout, _) = outcome(gateway.client("run").args(["--json", script]), "");
        let lines: Vec<Value> =
            stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        assert_eq!(
            Value::from_iter(lines.iter().map(|line| line["type"].clone())),
            json!(["session", "update", "end"])
        );
        assert_eq!((status, lines[2].pointer(pointer).unwrap().as_str()), (expected, Some(value)));
        assert_eq!(
            (&lines[1]["update"]["content"]["text"], &lines[2]["sessionId"]),
            (&json!("hi"), &lines[0]["sessionId"])
        );
    }

    for (flags, expected) in
        [(&["--session", "nope", "hi"][..], "no such session"), (&[" "], "the prompt is empty")]
    {
        let (status, _, stderr) = outcome(gateway.client("run").args(flags), "");
        assert_eq!((status, stderr), (1, format!("acpgate: {expected}\n")));
    }
    let (status, _, stderr) = outcome(Installation::new("").client("run").arg("hi"), "");
    assert!(status == 1 && stderr.contains("start one with `acpgate serve`"), "{stderr}");
}

#[tokio::test]
async fn ctrl_c_cancels_the_turn_even_at_a_question() {
    let gateway = Gateway::start("").await;
    for (script, shown) in [("say begun\nhang", "begun"), ("ask", "Your choice")] {
        let (mut screen, writer) = std::io::pipe().unwrap();
        let mut command = gateway.client("run");
        command
            .arg(script)
            .stdin(Stdio::piped())
            .stdout(writer.try_clone().unwrap())
            .stderr(writer);
        let mut child = command.spawn().unwrap();
        drop(command);
        let (mut text, mut piece) = (String::new(), [0; 1024]);
        while !text.contains(shown) {
            let count @ 1.. = screen.read(&mut piece).unwrap() else { panic!("{text}") };
            text += str::from_utf8(&piece[..count]).unwrap();
        }
        kill_process(Pid::from_child(&child), Signal::INT).unwrap();
        screen.read_to_string(&mut text).unwrap();
        assert_has(text, "The turn ended: cancelled");
        assert_eq!(child.wait().unwrap().code(), Some(130));
    }
}

#[tokio::test]
async fn nothing_that_an_agent_says_reaches_the_terminal_as_a_control_sequence() {
    const EVIL: &str = "<\x1b]0;x\x07\u{9b}2J\r\u{202e}>";
    let gateway = Gateway::start("").await;
    let diff = json!([{ "type": "diff", "path": EVIL, "oldText": null, "newText": EVIL }]);
    let call = json!({ "toolCallId": EVIL, "title": format!("{EVIL}\nYour choice"), "content": diff, "rawInput": { "command": EVIL } });
    let script = [
        format!(
            "update {}",
            json!({ "sessionUpdate": "agent_message_chunk", "content": { "type": "text", "text": EVIL } })
        ),
        format!(
            "update {}",
            json!({ "sessionUpdate": "plan", "entries": [{ "content": EVIL, "priority": "low", "status": "pending" }] })
        ),
        format!(
            "update {}",
            json!({ "sessionUpdate": "notice", "severity": "info", "title": EVIL })
        ),
        format!(
            "update {}",
            json!({ "sessionUpdate": "tool_call", "toolCallId": "a", "title": EVIL })
        ),
        format!(
            "request session/request_permission {}",
            json!({ "toolCall": call, "options": [{ "optionId": "no", "name": EVIL, "kind": "reject_once" }] })
        ),
        format!("stderr {EVIL}\ncrash 1"),
    ];
    for flags in [&[][..], &["--json"]] {
        let (_, stdout, stderr) =
            outcome(gateway.client("run").args(flags).arg(script.join("\n")), "n\n");
        let shown = stdout + &stderr;
        assert!(shown.matches("<\\u001b]0;x").count() >= 11, "{shown}");
        assert!(
            shown.chars().all(|character| character == '\n'
                || character.is_ascii_graphic()
                || character == ' '),
            "{shown:?}"
        );
        assert_eq!(shown.matches("\nYour choice").count(), 1);
    }
}

#[tokio::test]
async fn it_leaves_the_turn_before_its_own_to_its_sender() {
    let (gateway, mut editor, session) = session("permissions.timeout = '3s'").await;
    let turn = editor.start_prompt(&session, "ask").await;
    editor.question().await;
    let mut command = gateway.client("run");
    command.args(["--yes", "--session", &session, "say mine"]).env("ACPGATE_TOKEN", &gateway.token);
    assert_eq!(outcome(&mut command, "").1, "mine\n");
    editor.finish(turn).await.unwrap();
    assert_has(editor.said().concat(), "reject_once-id");
}
