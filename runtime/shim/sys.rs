//! The few system calls that `std` lacks. All of the project's unsafe code is here.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_short, c_ulong};
use std::io::{self, PipeReader};
use std::os::fd::{AsRawFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::Duration;

pub(crate) const SIGTERM: u8 = 15;
const SIGKILL: c_int = 9;
const SIGCHLD: u8 = 17;
const POLLIN: c_short = 1;
const POLLOUT: c_short = 4;
const POLLRDHUP: c_short = 0x2000;
const F_SETFL: c_int = 4;
const O_NONBLOCK: c_int = 0o4000;
const WNOHANG: c_int = 1;
const PR_SET_DUMPABLE: c_int = 4;

unsafe extern "C" {
    safe fn kill(pid: c_int, signal: c_int) -> c_int;
    safe fn signal(signal: c_int, handler: extern "C" fn(c_int)) -> usize;
    safe fn waitpid(pid: c_int, status: &mut c_int, options: c_int) -> c_int;
    fn write(fd: c_int, bytes: *const u8, count: usize) -> isize;
    fn poll(watches: *mut Watch, count: c_ulong, timeout_ms: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn prctl(option: c_int, ...) -> c_int;
}

/// A `pollfd`.
#[repr(C)]
pub(crate) struct Watch {
    fd: RawFd,
    events: c_short,
    ready: c_short,
}

impl Watch {
    pub(crate) fn readable(fd: Option<&impl AsRawFd>) -> Self {
        Self { fd: fd.map_or(-1, AsRawFd::as_raw_fd), events: POLLIN, ready: 0 }
    }

    /// The other end will send no more.
    pub(crate) fn closed(fd: Option<&impl AsRawFd>) -> Self {
        Self { events: POLLRDHUP, ..Self::readable(fd) }
    }

    pub(crate) fn writable(fd: Option<&impl AsRawFd>) -> Self {
        Self { events: POLLOUT, ..Self::readable(fd) }
    }
}

/// Waits until one of `watches` is ready, or has failed, and tells which.
pub(crate) fn wait<const N: usize>(mut watches: [Watch; N], timeout: Duration) -> [bool; N] {
    let timeout_ms = c_int::try_from(timeout.as_millis() + 1).unwrap_or(c_int::MAX);
    // SAFETY: the pointer and the count describe an array of `pollfd` that outlives the call.
    unsafe { poll(watches.as_mut_ptr(), N as c_ulong, timeout_ms) };
    watches.map(|watch| watch.ready != 0)
}

pub(crate) fn set_nonblocking(fd: &impl AsRawFd) {
    // SAFETY: F_SETFL takes one integer and touches no memory.
    unsafe { fcntl(fd.as_raw_fd(), F_SETFL, O_NONBLOCK) };
}

/// Keeps the agent, which has the same uid, out of this process's memory and descriptors.
pub(crate) fn forbid_tracing() {
    // SAFETY: PR_SET_DUMPABLE takes one integer and touches no memory.
    unsafe { prctl(PR_SET_DUMPABLE, 0 as c_ulong) };
}

/// A pipe that gets one byte, the signal's number, for each SIGCHLD and SIGTERM.
pub(crate) fn signals() -> io::Result<PipeReader> {
    static PIPE: AtomicI32 = AtomicI32::new(-1);
    extern "C" fn on_signal(number: c_int) {
        // SAFETY: the one byte outlives the call, and `write` may be called in a handler.
        unsafe { write(PIPE.load(Ordering::Relaxed), &(number as u8), 1) };
    }

    let (reader, writer) = io::pipe()?;
    set_nonblocking(&writer);
    PIPE.store(writer.into_raw_fd(), Ordering::Relaxed);
    signal(SIGCHLD.into(), on_signal);
    signal(SIGTERM.into(), on_signal);
    Ok(reader)
}

/// The pid and wait status of a child that has ended, if one has.
pub(crate) fn reap() -> Option<(u32, i32)> {
    let mut status = 0;
    let pid = waitpid(-1, &mut status, WNOHANG);
    (pid > 0).then_some((pid as u32, status))
}

/// Sends SIGKILL to every other process in the PID namespace.
pub(crate) fn kill_all() {
    kill(-1, SIGKILL);
}

pub(crate) fn kill_group(leader: u32) {
    kill(-(leader as c_int), SIGKILL);
}

/// Waits until no child is left.
pub(crate) fn reap_all() {
    while waitpid(-1, &mut 0, 0) > 0 {}
}
