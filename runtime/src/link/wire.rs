//! The bytes of the link. The shim compiles this file too, so it uses only `std`.
//!
//! A frame is a tag, a little-endian `u32` length and a payload. The shim opens every stream with
//! [`Up::Hello`]. Its *output* is the frames for which [`Up::is_output`] holds, and an *offset*
//! counts their bytes, headers included.

// Each end encodes what the other decodes.
#![allow(dead_code)]

use std::time::Duration;

/// Changes whenever an old shim could not understand a new gateway.
pub(crate) const VERSION: u64 = 1;
pub(crate) const HEADER: usize = 5;
/// The most that the shim reads from a pipe at once.
pub(crate) const READ_SIZE: usize = 64 * 1024;

pub(crate) const SHIM_PATH: &str = "/.acpgate/shim";
/// Where a sandbox sees the folder of the gateway's socket.
pub(crate) const LINK_DIR: &str = "/.acpgate/link";
pub(crate) const SOCKET_NAME: &str = "gateway.sock";
/// The loopback port that the shim relays to the gateway. Development servers do not use it.
pub(crate) const EGRESS_PORT: u16 = 24817;

/// What a stream is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// Stdio and control. `inputs` is the number of the last input that the shim took, and `offset`
    /// is where the output that it still has begins.
    Control { inputs: u64, offset: u64 },
    /// One connection that the agent made to [`EGRESS_PORT`].
    Egress,
    /// It waits for an [`Order`]. The shim opens the next as soon as that comes.
    Standby,
    /// The shim speaks another version. Of its hello, only the version is sure to be readable.
    Foreign,
}

/// A frame from the shim.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Up<'a> {
    Hello {
        version: u64,
        purpose: Purpose,
    },
    /// `busy`: the sandbox did real work since the last one.
    Heartbeat {
        busy: bool,
    },
    /// Whole lines.
    Stdout(&'a [u8]),
    Stderr(&'a [u8]),
    /// A line passed [`Start::max_line`] and is being dropped.
    Oversize,
    /// The shim has the inputs up to this number.
    Took(u64),
    /// The kernel has killed a process here for lack of memory.
    OutOfMemory,
    /// The agent has ended, with this status from `waitpid`.
    Exited(i32),
    /// The agent could not be started, and why.
    Failed(&'a str),
    /// Answers [`Order::Dial`]. The rest of the stream is the port's.
    Connected,
}

/// A frame from the gateway, on a stream that stood by.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Order<'a> {
    /// Its output comes back, and then its status. It is killed if the stream closes before that.
    /// With `is_bare`, it gets none of the agent's variables.
    Run { command: Vec<&'a str>, is_bare: bool },
    /// For the command. An empty one is the end.
    Input(&'a [u8]),
    /// A port of the sandbox's loopback address.
    Dial(u16),
}

/// A frame from the gateway.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Down<'a> {
    /// Answers the first `Hello`.
    Start(Start<'a>),
    /// Answers a later `Hello`: send the output again from this offset.
    Resume { offset: u64, timing: Timing },
    /// One line for the agent, without its newline. Numbers start at 1.
    Input { number: u64, line: &'a [u8] },
    /// The output before this offset is stored.
    Ack(u64),
    /// End every process, then close the stream and dial again. The files stay within reach.
    Halt,
    /// End every process, then exit.
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Timing {
    pub(crate) heartbeat: Duration,
    pub(crate) orphan_timeout: Duration,
}

/// What the shim is to run.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Start<'a> {
    pub(crate) timing: Timing,
    pub(crate) max_line: usize,
    pub(crate) command: Vec<&'a str>,
    /// In the value of `PATH`, `$PATH` is the image's own.
    pub(crate) env: Vec<(&'a str, &'a str)>,
    /// Paths and their contents, written before the agent starts.
    pub(crate) files: Vec<(&'a str, &'a str)>,
    /// The same for symbolic links and their targets.
    pub(crate) links: Vec<(&'a str, &'a str)>,
}

/// The size of the frame that `bytes` begins with, once its header is there.
pub(crate) fn frame_size(bytes: &[u8]) -> Option<usize> {
    let [_, length @ ..] = *bytes.first_chunk::<HEADER>()?;
    Some(HEADER + u32::from_le_bytes(length) as usize)
}

impl<'a> Up<'a> {
    pub(crate) fn is_output(&self) -> bool {
        !matches!(self, Self::Hello { .. } | Self::Heartbeat { .. })
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Hello { version, purpose } => frame(out, b'H', |w| match purpose {
                Purpose::Control { inputs, offset } => {
                    w.number(version).number(0).number(inputs).number(offset)
                }
                Purpose::Foreign => w.number(version),
                Purpose::Egress => w.number(version).number(1),
                Purpose::Standby => w.number(version).number(2),
            }),
            Self::Heartbeat { busy } => frame(out, b'B', |w| w.number(busy.into())),
            Self::Took(inputs) => frame(out, b'T', |w| w.number(inputs)),
            Self::Stdout(lines) => frame(out, b'O', |w| w.rest(lines)),
            Self::Stderr(text) => frame(out, b'E', |w| w.rest(text)),
            Self::Oversize => frame(out, b'V', |w| w),
            Self::OutOfMemory => frame(out, b'M', |w| w),
            Self::Exited(status) => frame(out, b'X', |w| w.number(status as u64)),
            Self::Failed(why) => frame(out, b'F', |w| w.text(why)),
            Self::Connected => frame(out, b'C', |w| w),
        }
    }

    /// Reads one whole frame.
    pub(crate) fn decode(frame: &'a [u8]) -> Option<Self> {
        let mut r = Reader(frame.get(HEADER..)?);
        Some(match frame[0] {
            b'H' => {
                let version = r.number()?;
                let purpose = match r.number() {
                    _ if version != VERSION => Purpose::Foreign,
                    Some(0) => Purpose::Control { inputs: r.number()?, offset: r.number()? },
                    Some(1) => Purpose::Egress,
                    Some(2) => Purpose::Standby,
                    _ => return None,
                };
                Self::Hello { version, purpose }
            }
            b'B' => Self::Heartbeat { busy: r.number()? != 0 },
            b'T' => Self::Took(r.number()?),
            b'O' => Self::Stdout(r.0),
            b'E' => Self::Stderr(r.0),
            b'V' => Self::Oversize,
            b'M' => Self::OutOfMemory,
            b'X' => Self::Exited(r.number()? as i32),
            b'F' => Self::Failed(r.text()?),
            b'C' => Self::Connected,
            _ => return None,
        })
    }
}

impl<'a> Down<'a> {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Start(start) => frame(out, b's', |w| {
                w.timing(start.timing)
                    .number(start.max_line as u64)
                    .list(&start.command, |w, word| w.text(word))
                    .list(&start.env, |w, (name, value)| w.text(name).text(value))
                    .list(&start.files, |w, (path, text)| w.text(path).text(text))
                    .list(&start.links, |w, (path, target)| w.text(path).text(target))
            }),
            Self::Resume { offset, timing } => {
                frame(out, b'r', |w| w.number(*offset).timing(*timing))
            }
            Self::Input { number, line } => frame(out, b'i', |w| w.number(*number).rest(line)),
            Self::Ack(offset) => frame(out, b'a', |w| w.number(*offset)),
            Self::Halt => frame(out, b'h', |w| w),
            Self::Kill => frame(out, b'k', |w| w),
        }
    }

    /// Reads one whole frame.
    pub(crate) fn decode(frame: &'a [u8]) -> Option<Self> {
        let mut r = Reader(frame.get(HEADER..)?);
        Some(match frame[0] {
            b's' => Self::Start(Start {
                timing: r.timing()?,
                max_line: r.number()? as usize,
                command: r.list(Reader::text)?,
                env: r.list(|r| Some((r.text()?, r.text()?)))?,
                files: r.list(|r| Some((r.text()?, r.text()?)))?,
                links: r.list(|r| Some((r.text()?, r.text()?)))?,
            }),
            b'r' => Self::Resume { offset: r.number()?, timing: r.timing()? },
            b'i' => Self::Input { number: r.number()?, line: r.0 },
            b'a' => Self::Ack(r.number()?),
            b'h' => Self::Halt,
            b'k' => Self::Kill,
            _ => return None,
        })
    }
}

impl<'a> Order<'a> {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Run { command, is_bare } => frame(out, b'x', |w| {
                w.list(command, |w, word| w.text(word)).number((*is_bare).into())
            }),
            Self::Input(bytes) => frame(out, b'i', |w| w.rest(bytes)),
            Self::Dial(port) => frame(out, b'd', |w| w.number((*port).into())),
        }
    }

    /// Reads one whole frame.
    pub(crate) fn decode(frame: &'a [u8]) -> Option<Self> {
        let mut r = Reader(frame.get(HEADER..)?);
        Some(match frame[0] {
            b'x' => Self::Run { command: r.list(Reader::text)?, is_bare: r.number()? != 0 },
            b'i' => Self::Input(r.0),
            b'd' => Self::Dial(r.number()?.try_into().ok()?),
            _ => return None,
        })
    }
}

