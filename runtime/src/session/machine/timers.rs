//! The one table of a session's timers. `idle_ttl` is not here: the pool's cache keeps that clock.

use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::time::Instant;

/// A moment that means the same to the next process: it is stored as a time of day.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(from = "SystemTime", into = "SystemTime")]
pub(super) struct Deadline(pub(super) Instant);

impl From<SystemTime> for Deadline {
    fn from(time: SystemTime) -> Self {
        Self(Instant::now() + time.duration_since(SystemTime::now()).unwrap_or_default())
    }
}

impl From<Deadline> for SystemTime {
    fn from(deadline: Deadline) -> Self {
        Self::now() + deadline.0.saturating_duration_since(Instant::now())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Timer {
    /// The agent has not set the session up within `start_timeout`.
    Start,
    /// The shim has been silent for `heartbeat_timeout`.
    Heartbeat,
    /// The turn has run for `turn_timeout`. It stands still while a question is open.
    Turn,
    /// The agent has not ended its turn within `cancel_grace` of a cancel.
    CancelGrace,
    /// The oldest open question has waited for the permission timeout.
    Question,
    /// The sandbox is `max_lifetime` old.
    Lifetime,
}

impl Timer {
    const ALL: [Self; 6] = [
        Self::Start,
        Self::Heartbeat,
        Self::Turn,
        Self::CancelGrace,
        Self::Question,
        Self::Lifetime,
    ];
}

#[derive(Debug, Default)]
pub(super) struct Timers([Option<Instant>; Timer::ALL.len()]);

impl Timers {
    pub(super) fn set(&mut self, timer: Timer, at: impl Into<Option<Instant>>) {
        self.0[timer as usize] = at.into();
    }

    pub(super) fn get(&self, timer: Timer) -> Option<Instant> {
        self.0[timer as usize]
    }

    /// Stops `timer`, and returns when it would have fired.
    pub(super) fn stop(&mut self, timer: Timer) -> Option<Instant> {
        self.0[timer as usize].take()
    }

    pub(super) fn next(&self) -> Option<Instant> {
        self.0.iter().flatten().min().copied()
    }

    /// Stops and returns the earliest timer that is due.
    pub(super) fn take_due(&mut self, now: Instant) -> Option<Timer> {
        let at = self.next().filter(|at| *at <= now)?;
        let timer = Timer::ALL.into_iter().find(|timer| self.0[*timer as usize] == Some(at))?;
        self.stop(timer);
        Some(timer)
    }
}
