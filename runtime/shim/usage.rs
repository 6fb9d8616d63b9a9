//! What the kernel tells about the sandbox's use of CPU and memory.

use std::fs;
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

/// Whether the kernel has killed a process here for lack of memory, by cgroup v2 or v1.
pub(crate) fn ran_out_of_memory() -> bool {
    ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"]
        .iter()
        .filter_map(|path| fs::read_to_string(path).ok())
        .any(|text| text.lines().any(|line| line.starts_with("oom_kill ") && line != "oom_kill 0"))
}
