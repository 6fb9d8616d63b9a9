//! What the kernel tells about the sandbox's use of CPU and memory.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::Duration;

/// `/proc` counts CPU time in hundredths of a second on every architecture.
const TICK: Duration = Duration::from_millis(10);

/// The CPU time of all processes, including those that have ended and were waited for.
pub(crate) fn cpu_time() -> Duration {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let ticks: u32 = processes
        .filter(|entry| entry.file_name().as_encoded_bytes()[0].is_ascii_digit())
        .filter_map(|entry| fs::read(entry.path().join("stat")).ok())
        .filter_map(|stat| {
            // The name before these fields may hold anything, parentheses included.
            let fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
            let times = fields.split_whitespace().skip(11).take(4);
            times.map(|time| time.parse::<u32>().ok()).sum::<Option<u32>>()
        })
        .sum();
    TICK * ticks
}

/// The kernel's count of the processes that it has killed here for lack of memory.
pub(crate) struct Kills {
    /// Of cgroup v2 or v1, if the sandbox has either.
    file: Option<File>,
    seen: u64,
}

impl Kills {
    pub(crate) fn open() -> Self {
        let paths = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
        Self { file: paths.iter().find_map(|path| File::open(path).ok()), seen: 0 }
    }

    /// Whether there has been one since the last call.
    pub(crate) fn have_grown(&mut self) -> bool {
        let count = || {
            let mut bytes = [0; 256];
            let size = self.file.as_ref()?.read_at(&mut bytes, 0).ok()?;
            let mut lines = str::from_utf8(&bytes[..size]).ok()?.lines();
            lines.find_map(|line| line.strip_prefix("oom_kill "))?.parse().ok()
        };
        count().is_some_and(|count| count > std::mem::replace(&mut self.seen, count))
    }
}