fn frame<'o>(out: &'o mut Vec<u8>, tag: u8, payload: impl FnOnce(Writer<'o>) -> Writer<'o>) {
    let start = out.len();
    out.extend([tag, 0, 0, 0, 0]);
    let Writer(out) = payload(Writer(out));
    let length = (out.len() - start - HEADER) as u32;
    out[start + 1..start + HEADER].copy_from_slice(&length.to_le_bytes());
}

struct Writer<'o>(&'o mut Vec<u8>);

impl Writer<'_> {
    fn rest(self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn number(self, number: u64) -> Self {
        self.rest(&number.to_le_bytes())
    }

    fn text(self, text: &str) -> Self {
        self.number(text.len() as u64).rest(text.as_bytes())
    }

    fn timing(self, timing: Timing) -> Self {
        self.number(timing.heartbeat.as_millis() as u64)
            .number(timing.orphan_timeout.as_millis() as u64)
    }

    fn list<T>(self, items: &[T], item: impl Fn(Self, &T) -> Self) -> Self {
        items.iter().fold(self.number(items.len() as u64), item)
    }
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn number(&mut self) -> Option<u64> {
        let (number, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(u64::from_le_bytes(*number))
    }

    fn text(&mut self) -> Option<&'a str> {
        let length = self.number()? as usize;
        str::from_utf8(self.0.split_off(..length)?).ok()
    }

    fn timing(&mut self) -> Option<Timing> {
        let mut time = || self.number().map(Duration::from_millis);
        Some(Timing { heartbeat: time()?, orphan_timeout: time()? })
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        (0..self.number()?).map(|_| item(self)).collect()
    }
}
