//! The shim's end of the link: the control stream, and a relay for each egress connection.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;

use crate::agent::{is_transient, read};
use crate::output::Output;
use crate::wire::{self, Purpose, Up};

/// The control stream.
#[derive(Default)]
pub(crate) struct Link {
    /// Unset while the gateway is away.
    pub(crate) stream: Option<UnixStream>,
    /// The gateway has said where the output goes on.
    pub(crate) answered: bool,
    received: Vec<u8>,
    heartbeat: Vec<u8>,
}

impl Link {
    pub(crate) fn connect(inputs: u64, offset: u64) -> Self {
        let stream = dial(Purpose::Control { inputs, offset })
            .and_then(|stream| stream.set_nonblocking(true).map(|()| stream));
        Self { stream: stream.ok(), ..Self::default() }
    }

    /// Reads once, and returns the whole frames that have arrived.
    pub(crate) fn receive(&mut self, buffer: &mut [u8]) -> Vec<u8> {
        self.received.extend_from_slice(read(&mut self.stream, buffer));
        match frames(&self.received).map(<[u8]>::len).sum() {
            0 => Vec::new(),
            whole => {
                let rest = self.received.split_off(whole);
                std::mem::replace(&mut self.received, rest)
            }
        }
    }

    /// Queues a heartbeat, unless output is on its way and shows as much.
    pub(crate) fn beat(&mut self, busy: bool, output: &Output) {
        if self.answered && !self.has_unsent(output) {
            Up::Heartbeat { busy }.encode(&mut self.heartbeat);
        }
    }

    pub(crate) fn has_unsent(&self, output: &Output) -> bool {
        self.answered && !(self.heartbeat.is_empty() && output.unsent().is_empty())
    }

    pub(crate) fn send(&mut self, output: &mut Output) {
        if !self.answered {
            return;
        }
        let count = write(&mut self.stream, &self.heartbeat);
        self.heartbeat.drain(..count);
        if self.heartbeat.is_empty() {
            output.mark_sent(write(&mut self.stream, output.unsent()));
        }
    }
}

/// The whole frames at the start of `bytes`.
pub(crate) fn frames(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || bytes.split_off(..wire::frame_size(bytes)?))
}

/// Writes what fits, and closes `stream` if it has failed.
fn write(stream: &mut Option<UnixStream>, bytes: &[u8]) -> usize {
    match stream.as_mut().filter(|_| !bytes.is_empty()).map(|stream| stream.write(bytes)) {
        Some(Ok(count)) => return count,
        Some(Err(e)) if !is_transient(&e) => *stream = None,
        _ => {}
    }
    0
}

/// Joins `agent` to a new stream of the link, on threads of its own. They count against the
/// sandbox's limit on processes, and the gateway closes streams past its own.
pub(crate) fn relay(agent: TcpStream) -> io::Result<()> {
    thread::Builder::new().spawn(move || -> io::Result<()> {
        // A gateway that is restarting costs the agent none of its retries.
        let gateway = loop {
            match dial(Purpose::Egress) {
                Ok(gateway) => break gateway,
                Err(_) => thread::sleep(crate::REDIAL),
            }
        };
        join(&agent, &gateway)
    })?;
    Ok(())
}

/// Copies both ways until the gateway's side has ended.
pub(crate) fn join(inside: &TcpStream, gateway: &UnixStream) -> io::Result<()> {
    inside.set_nodelay(true)?;
    thread::scope(|scope| {
        thread::Builder::new().spawn_scoped(scope, || {
            io::copy(&mut &*inside, &mut &*gateway).ok();
            gateway.shutdown(Shutdown::Write)
        })?;
        io::copy(&mut &*gateway, &mut &*inside).ok();
        inside.shutdown(Shutdown::Both)
    })
}

pub(crate) fn dial(purpose: Purpose) -> io::Result<UnixStream> {
    let mut stream = UnixStream::connect(Path::new(wire::LINK_DIR).join(wire::SOCKET_NAME))?;
    let mut hello = Vec::new();
    Up::Hello { version: wire::VERSION, purpose }.encode(&mut hello);
    stream.write_all(&hello)?;
    Ok(stream)
}
