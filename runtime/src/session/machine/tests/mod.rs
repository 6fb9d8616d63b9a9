//! The machine on a virtual clock: its rules one by one, and random lives checked for invariants.

mod random;
mod rules;

use std::collections::HashMap;

use serde_json::Value;

use super::*;
use crate::journal::{Page, Sender};
use crate::session::Setup;

const SECOND: Duration = Duration::from_secs(1);

/// Stands where the driver does. Every step that passes through it is checked.
struct Rig {
    machine: Machine,
    now: Instant,
    tickets: u64,
    /// The requests that have been made, with their responses once they have come.
    responses: HashMap<Ticket, Option<Result<Value, Reason>>>,
    journal: Vec<(Kind, Value)>,
    pages: Vec<Page>,
    head: Head,
    /// The responses that the store has, by `turnId`.
    results: HashMap<Arc<str>, Vec<u8>>,
    /// Between `Acquire` and `Stop`.
    has_sandbox: bool,
    /// What the current agent has been sent.
    sent: Vec<Value>,
    /// The texts of the prompts that any agent has been sent.
    prompts_sent: Vec<Value>,
    /// The spell that the pool's cache holds, and the end of its reservation.
    idle: Option<(u64, Instant)>,
}

impl Rig {
    fn new() -> Self {
        let (now, spec) = (Instant::now(), AgentSpec::new("agent", "image", ["agent"]));
        let machine = Machine::new(
            SessionId::random(),
            spec.into(),
            Arc::default(),
            Memory::new(Setup::default()),
            Head::default(),
            now,
        );
        Self {
            machine,
            now,
            tickets: 0,
            responses: HashMap::new(),
            journal: Vec::new(),
            pages: Vec::new(),
            results: HashMap::new(),
            head: Head::default(),
            has_sandbox: false,
            sent: Vec::new(),
            prompts_sent: Vec::new(),
            idle: None,
        }
    }

    /// A session that has been created, and is idle.
    fn ready() -> Self {
        let mut rig = Self::new();
        let created = rig.request(Request::Create);
        rig.start_agent();
        assert!(rig.response(created).unwrap().is_ok());
        rig
    }

    fn handle(&mut self, event: Event) {
        self.machine.handle(event, self.now);
        let step = self.machine.take_step();
        for (turn_id, response) in step.results.into_iter().filter(|(_, result)| !result.may_retry)
        {
            assert_eq!(
                self.results.insert(turn_id, response.response),
                None,
                "a turn has one result"
            );
        }
        for action in step.actions {
            self.perform(action);
        }
        let state = self.machine.state();
        assert_eq!(
            self.has_sandbox,
            state != State::Asleep,
            "a sandbox is held exactly while the session is awake"
        );
        assert_eq!(self.idle.is_some(), state == State::Idle, "only an idle agent can be evicted");
        assert_eq!(self.head, self.machine.head());
    }

    fn perform(&mut self, action: Action) {
        match action {
            Action::Record(page) => self.store(page),
            Action::Open { ticket, result, .. } => self.settle(ticket, Ok(result)),
            Action::Respond(ticket, response) => self.settle(
                ticket,
                match response {
                    Response::Result(result) => Ok(result),
                    Response::Agent(frame) => frame.result().map_err(|_| Reason::Internal),
                    Response::Error(error) => Err(error.reason),
                },
            ),
            Action::Erase(tickets) => {
                tickets.into_iter().for_each(|ticket| self.settle(ticket, Ok(json!({}))))
            }
            Action::Send(line) => {
                assert!(self.has_sandbox);
                let message: Value = serde_json::from_slice(&line).unwrap();
                if message["method"] == "session/prompt" {
                    let text = &message["params"]["prompt"][0]["text"];
                    assert!(!self.prompts_sent.contains(text), "a prompt runs once");
                    let stored = self.head.open_turn.map(|turn| {
                        &self.journal[turn as usize - 1].1["request"]["params"]["prompt"][0]["text"]
                    });
                    assert_eq!(stored, Some(text), "a prompt is stored before it is sent");
                    self.prompts_sent.push(text.clone());
                }
                self.sent.push(message);
            }
            Action::Acquire => {
                assert!(
                    !std::mem::replace(&mut self.has_sandbox, true),
                    "a session has one sandbox"
                );
                self.sent.clear();
            }
            Action::Stop => {
                assert!(std::mem::take(&mut self.has_sandbox));
                self.idle = None;
            }
            Action::Idle { spell, reserved_until } => self.idle = Some((spell, reserved_until)),
            Action::Busy => self.idle = None,
            Action::Prepare(_) => unreachable!("these sessions have no wishes"),
        }
    }

    fn store(&mut self, page: Page) {
        let mut open_turn = self.head.open_turn;
        for entry in page.entries() {
            assert_eq!(entry.seq, self.journal.len() as u64 + 1, "the journal has no gap");
            let json: Value = serde_json::from_slice(entry.json).unwrap();
            match entry.kind {
                Kind::Prompt => {
                    assert_eq!(open_turn.replace(entry.seq), None, "turns do not overlap")
                }
                Kind::TurnEnd => assert_eq!(json["turn"].as_u64(), Some(open_turn.take().unwrap())),
                _ => {}
            }
            self.journal.push((entry.kind, json));
        }
        self.head = page.head;
        self.pages.push(page);
    }

