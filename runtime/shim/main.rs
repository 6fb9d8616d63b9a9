//! The shim: PID 1 of a sandbox. It starts the agent, reaps children, and carries stdio over the
//! link so that nothing is lost or repeated when the gateway goes away and comes back.
//!
//! It uses only `std`, so that one `rustc` call builds it into a static program for any image.

mod agent;
mod errand;
mod link;
mod output;
mod sys;
mod usage;
#[path = "../src/link/wire.rs"]
mod wire;

use std::io::{self, PipeReader, Read};
use std::net::{Ipv4Addr, TcpListener};
use std::ops::ControlFlow;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Command, ExitCode, Stdio};
use std::time::{Duration, Instant};

use agent::Agent;
use link::Link;
use output::Output;
use sys::Watch;
use wire::{Down, Purpose, READ_SIZE, Timing, Up};

const REDIAL: Duration = Duration::from_millis(100);
/// Inputs are confirmed with each heartbeat, and after this many.
const CONFIRM_EVERY: u64 = 32;
/// While output flows, how often to look for a kill that it may be about.
const KILL_CHECK: Duration = Duration::from_millis(100);
/// A sandbox is busy when it uses more than one part in this many of a core. Idle agents use 1 in 70.
const BUSY_SHARE: u32 = 10;

