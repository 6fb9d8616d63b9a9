//! The agent's process and its three pipes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStderr, ChildStdin, ChildStdout, Command, Stdio};

use crate::output::Output;
use crate::sys;
use crate::wire::{READ_SIZE, Start, Up};

#[derive(Default)]
pub(crate) struct Agent {
    /// Set while it runs.
    pub(crate) pid: Option<u32>,
    pub(crate) stdin: Option<ChildStdin>,
    pub(crate) stdout: Option<ChildStdout>,
    pub(crate) stderr: Option<ChildStderr>,
    max_line: usize,
    input: Vec<u8>,
    written: usize,
}

impl Agent {
    pub(crate) fn start(start: &Start, env: &[(String, String)]) -> Result<Self, String> {
        for (path, text) in &start.files {
            let mode = if text.starts_with("#!") { 0o755 } else { 0o644 };
            let write = || {
                File::options()
                    .write(true)
                    .create_new(true)
                    .mode(mode)
                    .open(path)?
                    .write_all(text.as_bytes())
            };
            replace(path, write)?;
        }
        for (path, target) in &start.links {
            replace(path, || symlink(target, path))?;
        }
        let (program, arguments) = start.command.split_first().ok_or("the command is empty")?;
        let mut child = Command::new(program)
            .args(arguments)
            .envs(env.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()
            .map_err(|e| format!("cannot run {program}: {e}"))?;
        Ok(Self {
            pid: Some(child.id()),
            stdin: child.stdin.take().inspect(sys::set_nonblocking),
            stdout: child.stdout.take().inspect(sys::set_nonblocking),
            stderr: child.stderr.take().inspect(sys::set_nonblocking),
            max_line: start.max_line,
            ..Self::default()
        })
    }

    /// Queues a line. Returns false if the agent has left too much unread.
    pub(crate) fn queue_input(&mut self, line: &[u8]) -> bool {
        self.input.extend_from_slice(line);
        self.input.push(b'\n');
        self.write_input();
        self.input.len() <= 4 * self.max_line
    }

    pub(crate) fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    pub(crate) fn write_input(&mut self) {
        match self.stdin.as_mut().map(|stdin| stdin.write(&self.input[self.written..])) {
            Some(Ok(count)) => self.written += count,
            Some(Err(e)) if is_transient(&e) => {}
            _ => self.written = self.input.len(),
        }
        if self.written == self.input.len() {
            self.input = Vec::new();
            self.written = 0;
        }
    }

    /// Returns whether there was anything to read.
    pub(crate) fn read_stdout(
        &mut self,
        buffer: &mut [u8; READ_SIZE],
        output: &mut Output,
    ) -> bool {
        let bytes = read(&mut self.stdout, buffer);
        output.push_stdout(bytes, self.max_line);
        !bytes.is_empty()
    }

    /// Returns whether there was anything to read.
    pub(crate) fn read_stderr(
        &mut self,
        buffer: &mut [u8; READ_SIZE],
        output: &mut Output,
    ) -> bool {
        let bytes = read(&mut self.stderr, buffer);
        if !bytes.is_empty() {
            output.push(&Up::Stderr(bytes));
        }
        !bytes.is_empty()
    }
}

/// The variables of the agent, and of the commands that run beside it.
pub(crate) fn environment(start: &Start) -> Vec<(String, String)> {
    let inherited = std::env::var("PATH").unwrap_or_default();
    let expand = |name, value: &str| {
        if name == "PATH" { value.replace("$PATH", &inherited) } else { value.into() }
    };
    start.env.iter().map(|&(name, value)| (name.into(), expand(name, value))).collect()
}

/// Reads what is there, and closes `source` at its end.
pub(crate) fn read<'b>(source: &mut Option<impl Read>, buffer: &'b mut [u8]) -> &'b [u8] {
    match source.as_mut().map(|source| source.read(buffer)) {
        Some(Ok(count)) if count > 0 => return &buffer[..count],
        Some(Err(e)) if is_transient(&e) => {}
        _ => *source = None,
    }
    &[]
}

pub(crate) fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

/// Replaces whatever an earlier agent left at `path`.
fn replace(path: &str, make: impl FnOnce() -> io::Result<()>) -> Result<(), String> {
    fs::remove_file(path).ok();
    let made = Path::new(path).parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make());
    made.map_err(|e| format!("cannot write {path}: {e}"))
}
