//! What `run` prints: the agent's words on stdout, and what it does on stderr. Every text that comes
//! from the gateway passes through [`crate::terminal`].

use std::collections::HashMap;
use std::io::{self, BufWriter, Stdout, Write};
use std::time::Duration;

use serde_json::{Map, Value, json};
use similar::TextDiff;

use crate::client::folder::Report;
use crate::terminal::{inert, inert_json, inert_line};

/// Past this many open tool calls, an agent is taken not to end them.
const MAX_CALLS: usize = 1024;

pub(super) struct Screen {
    is_json: bool,
    out: BufWriter<Stdout>,
    /// The agent's last words did not end their line.
    is_mid_line: bool,
    /// The open tool calls, with all their updates laid over each other.
    calls: HashMap<String, Map<String, Value>>,
    /// The lines of the plan, as it was last shown.
    plan: Vec<String>,
}

impl Screen {
    pub(super) fn new(is_json: bool) -> Self {
        Self {
            is_json,
            out: BufWriter::new(io::stdout()),
            is_mid_line: false,
            calls: HashMap::new(),
            plan: Vec::new(),
        }
    }

    pub(super) fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }

    pub(super) fn begin(&mut self, session: &str) -> io::Result<()> {
        self.show(
            json!({ "type": "session", "sessionId": session }),
            &[format!("Session {session}")],
        )
    }

    pub(super) fn synced(&mut self, report: &Report) -> io::Result<()> {
        self.show(report.to_json(), &report.lines())
    }

    pub(super) fn update(&mut self, update: &Value) -> io::Result<()> {
        let lines = match text(&update["sessionUpdate"]) {
            "agent_message_chunk" if !self.is_json => return self.say(&update["content"]),
            "tool_call" | "tool_call_update" => Vec::from_iter(self.follow_call(update)),
            "plan" => self.follow_plan(&update["entries"]),
            "notice" => vec![format!("! {}", text(&update["title"]))],
            _ => Vec::new(),
        };
        self.show(json!({ "type": "update", "update": update }), &lines)
    }

    /// Only a rejection needs explaining.
    pub(super) fn decision(&mut self, decision: &Value) -> io::Result<()> {
        let by = match text(&decision["by"]) {
            "rule" => format!("by the gateway's rule {}", decision["rule"]),
            "policy" => "by the gateway's policy".into(),
            "person" | "memory" => format!("by {}", text(&decision["subject"])),
            "timeout" => "since nobody answered".into(),
            "limit" => "since too many questions are open".into(),
            _ => "since it no longer matters".into(),
        };
        let line = (decision["approved"] == false)
            .then(|| format!("! Rejected {by}: {}", text(&decision["toolCall"]["title"])));
        self.show(json!({ "type": "decision", "decision": decision }), line.as_slice())
    }

    /// Shows all that the answer is about. With `is_asked`, it also shows the options.
    pub(super) fn question(&mut self, params: &Value, is_asked: bool) -> io::Result<()> {
        self.show(json!({ "type": "question", "question": params }), &[])?;
        if !is_asked {
            return Ok(());
        }
        let mut call =
            self.calls.get(text(&params["toolCall"]["toolCallId"])).cloned().unwrap_or_default();
        lay_over(&mut call, &params["toolCall"]);
        let call = Value::from(call);
        self.remark(&format!(
            "? {}",
            call["title"].as_str().unwrap_or("The agent asks for permission")
        ))?;
        for line in details(&call).lines() {
            self.remark(&format!("  | {}", line.replace('\t', "    ")))?;
        }
        for (number, option) in (1..).zip(params["options"].as_array().into_iter().flatten()) {
            self.remark(&format!(
                "  {number}. {} ({})",
                text(&option["name"]),
                text(&option["kind"]).replace('_', " ")
            ))?;
        }
        self.ask_again(false)
    }

    pub(super) fn ask_again(&mut self, is_another: bool) -> io::Result<()> {
        if is_another {
            self.remark("The question before was withdrawn. Please answer this one again.")?;
        }
        write!(io::stderr(), "Your choice (a number, y or n): ")
    }

    pub(super) fn end(&mut self, session: Option<&str>, response: &Value) -> io::Result<()> {
        let mut event = json!({ "type": "end", "sessionId": session });
        let line = match (&response["result"]["stopReason"], &response["error"]) {
            (reason, Value::Null) => {
                event["stopReason"] = reason.clone();
                (reason != "end_turn").then(|| format!("The turn ended: {}", text(reason)))
            }
            (_, error) => {
                event["error"] = error.clone();
                let message = text(&error["message"]).trim_start_matches("acpgate: ");
                self.end_line()?;
                writeln!(io::stderr(), "acpgate: {}", inert(message))?;
                None
            }
        };
        self.show(event, line.as_slice())?;
        self.end_line()
    }

    /// One line on stderr.
    pub(super) fn remark(&mut self, line: &str) -> io::Result<()> {
        self.end_line()?;
        writeln!(io::stderr(), "{}", inert_line(line))
    }

    fn show(&mut self, event: Value, lines: &[String]) -> io::Result<()> {
        if self.is_json {
            return writeln!(self.out, "{}", inert_json(&event));
        }
        lines.iter().try_for_each(|line| self.remark(line))
    }

    fn say(&mut self, content: &Value) -> io::Result<()> {
        let words = inert(
            &content["text"]
                .as_str()
                .map_or_else(|| format!("[{}]", text(&content["type"])), String::from),
        );
        self.is_mid_line = words.chars().last().map_or(self.is_mid_line, |last| last != '\n');
        self.out.write_all(words.as_bytes())
    }

    fn end_line(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_mid_line) {
            writeln!(self.out)?;
        }
        self.flush()
    }

    /// A call is shown when it gets a title or a new one, and when it fails.
    fn follow_call(&mut self, update: &Value) -> Option<String> {
        if self.calls.len() > MAX_CALLS {
            self.calls.clear();
        }
        let id = text(&update["toolCallId"]);
        let call = self.calls.entry(id.into()).or_default();
        let is_news = update["title"].is_string() && call.get("title") != Some(&update["title"]);
        lay_over(call, update);
        let title = call.get("title").map_or(id, text).to_owned();
        let status = text(&update["status"]);
        if matches!(status, "completed" | "failed") {
            self.calls.remove(id);
        }
        match status {
            "failed" => Some(format!("x {title}: failed")),
            _ => is_news.then(|| format!("> {title}")),
        }
    }

    /// An agent sends its whole plan each time. Only what has changed is shown.
    fn follow_plan(&mut self, entries: &Value) -> Vec<String> {
        let lines = entries.as_array().into_iter().flatten().map(|entry| {
            let mark = match text(&entry["status"]) {
                "completed" => 'x',
                "in_progress" => '>',
                _ => ' ',
            };
            format!("[{mark}] {}", text(&entry["content"]))
        });
        let before = std::mem::replace(&mut self.plan, lines.collect());
        let changed =
            self.plan.iter().enumerate().filter(|(at, line)| before.get(*at) != Some(line));
        changed.map(|(_, line)| line.clone()).collect()
    }
}

/// What a call would do: its command, its changes, or failing those its input.
fn details(call: &Value) -> String {
    let diffs = call["content"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|content| content["type"] == "diff");
    let diffs: String = diffs
        .map(|diff| {
            let lines = TextDiff::configure()
                .timeout(Duration::from_secs(1))
                .diff_lines(text(&diff["oldText"]), text(&diff["newText"]));
            format!("{}\n{}", text(&diff["path"]), lines.unified_diff())
        })
        .collect();
    match (&call["rawInput"], &call["rawInput"]["command"]) {
        (_, Value::String(command)) if *command == text(&call["title"]) => diffs,
        (_, Value::String(command)) => format!("{command}\n{diffs}"),
        (input @ Value::Object(_), command) if diffs.is_empty() || !command.is_null() => {
            format!("{input:#}\n{diffs}")
        }
        _ => diffs,
    }
}

fn lay_over(call: &mut Map<String, Value>, update: &Value) {
    let fields = update.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null());
    call.extend(fields.map(|(name, value)| (name.clone(), value.clone())));
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
