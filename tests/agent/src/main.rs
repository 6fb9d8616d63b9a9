//! An ACP agent that does what its prompt says, one command to a line. See `script` for them.
//!
//! Its environment sets how it starts: `START_MS` delays it, `LARGEST_MODEL` names a model, and `QUIRK` is one of `no-load`,
//! `fail-load`, `crash-load`, `resume-only`, `login`, `hang-new`, `early`, `noisy`, `eager`,
//! `lax` (it has settings under which an agent would not ask) and `stubborn` (it keeps its mode).

mod model;
mod script;
mod server;

use std::io::{self, BufRead, Write};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{env, fs, thread};

use serde_json::{Value, json};

/// The agent's own id for its session. No client should ever see it.
const SESSION: &str = "agents-own-id";

fn main() {
    let mut arguments = env::args().skip(1);
    let (errand, argument) = (arguments.next(), arguments.next());
    thread::sleep(Duration::from_millis(env::var("START_MS").map_or(0, |ms| script::number(&ms))));
    match (errand.as_deref(), argument) {
        (Some("serve"), Some(port)) => {
            return server::serve(script::number(&port) as u16).expect("it serves");
        }
        (Some(errand), argument) => return script::run_errand(errand, argument),
        (None, _) => {}
    }

    let mut agent = Agent { quirk: env::var("QUIRK").unwrap_or_default(), ..Agent::default() };
    if agent.quirk == "noisy" {
        print_line(b"A banner\n");
    }
    if agent.quirk == "eager" {
        model::call("POST", "/v1/messages {}", |text| drop(script::append("answer", text)));
    }
    for line in io::stdin().lock().lines().map_while(Result::ok) {
        agent.receive(serde_json::from_str(&line).expect("the gateway sends whole messages"));
    }
}

#[derive(Default)]
struct Agent {
    quirk: String,
    /// The latest parameters of each method. Like some real agents, it keeps no mode over a restart.
    received: Arc<Mutex<Value>>,
    /// Takes cancels and answers to the current turn.
    turn: Option<SyncSender<Value>>,
}

impl Agent {
    fn receive(&mut self, message: Value) {
        let (id, params) = (&message["id"], &message["params"]);
        let method = message["method"].as_str().unwrap_or_default();
        if method != "session/prompt" || !params["prompt"][1].is_null() {
            self.received.lock().expect("no panic")[method] = params.clone();
        }
        let outcome = match (method, self.quirk.as_str()) {
            ("initialize", quirk) => Ok(json!({
                "protocolVersion": 1,
                "agentInfo": { "name": "scripted", "version": "1" },
                "authMethods": [{ "id": "login", "name": "Log in" }],
                "agentCapabilities": {
                    "loadSession": !matches!(quirk, "no-load" | "resume-only"),
                    "promptCapabilities": { "image": true },
                    "sessionCapabilities": { "fork": {}, "resume": (quirk == "resume-only").then(|| json!({})) },
                },
            })),
            ("session/new", "login") => Err((-32000, "Authentication required")),
            ("session/new", "hang-new") | ("_never", _) => return,
            ("session/new", quirk) => {
                if quirk == "early" {
                    update(
                        json!({ "sessionUpdate": "available_commands_update", "availableCommands": [] }),
                    );
                }
                if quirk == "noisy" {
                    eprint!("{}", "starting\n".repeat(100_000));
                }
                fs::remove_file(history()).ok();
                let mut result = self.settings("model", "small");
                result["sessionId"] = SESSION.into();
                Ok(result)
            }
            _ if !params["sessionId"].is_null() && params["sessionId"] != SESSION => {
                Err((-32002, "not my session"))
            }
            ("session/load", "crash-load") => std::process::exit(3),
            ("session/load", "fail-load") => Err((-32603, "the session file is damaged")),
            ("session/load", _) => {
                fs::read_to_string(history())
                    .unwrap_or_default()
                    .lines()
                    .for_each(|line| say(&format!("replayed {line}")));
                Ok(self.settings("model", "small"))
            }
            ("session/resume", _) => Ok(self.settings("model", "small")),
            ("session/set_mode", "stubborn") => Err((-32603, "no")),
            ("session/set_mode", _) => Ok(json!({})),
            ("session/set_config_option", _) if params["value"] == "huge" => {
                Err((-32602, "no such model"))
            }
            ("session/set_config_option", _) => {
                let [id, value] =
                    ["configId", "value"].map(|key| params[key].as_str().unwrap_or_default());
                Ok(json!({ "configOptions": self.settings(id, value)["configOptions"] }))
            }
            ("session/prompt", _) if params["prompt"][0]["text"] == "" => {
                Ok(json!({ "stopReason": "end_turn" }))
            }
            ("session/prompt", _) => {
                return self.begin_turn(
                    id.clone(),
                    params["prompt"][0]["text"].as_str().unwrap_or_default().into(),
                );
            }
            ("_echo", _) => Ok(json!({ "extra": params["extra"] })),
            ("$/cancel_request", _) => {
                return send(
                    json!({ "id": params["requestId"], "error": { "code": -32800, "message": "withdrawn" } }),
                );
            }
            ("session/cancel" | "", _) => {
                return drop(self.turn.as_ref().map(|turn| turn.try_send(message)));
            }
            _ if id.is_null() => return,
            _ => Err((-32601, "Method not found")),
        };
        send(match outcome {
            Ok(result) => json!({ "id": id, "result": result }),
            Err((code, message)) => {
                json!({ "id": id, "error": { "code": code, "message": message } })
            }
        });
    }

