//! One order of the gateway's: a command to run, or a port to reach. Each has a process of its own,
//! whose stdin is its stream, so that nothing here can hold up PID 1.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{ChildStdin, Command, Stdio};
use std::thread;
use std::time::Duration;

use crate::agent::read;
use crate::sys::{self, Watch};
use crate::wire::{self, Order, READ_SIZE, Up};

pub(crate) const FLAG: &str = "--errand";
/// After the command's end, how often each pipe is still read. That empties the largest.
const LAST_READS: usize = 16;

pub(crate) fn serve() -> io::Result<()> {
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut frame = Vec::new();
    let served = match next_order(&stream, &mut frame)? {
        Order::Run { command, is_bare } => run(&stream, &command, is_bare),
        Order::Dial(port) => dial(&stream, port),
        Order::Input(_) => Err(io::Error::other("no command runs")),
    };
    served.or_else(|error| send(&stream, &Up::Failed(&error.to_string())))
}

fn dial(stream: &UnixStream, port: u16) -> io::Result<()> {
    // Servers that listen on `localhost` may take only one of its addresses.
    let server =
        TcpStream::connect(("127.0.0.1", port)).or_else(|_| TcpStream::connect(("::1", port)))?;
    send(stream, &Up::Connected)?;
    crate::link::join(&server, stream).ok();
    Ok(())
}

fn run(stream: &UnixStream, words: &[&str], is_bare: bool) -> io::Result<()> {
    let (program, arguments) =
        words.split_first().ok_or(io::Error::other("the command is empty"))?;
    let mut command = Command::new(program);
    command
        .args(arguments)
        .process_group(0)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    if is_bare {
        command.env_clear();
    }
    let mut child =
        command.spawn().map_err(|e| io::Error::other(format!("cannot run {program}: {e}")))?;
    let (group, orders, mut stdin) = (child.id(), stream.try_clone()?, child.stdin.take());
    let (mut stdout, mut stderr) = (child.stdout.take(), child.stderr.take());
    // Its input stays open if the stream closes, or it would take what has come for all of it.
    let _feeding =
        thread::Builder::new().spawn(move || feed(&orders, &mut stdin).map_err(|_| stdin))?;
    // This pipe closes with the command, whatever it has left running.
    let (ended, waiting) = io::pipe()?;
    let waiter = thread::Builder::new().spawn(move || (child.wait(), drop(waiting)).0)?;

    let (mut buffer, mut frames) = (vec![0; READ_SIZE], Vec::new());
    let mut pass = |timeout, ended: Option<&io::PipeReader>, to: Option<&UnixStream>| {
        let watches = [
            Watch::readable(stdout.as_ref()),
            Watch::readable(stderr.as_ref()),
            Watch::readable(ended),
            Watch::closed(to),
        ];
        let [has_stdout, has_stderr, has_ended, is_abandoned] = sys::wait(watches, timeout);
        if is_abandoned && !has_ended {
            sys::kill_group(group);
        }
        frames.clear();
        if has_stdout {
            Up::Stdout(read(&mut stdout, &mut buffer)).encode(&mut frames);
        }
        if has_stderr {
            Up::Stderr(read(&mut stderr, &mut buffer)).encode(&mut frames);
        }
        to.map(|mut stream| stream.write_all(&frames));
        Pass {
            has_ended,
            is_quiet: frames.is_empty(),
            is_closed: stdout.is_none() && stderr.is_none(),
        }
    };
    let forever = Duration::from_secs(3600);
    while !pass(forever, Some(&ended), Some(stream)).has_ended {}
    (0..LAST_READS)
        .map(|_| pass(Duration::ZERO, Some(&ended), Some(stream)))
        .find(|pass| pass.is_quiet);
    let status = waiter.join().map_err(|_| io::Error::other("its status is unknown"))??;
    send(stream, &Up::Exited(status.into_raw())).ok();
    // A server that it has left running must not die of a closed pipe.
    let mut last = pass(Duration::ZERO, Some(&ended), None);
    while !last.is_closed {
        last = pass(forever, None, None);
    }
    Ok(())
}

struct Pass {
    has_ended: bool,
    is_quiet: bool,
    is_closed: bool,
}

/// Returns when the stream closes.
fn feed(stream: &UnixStream, stdin: &mut Option<ChildStdin>) -> io::Result<()> {
    let mut frame = Vec::new();
    while let Order::Input(bytes) = next_order(stream, &mut frame)? {
        stdin.take_if(|stdin| bytes.is_empty() || stdin.write_all(bytes).is_err());
    }
    Ok(())
}

fn next_order<'f>(mut stream: &UnixStream, frame: &'f mut Vec<u8>) -> io::Result<Order<'f>> {
    frame.resize(wire::HEADER, 0);
    stream.read_exact(frame)?;
    frame.resize(wire::frame_size(frame).unwrap_or_default(), 0);
    stream.read_exact(&mut frame[wire::HEADER..])?;
    Order::decode(frame).ok_or(io::Error::other("the order is unknown"))
}

fn send(mut stream: &UnixStream, frame: &Up) -> io::Result<()> {
    let mut bytes = Vec::new();
    frame.encode(&mut bytes);
    stream.write_all(&bytes)
}