    fn settle(&mut self, ticket: Ticket, outcome: Result<Value, Reason>) {
        let earlier =
            self.responses.get_mut(&ticket).expect("only a request is answered").replace(outcome);
        assert_eq!(earlier, None, "a request gets one response");
    }

    fn response(&self, ticket: Ticket) -> Option<Result<Value, Reason>> {
        self.responses[&ticket].clone()
    }

    fn request(&mut self, request: Request) -> Ticket {
        self.tickets += 1;
        let ticket = Ticket(self.tickets);
        self.responses.insert(ticket, None);
        self.handle(Event::Request(ticket, request));
        ticket
    }

    fn prompt(&mut self) -> Ticket {
        self.prompt_as(self.tickets).expect("the id is new")
    }

    /// Sends the prompt of that number, unless the store has its result.
    fn prompt_as(&mut self, number: u64) -> Option<Ticket> {
        let turn_id: Arc<str> = number.to_string().into();
        let params = json!({ "sessionId": "", "prompt": [{ "type": "text", "text": turn_id }] });
        let frame = frame(json!({ "id": 0, "method": "session/prompt", "params": params }));
        let is_new = !self.results.contains_key(&turn_id);
        is_new.then(|| {
            self.request(Request::Prompt {
                frame,
                sender: Sender { origin: 0, turn_id: Some(turn_id) },
                refusal: None,
            })
        })
    }

    fn load(&mut self, may_wake: bool) {
        self.request(Request::Attach { setup: None, replay: Replay::All, may_wake });
    }

    /// Replaces the machine with one that has only what was stored. Its clients' requests are lost.
    fn restore(&mut self, saved: &Checkpoint) {
        let old = &self.machine;
        let mut new = Machine::new(
            old.id,
            old.spec.clone(),
            old.limits.clone(),
            old.memory.clone(),
            self.head,
            self.now,
        );
        new.restore(saved);
        let is_needed =
            |page: &&Page| saved.next_needed(page.first).is_some_and(|seq| seq <= page.head.seq);
        self.pages.iter().filter(is_needed).for_each(|page| new.recall(saved, page));
        (self.has_sandbox, self.idle, self.machine) = (new.is_ready(), None, new);
        self.responses.retain(|_, response| response.is_some());
    }

    fn restart(&mut self, is_sandbox_alive: bool) {
        let saved = self.machine.checkpoint();
        self.restore(&saved);
        assert_eq!(self.machine.checkpoint(), saved, "a checkpoint restores whole");
        self.handle(match (self.has_sandbox, is_sandbox_alive) {
            (true, true) => Event::Adopted,
            (true, false) => Event::NotAdopted(Reason::AgentExited.because("it has stopped")),
            (false, _) => Event::Tick,
        });
    }

    fn agent_says(&mut self, message: Value) {
        self.handle(Event::Stdout(format!("{}\n", frame(message).text()).as_bytes()));
    }

    /// The agent answers the last request that it was sent.
    fn agent_answers(&mut self, result: Value) {
        let request = self
            .sent
            .iter()
            .rfind(|message| message["method"].is_string() && message["id"].is_u64());
        self.agent_says(json!({ "id": request.unwrap()["id"], "result": result }));
    }

    fn agent_asks(&mut self, id: u64) {
        let options = json!([{ "optionId": "yes", "name": "", "kind": "allow_once" }, { "optionId": "no", "name": "", "kind": "reject_once" }]);
        let params =
            json!({ "sessionId": "own", "toolCall": { "toolCallId": "call" }, "options": options });
        self.agent_says(
            json!({ "id": id, "method": "session/request_permission", "params": params }),
        );
    }

    fn agent_streams(&mut self) {
        let update = json!({ "sessionUpdate": "agent_message_chunk", "content": { "type": "text", "text": "word" } });
        self.agent_says(json!({ "method": "session/update", "params": { "sessionId": "own", "update": update } }));
    }

    fn person_picks(&mut self, question: u64, option: &str) {
        let frame = frame(
            json!({ "id": 0, "result": { "outcome": { "outcome": "selected", "optionId": option } } }),
        );
        self.handle(Event::Answer { question, frame, subject: "ann".into() });
    }

    fn acquired(&mut self) {
        self.handle(Event::Acquired {
            restore: Some(Method::Load),
            born: self.now,
            spent: Duration::ZERO,
        });
    }

    fn start_agent(&mut self) {
        self.acquired();
        self.agent_answers(json!({}));
        self.agent_answers(json!({ "sessionId": "own" }));
    }

    /// Moves the clock, firing each timer on time. The shim sends heartbeats if `is_alive`.
    fn pass_with(&mut self, time: Duration, is_alive: bool) {
        let end = self.now + time;
        while let Some(due) = self.machine.deadline().filter(|due| *due <= end) {
            self.now = self.now.max(due);
            if is_alive {
                self.handle(Event::Heartbeat { busy: false });
            }
            self.handle(Event::Tick);
        }
        self.now = end;
    }

    fn pass(&mut self, time: Duration) {
        self.pass_with(time, true);
    }
}

fn frame(mut message: Value) -> Frame {
    message["jsonrpc"] = "2.0".into();
    Frame::parse(message.to_string().as_bytes()).unwrap().into_owned()
}

fn stop_reason(reason: &str) -> Value {
    json!({ "stopReason": reason })
}
