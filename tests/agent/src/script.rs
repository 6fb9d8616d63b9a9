//! The commands that a prompt can hold.

use std::io::{self, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use serde_json::{Value, json};

use crate::{SESSION, history, model, print_line, say, send, update};

/// A chunk's text: its number, and then this many bytes in all.
const CHUNK: usize = 200;

pub(crate) struct Turn {
    pub(crate) inbox: Receiver<Value>,
    pub(crate) received: Arc<Mutex<Value>>,
}

/// The stop reason of a turn that ends early.
type Stopped = &'static str;
/// The turn ends with an error instead.
pub(crate) const FAILED: Stopped = "failed";

impl Turn {
    pub(crate) fn obey(&self, line: &str) -> Result<(), Stopped> {
        let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
        let (first, second) = rest.split_once(' ').unwrap_or((rest, ""));
        match command {
            "say" => say(rest),
            "big" => say(&"x".repeat(number(rest) as usize)),
            "count" => say(&rest.len().to_string()),
            // `stream COUNT [MICROSECONDS]`: numbered chunks, flat out or paced.
            "stream" => {
                self.stream(number(first), Duration::from_micros(second.parse().unwrap_or(0)))?
            }
            "update" => update(parse(rest)),
            "send" => send(parse(&rest.replace("SESSION", SESSION))),
            "print" => print_line(format!("{}\n", rest.replace("\\n", "\n")).as_bytes()),
            "endless" => loop {
                print_line(&[b'x'; 4096]);
            },
            "stderr" => eprintln!("{rest}"),

            "sleep" => self.sleep(Duration::from_millis(number(rest)))?,
            // Like some real agents, it answers a cancel with `end_turn`.
            "wait" => self.sleep(Duration::MAX).map_err(|_| "end_turn")?,
            "hang" => thread::sleep(Duration::MAX),
            "crash" => std::process::exit(number(rest) as i32),
            // `await PATH`: until that file exists.
            "await" => {
                while fs::metadata(rest).is_err() {
                    self.sleep(Duration::from_millis(10))?;
                }
            }
            "stop" => return Err(rest.to_owned().leak()),
            "fail" => return Err(FAILED),
            "eat" => eat(rest),
            // `work ERRAND ARGUMENT`: a process that it waits for.
            "work" => drop(spawn(first, second).and_then(|mut child| child.wait())),
            // `spawn ERRAND [ARGUMENT]`: a process that outlives the turn.
            "spawn" => say(&outcome(spawn(first, second).map(|_| "spawned"))),

            "remember" => append(&history(), &format!("{rest}\n")).expect("home is writable"),
            "recall" => say(&fs::read_to_string(history()).unwrap_or_default()),
            "write" => say(&outcome(append(first, second).map(|()| "written"))),
            "fill" => say(&outcome(
                fs::write(first, vec![1; number(second) as usize]).map(|()| "written"),
            )),
            "read" => say(&outcome(fs::read_to_string(rest))),
            "list" => say(&outcome(list(rest))),
            "env" => say(&env::vars()
                .map(|(name, value)| format!("{name}={value}\n"))
                .collect::<String>()),
            "received" => say(&self.received.lock().expect("no panic")[rest].to_string()),
            // `sh COMMAND`: says what it printed, in an image that has a shell.
            "sh" => say(&outcome(
                Command::new("sh")
                    .args(["-c", &format!("({rest}) 2>&1")])
                    .output()
                    .map(|output| String::from_utf8_lossy(&output.stdout).into_owned()),
            )),
            // `http REQUEST`: sends it to `HTTP_PROXY`, with `|` for each line's end, and says the answer.
            "http" => say(&outcome(model::raw(&rest.replace('|', "\r\n")))),
            "connect" => say(&outcome(TcpStream::connect(rest).map(|_| "connected"))),
            // `model METHOD PATH BODY`: says the response as it arrives.
            "model" => model::call(first, second, say),
            // `time-model CALLS BYTES`: says the median microseconds to the first byte.
            "time-model" => say(&outcome(model::time(number(first), number(second) as usize))),
            // `background COMMAND`: runs it on a thread, and goes on.
            "background" => {
                let turn = Self { inbox: mpsc::sync_channel(0).1, received: self.received.clone() };
                let line = rest.to_owned();
                thread::spawn(move || turn.obey(&line));
            }

            // `request METHOD PARAMS`: says the response.
            "request" => {
                let mut params = parse(second);
                params["sessionId"] = SESSION.into();
                send(json!({ "id": "q", "method": first, "params": params }));
                self.hear()?;
            }
            // `question ID KIND,KIND`: asks for permission without waiting. `hear` says an answer.
            "question" => question(first, second),
            "hear" => self.hear()?,
            "ask" => {
                question("q", if rest.is_empty() { "allow_once,reject_once" } else { rest });
                self.hear()?;
            }
            _ => say(&format!("unknown command: {command}")),
        }
        Ok(())
    }

    fn stream(&self, count: u64, gap: Duration) -> Result<(), Stopped> {
        let start = Instant::now();
        let head = format!(
            r#"{{"jsonrpc":"2.0","method":"session/update","params":{{"sessionId":"{SESSION}","update":{{"sessionUpdate":"agent_message_chunk","content":{{"type":"text","text":""#
        );
        let prose = prose();
        let mut line = Vec::new();
        for index in 0..count {
            if !gap.is_zero() {
                self.sleep((gap * index as u32).saturating_sub(start.elapsed()))?;
            }
            let at = index as usize * CHUNK % (prose.len() - CHUNK);
            line.clear();
            writeln!(line, r#"{head}{index:09} {}"}}}}}}}}"#, &prose[at..at + CHUNK - 10])
                .expect("a vector takes any write");
            print_line(&line);
        }
        Ok(())
    }

    fn sleep(&self, time: Duration) -> Result<(), Stopped> {
        self.inbox.recv_timeout(time).map_or(Ok(()), |_| Err("cancelled"))
    }

    fn hear(&self) -> Result<(), Stopped> {
        let message = self
            .inbox
            .recv()
            .ok()
            .filter(|message| message["method"].is_null())
            .ok_or("cancelled")?;
        say(&message.to_string());
        Ok(())
    }
}

/// Random words, so that chunks compress no better than real text.
fn prose() -> String {
    let mut state = 1u64;
    let letters = std::iter::repeat_with(|| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        b"etaoinshrdlucmfwypvbgkeeta      "[(state >> 59) as usize] as char
    });
    letters.take(128 * 1024).collect()
}

fn question(id: &str, kinds: &str) {
    let options: Value = kinds
        .split(',')
        .map(|kind| json!({ "optionId": format!("{kind}-id"), "name": kind, "kind": kind }))
        .collect();
    let params = json!({ "sessionId": SESSION, "toolCall": { "toolCallId": id, "title": id }, "options": options });
    send(json!({ "id": id, "method": "session/request_permission", "params": params }));
}

fn eat(bytes: &str) {
    thread::sleep(Duration::from_millis(200));
    std::hint::black_box(vec![1u8; number(bytes) as usize]);
}

fn spawn(errand: &str, argument: &str) -> io::Result<Child> {
    Command::new(env::current_exe()?).args([errand, argument]).stdin(Stdio::piped()).spawn()
}

/// What a spawned process does: `burn MILLISECONDS` of CPU, `eat BYTES`, or `rest`.
pub(crate) fn run_errand(errand: &str, argument: Option<String>) {
    match errand {
        "burn" => {
            let until =
                Instant::now() + Duration::from_millis(number(&argument.unwrap_or_default()));
            while Instant::now() < until {}
            fs::write("burnt", "done").expect("the workspace is writable");
        }
        "eat" => eat(&argument.unwrap_or_default()),
        _ => thread::sleep(Duration::MAX),
    }
}

pub(crate) fn append(path: &str, text: &str) -> io::Result<()> {
    fs::File::options().create(true).append(true).open(path)?.write_all(text.as_bytes())
}

fn list(path: &str) -> io::Result<String> {
    let mut names = fs::read_dir(path)?
        .map(|entry| Ok(entry?.file_name().display().to_string()))
        .collect::<io::Result<Vec<_>>>()?;
    names.sort();
    Ok(names.join(" "))
}

fn outcome(result: io::Result<impl ToString>) -> String {
    result.map_or_else(|error| format!("error: {error}"), |text| text.to_string())
}

fn parse(json: &str) -> Value {
    serde_json::from_str(json).expect("the script holds JSON")
}

pub(crate) fn number(text: &str) -> u64 {
    text.parse().expect("the script holds a number")
}
