//! The demo agent. It has no model: it copies each prompt into `notes.md`, and on the way shows
//! streaming, a plan, tool calls, a question and an edit.

use std::fs;
use std::io::{self, BufRead};
use std::path::Path;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde_json::{Value, json};

const SESSION: &str = "demo";
const NOTES: &str = "notes.md";
const WORD_EVERY: Duration = Duration::from_millis(15);
const PLAN: [&str; 3] = ["Read the notes", "Add the prompt to them", "Report"];

pub(crate) fn run() -> Result<()> {
    let (sender, inbox) = mpsc::sync_channel(16);
    std::thread::spawn(move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        lines
            .filter_map(|line| serde_json::from_str(&line).ok())
            .try_for_each(|message| sender.send(message))
    });

    let mut agent = Agent { inbox, turns: 0 };
    while let Ok(message) = agent.inbox.recv() {
        let result = match message["method"].as_str() {
            Some("initialize") => json!({
                "protocolVersion": 1,
                "agentCapabilities": { "loadSession": true },
                "agentInfo": { "name": "acpgate-demo", "version": env!("CARGO_PKG_VERSION") },
            }),
            Some("session/new") => json!({ "sessionId": SESSION }),
            // All that it remembers is in the notes.
            Some("session/load") => json!({}),
            Some("session/prompt") => match agent.turn(&text_of(&message["params"]["prompt"])) {
                Ok(()) => json!({ "stopReason": "end_turn" }),
                Err(Cancelled) => json!({ "stopReason": "cancelled" }),
            },
            _ => {
                refuse(&message);
                continue;
            }
        };
        send(json!({ "id": message["id"], "result": result }));
    }
    Ok(())
}

struct Agent {
    inbox: Receiver<Value>,
    turns: u64,
}

struct Cancelled;

impl Agent {
    fn turn(&mut self, prompt: &str) -> Result<(), Cancelled> {
        self.turns += 1;
        let path = Path::new(acpgate_runtime::WORKSPACE).join(NOTES);
        let [read, edit] =
            ["read", "edit"].map(|kind| format!("{kind}-{:08x}", rand::random::<u32>()));
        self.say(
            "I am the demo agent. I have no model, so I will just note down what you said.\n\n",
        )?;

        plan(0);
        let old = fs::read_to_string(&path).ok();
        update(json!({
            "sessionUpdate": "tool_call", "toolCallId": read, "title": format!("Read {NOTES}"), "kind": "read",
            "status": "completed", "locations": [{ "path": path }],
        }));

        plan(1);
        let new =
            format!("{}- {}\n", old.as_deref().unwrap_or_default(), prompt.replace('\n', " "));
        let mut call = json!({
            "toolCallId": edit, "title": format!("Edit {NOTES}"), "kind": "edit", "status": "pending",
            "locations": [{ "path": path }],
            "content": [{ "type": "diff", "path": path, "oldText": old, "newText": new }],
        });
        let question = json!({ "sessionId": SESSION, "toolCall": call, "options": [
            { "optionId": "yes", "name": "Allow", "kind": "allow_once" },
            { "optionId": "no", "name": "Reject", "kind": "reject_once" },
        ] });
        call["sessionUpdate"] = "tool_call".into();
        update(call);
        let (status, report) = match self.ask(question)?.then(|| fs::write(&path, &new)) {
            Some(Ok(())) => {
                ("completed", format!("Done. Notes in {NOTES}: {}.", new.lines().count()))
            }
            Some(Err(error)) => ("failed", format!("I could not write {NOTES}: {error}.")),
            None => ("failed", format!("The edit was rejected, so {NOTES} is as it was.")),
        };
        update(
            json!({ "sessionUpdate": "tool_call_update", "toolCallId": edit, "status": status }),
        );

        plan(2);
        self.say(&report)?;
        plan(PLAN.len());
        Ok(())
    }

    fn say(&self, text: &str) -> Result<(), Cancelled> {
        for word in text.split_inclusive(' ') {
            update(
                json!({ "sessionUpdate": "agent_message_chunk", "content": { "type": "text", "text": word } }),
            );
            let until = Instant::now() + WORD_EVERY;
            while self.listen(until.saturating_duration_since(Instant::now()))?.is_some() {}
        }
        Ok(())
    }

    /// Returns whether the answer was yes.
    fn ask(&self, question: Value) -> Result<bool, Cancelled> {
        send(
            json!({ "id": self.turns, "method": "session/request_permission", "params": question }),
        );
        loop {
            if let Some(answer) = self
                .listen(Duration::MAX)?
                .filter(|answer| answer["id"] == self.turns && answer["method"].is_null())
            {
                return Ok(answer["result"]["outcome"]["optionId"] == "yes");
            }
        }
    }

    /// Waits for a message during a turn.
    fn listen(&self, wait: Duration) -> Result<Option<Value>, Cancelled> {
        match self.inbox.recv_timeout(wait) {
            Ok(message) if message["method"] != "session/cancel" => {
                refuse(&message);
                Ok(Some(message))
            }
            Err(RecvTimeoutError::Timeout) => Ok(None),
            _ => Err(Cancelled),
        }
    }
}

fn text_of(prompt: &Value) -> String {
    prompt.as_array().into_iter().flatten().filter_map(|block| block["text"].as_str()).collect()
}

/// Shows the plan, with the steps before `current` done.
fn plan(current: usize) {
    let entries = PLAN.iter().enumerate().map(|(step, content)| {
        let status = match step.cmp(&current) {
            std::cmp::Ordering::Less => "completed",
            std::cmp::Ordering::Equal => "in_progress",
            std::cmp::Ordering::Greater => "pending",
        };
        json!({ "content": content, "priority": "medium", "status": status })
    });
    update(json!({ "sessionUpdate": "plan", "entries": entries.collect::<Value>() }));
}

fn update(update: Value) {
    send(
        json!({ "method": "session/update", "params": { "sessionId": SESSION, "update": update } }),
    );
}

/// Answers `message` with an error, if it is a request.
fn refuse(message: &Value) {
    if !message["id"].is_null() && !message["method"].is_null() {
        send(
            json!({ "id": message["id"], "error": agent_client_protocol::Error::method_not_found() }),
        );
    }
}

fn send(mut message: Value) {
    message["jsonrpc"] = "2.0".into();
    println!("{message}");
}