    /// The defaults, except for one option.
    fn settings(&self, changed: &str, value: &str) -> Value {
        let choices = |key: &str, names: &[&str]| {
            Value::from_iter(names.iter().map(|name| json!({ key: name, "name": name })))
        };
        let option = |id: &str, category: Option<&str>, values: &[&str]| {
            json!({
                "id": id, "name": id, "category": category, "type": "select",
                "currentValue": if id == changed { value } else { values[0] }, "options": choices("value", values),
            })
        };
        let largest = env::var("LARGEST_MODEL").unwrap_or("large".into());
        let (mut modes, mut options) =
            (vec!["code", "plan"], vec![option("model", Some("model"), &["small", &largest])]);
        if self.quirk == "lax" {
            modes.push("yolo");
            options.extend([
                option("mode", Some("mode"), &modes),
                option("approvals", None, &["always", "never"]),
            ]);
        }
        json!({ "modes": { "currentModeId": "code", "availableModes": choices("id", &modes) }, "configOptions": options })
    }

    fn begin_turn(&mut self, id: Value, prompt: String) {
        let (sender, inbox) = mpsc::sync_channel(256);
        self.turn = Some(sender);
        let turn = script::Turn { inbox, received: self.received.clone() };
        thread::spawn(move || {
            send(match prompt.lines().try_for_each(|line| turn.obey(line)).err() {
                Some(script::FAILED) => {
                    json!({ "id": id, "error": { "code": -32603, "message": "it failed" } })
                }
                stopped => {
                    json!({ "id": id, "result": { "stopReason": stopped.unwrap_or("end_turn") } })
                }
            });
        });
    }
}

/// Where it keeps what it is told to remember.
fn history() -> String {
    format!("{}/history", env::var("HOME").unwrap_or_default())
}

fn say(text: &str) {
    update(
        json!({ "sessionUpdate": "agent_message_chunk", "content": { "type": "text", "text": text } }),
    );
}

fn update(update: Value) {
    send(
        json!({ "method": "session/update", "params": { "sessionId": SESSION, "update": update } }),
    );
}

fn send(mut message: Value) {
    message["jsonrpc"] = "2.0".into();
    print_line(format!("{message}\n").as_bytes());
}

/// One write for each line, as real agents do.
fn print_line(line: &[u8]) {
    if io::stdout().write_all(line).is_err() {
        std::process::exit(0);
    }
}