fn main() -> ExitCode {
    let result = match std::env::args().nth(1).as_deref() {
        // The gateway's probe runs the shim as its agent, to see a program start and end.
        Some("--exit") => Ok(()),
        Some(errand::FLAG) => errand::serve(),
        _ if process::id() != 1 => Err(io::Error::other("this program runs only as PID 1")),
        _ => Shim::new().map(Shim::run),
    };
    result.map_or_else(
        |error| {
            eprintln!("acpgate shim: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

struct Shim {
    signals: PipeReader,
    egress: TcpListener,
    link: Link,
    /// Waits for the gateway's next order.
    standby: Option<UnixStream>,
    env: Vec<(String, String)>,
    agent: Agent,
    output: Output,
    started: bool,
    /// The number of the last input taken.
    inputs: u64,
    confirmed: u64,
    timing: Timing,
    /// When the gateway was last known to be there.
    last_contact: Instant,
    last_beat: Instant,
    cpu_time: Duration,
    kills: usage::Kills,
    last_kill_check: Instant,
    /// The agent had closed its stdout at the last heartbeat.
    mute: bool,
}

impl Shim {
    fn new() -> io::Result<Self> {
        sys::forbid_tracing();
        let egress = TcpListener::bind((Ipv4Addr::LOCALHOST, wire::EGRESS_PORT))?;
        egress.set_nonblocking(true)?;
        Ok(Self {
            signals: sys::signals()?,
            egress,
            link: Link::default(),
            standby: None,
            env: Vec::new(),
            agent: Agent::default(),
            output: Output::default(),
            started: false,
            inputs: 0,
            confirmed: 0,
            // It holds until the gateway has sent its own.
            timing: Timing {
                heartbeat: Duration::from_secs(1),
                orphan_timeout: Duration::from_secs(60),
            },
            last_contact: Instant::now(),
            last_beat: Instant::now(),
            cpu_time: Duration::ZERO,
            kills: usage::Kills::open(),
            last_kill_check: Instant::now(),
            mute: false,
        })
    }

    fn run(mut self) {
        let mut buffer = Box::new([0; READ_SIZE]);
        while self.step(&mut buffer).is_continue() {}
        // The link closes only after this, which tells the gateway that every process is gone.
        sys::kill_all();
        sys::reap_all();
    }

    fn step(&mut self, buffer: &mut [u8; READ_SIZE]) -> ControlFlow<()> {
        let now = Instant::now();
        if now - self.last_beat >= self.timing.heartbeat {
            self.beat(now);
        }
        self.link.send(&mut self.output);

        let mut timeout = self.timing.heartbeat - (now - self.last_beat);
        if self.link.answered {
            self.last_contact = now;
        } else if now - self.last_contact >= self.timing.orphan_timeout {
            return ControlFlow::Break(());
        }
        if self.link.stream.is_none() {
            self.link = Link::connect(self.inputs, self.output.offset());
            timeout = timeout.min(REDIAL);
        } else if self.link.answered && self.standby.is_none() {
            self.standby = link::dial(Purpose::Standby).ok();
        }

        let (agent, link) = (&self.agent, self.link.stream.as_ref());
        let has_room = self.output.has_room();
        let [stdout, stderr, stdin, received, _, egress, order, signal] = sys::wait(
            [
                Watch::readable(agent.stdout.as_ref().filter(|_| has_room)),
                Watch::readable(agent.stderr.as_ref().filter(|_| has_room)),
                Watch::writable(agent.stdin.as_ref().filter(|_| agent.has_input())),
                Watch::readable(link),
                Watch::writable(link.filter(|_| self.link.has_unsent(&self.output))),
                Watch::readable(Some(&self.egress)),
                Watch::readable(self.standby.as_ref()),
                Watch::readable(Some(&self.signals)),
            ],
            timeout,
        );

        if stdout && self.last_kill_check.elapsed() >= KILL_CHECK {
            self.report_kills();
        }
        if stdout {
            self.agent.read_stdout(buffer, &mut self.output);
        }
        if stderr {
            self.agent.read_stderr(buffer, &mut self.output);
        }
        if stdin {
            self.agent.write_input();
        }
        if received {
            link::frames(&self.link.receive(buffer)).try_for_each(|frame| self.obey(frame))?;
        }
        if egress {
            // On failure the agent sees its connection close, which is all that can be said to it.
            self.egress.accept().and_then(|(stream, _)| link::relay(stream)).ok();
        }
        if let Some(stream) = self.standby.take_if(|_| order) {
            // On failure the gateway sees the stream close. The child is reaped like any orphan.
            let mut errand = Command::new(wire::SHIM_PATH);
            errand.arg(errand::FLAG).envs(self.env.iter().cloned()).stdin(OwnedFd::from(stream));
            errand.stderr(Stdio::null()).spawn().ok();
        }
        if signal {
            let count = self.signals.read(&mut buffer[..]).unwrap_or(0);
            if buffer[..count].contains(&sys::SIGTERM) {
                return ControlFlow::Break(());
            }
            self.reap(buffer);
        }
        ControlFlow::Continue(())
    }

    fn obey(&mut self, frame: &[u8]) -> ControlFlow<()> {
        match Down::decode(frame) {
            Some(Down::Start(start)) if !self.started => {
                (self.started, self.link.answered) = (true, true);
                self.timing = start.timing;
                self.env = agent::environment(&start);
                match Agent::start(&start, &self.env) {
                    Ok(agent) => self.agent = agent,
                    Err(why) => self.output.push(&Up::Failed(&why)),
                }
            }
            Some(Down::Resume { offset, timing }) => {
                (self.link.answered, self.timing) = (true, timing);
                self.output.rewind(offset);
            }
            Some(Down::Ack(offset)) => self.output.acknowledge(offset),
            Some(Down::Input { number, line }) if number > self.inputs => {
                self.inputs = number;
                self.confirm_inputs(CONFIRM_EVERY);
                if self.agent.pid.is_some() && !self.agent.queue_input(line) {
                    self.give_up("the agent does not read its input");
                }
            }
            Some(Down::Input { .. }) => {}
            Some(Down::Halt) => {
                sys::kill_all();
                sys::reap_all();
                (self.agent, self.link) = Default::default();
            }
            Some(Down::Kill | Down::Start(_)) | None => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn beat(&mut self, now: Instant) {
        let cpu_time = usage::cpu_time();
        let busy = cpu_time.saturating_sub(self.cpu_time) > (now - self.last_beat) / BUSY_SHARE;
        (self.cpu_time, self.last_beat) = (cpu_time, now);
        self.link.beat(busy, &self.output);
        self.confirm_inputs(1);
        self.report_kills();

        if self.mute && self.agent.pid.is_some() {
            self.give_up("the agent closed its output");
        }
        self.mute = self.agent.pid.is_some() && self.agent.stdout.is_none();
    }

    /// Lets the gateway drop the inputs that it keeps, if there are `enough` of them.
    fn confirm_inputs(&mut self, enough: u64) {
        if self.inputs - self.confirmed >= enough {
            self.confirmed = self.inputs;
            self.output.push(&Up::Took(self.inputs));
        }
    }

    fn report_kills(&mut self) {
        self.last_kill_check = Instant::now();
        if self.kills.have_grown() {
            self.output.push(&Up::OutOfMemory);
        }
    }

    fn give_up(&mut self, why: &str) {
        self.output.push(&Up::Stderr(format!("acpgate shim: {why}\n").as_bytes()));
        sys::kill_all();
    }

    fn reap(&mut self, buffer: &mut [u8; READ_SIZE]) {
        while let Some((pid, wait_status)) = sys::reap() {
            if self.agent.pid != Some(pid) {
                continue;
            }
            // With no writer left, the pipes hold no more than their capacity.
            sys::kill_all();
            sys::reap_all();
            self.report_kills();
            while self.agent.read_stdout(buffer, &mut self.output) {}
            self.output.finish_stdout();
            while self.agent.read_stderr(buffer, &mut self.output) {}
            self.output.push(&Up::Exited(wait_status));
            self.agent = Agent::default();
        }
    }
}
