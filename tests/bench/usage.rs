//! CPU time and memory of processes, from `/proc`.

use std::fs;

pub(crate) fn cpu_micros(pids: &[u32]) -> f64 {
    let threads = pids
        .iter()
        .flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten());
    let nanos = threads.filter_map(|thread| {
        fs::read_to_string(thread.path().join("schedstat"))
            .ok()?
            .split(' ')
            .next()?
            .parse::<f64>()
            .ok()
    });
    nanos.sum::<f64>() / 1000.0
}

/// Shared pages count for their share.
pub(crate) fn pss_kib(pids: &[u32]) -> f64 {
    pids.iter().filter_map(|pid| field(*pid, "smaps_rollup", "Pss:")).sum()
}

pub(crate) fn rss_kib(pids: &[u32]) -> f64 {
    pids.iter().filter_map(|pid| field(*pid, "status", "VmRSS:")).sum()
}

/// The most that `rss_kib` has been.
pub(crate) fn peak_kib(pids: &[u32]) -> f64 {
    pids.iter().filter_map(|pid| field(*pid, "status", "VmHWM:")).sum()
}

pub(crate) fn children(parent: u32) -> Vec<u32> {
    let pids = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(|pid| field(*pid, "status", "PPid:") == Some(parent.into())).collect()
}

fn field(pid: u32, file: &str, name: &str) -> Option<f64> {
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
    text.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
}
