//! A tenant's quotas. Each refusal says when to try again.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use chrono::{DateTime, Datelike, Days, Months, NaiveDate, NaiveTime, Utc};
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::{Role, Tenant};
use crate::cluster::Cluster;
use crate::ledger;
use crate::{Error, Reason, Result};

/// When to try again if a place is soon given up, and if someone has to delete something first.
const SOON: Duration = Duration::from_secs(2);
const LATER: Duration = Duration::from_secs(60);

/// How many of something a tenant has.
pub(crate) struct Gauge {
    count: AtomicUsize,
    /// On the other nodes of a cluster.
    pub(super) elsewhere: AtomicUsize,
    pub(crate) freed: Notify,
}

/// One of them, given back on drop.
pub(crate) struct Place(Arc<Gauge>);

impl Gauge {
    pub(super) fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { count: count.into(), elsewhere: 0.into(), freed: Notify::new() })
    }

    pub(crate) fn take(self: &Arc<Self>, limit: Option<usize>) -> Option<Place> {
        let elsewhere = self.elsewhere.load(Ordering::Relaxed);
        let grow = |count| limit.is_none_or(|limit| count + elsewhere < limit).then_some(count + 1);
        self.count
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, grow)
            .ok()
            .map(|_| Place(self.clone()))
    }

    pub(super) fn own(&self) -> usize {
        self.count.load(Ordering::Relaxed)
    }

    pub(crate) fn set(&self, count: usize) {
        self.count.store(count, Ordering::Relaxed);
    }

    /// Gives back a place that was kept.
    pub(crate) fn release(&self) {
        self.count
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |count| count.checked_sub(1))
            .ok();
        self.freed.notify_waiters();
    }
}

impl Place {
    /// Stays counted until [`Gauge::release`].
    pub(crate) fn keep(self) {
        self.0.count.fetch_add(1, Ordering::Relaxed);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.release();
    }
}

pub(super) struct Rate {
    pub(super) per_minute: NonZeroU32,
    limiter: DefaultDirectRateLimiter,
    pub(super) taken: AtomicU64,
    /// What other nodes have taken, and this one has yet to count.
    debt: Mutex<u64>,
}

impl Rate {
    pub(super) fn new(per_minute: NonZeroU32) -> Self {
        Self {
            per_minute,
            limiter: RateLimiter::direct(Quota::per_minute(per_minute)),
            taken: 0.into(),
            debt: 0.into(),
        }
    }

    pub(super) fn owe(&self, more: u64) {
        let mut debt = self.debt.lock();
        *debt = (*debt + more).min(self.per_minute.get().into());
        while *debt > 0 && self.limiter.check().is_ok() {
            *debt -= 1;
        }
    }

    fn take(&self, what: &str) -> Result<()> {
        self.owe(0);
        self.limiter.check().map(|()| _ = self.taken.fetch_add(1, Ordering::Relaxed)).map_err(
            |until| {
                let wait =
                    until.wait_time_from(self.limiter.clock().now()) + Duration::from_millis(1);
                exceeded(format_args!("{} {what} a minute", self.per_minute), wait)
            },
        )
    }
}

/// A stretch of the calendar, in UTC.
#[derive(Clone, Copy)]
pub(super) enum Period {
    Day,
    Month,
}

impl Period {
    fn name(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }

    /// The first day of the one that `now` lies in, and the time to its end.
    fn around(self, now: DateTime<Utc>) -> (u64, Duration) {
        let today = now.date_naive();
        let first_of_month = today - Days::new(today.day0().into());
        let (first, next) = match self {
            Self::Day => (today, today + Days::new(1)),
            Self::Month => (first_of_month, first_of_month + Months::new(1)),
        };
        let midnight = |date: NaiveDate| date.and_time(NaiveTime::MIN).and_utc();
        (
            ledger::day_of(midnight(first).timestamp_millis() as u64),
            (midnight(next) - now).to_std().unwrap_or_default(),
        )
    }
}

/// The model tokens of each day of this month.
pub(super) struct Spending(Vec<(u64, u64)>);

impl Spending {
    pub(super) fn new(by_day: Vec<(u64, u64)>) -> Self {
        Self(by_day)
    }

    pub(super) fn first_day() -> u64 {
        Period::Month.around(Utc::now()).0
    }

    /// What this node has spent may not be stored yet.
    pub(super) fn catch_up(&mut self, stored: &[(u64, u64)]) {
        for &(day, tokens) in stored {
            match self.0.iter_mut().find(|(same, _)| *same == day) {
                Some((_, spent)) => *spent = tokens.max(*spent),
                None => self.0.push((day, tokens)),
            }
        }
    }

    fn since(&self, first: u64) -> u64 {
        self.0.iter().filter(|(day, _)| *day >= first).map(|(_, tokens)| tokens).sum()
    }
}

impl Tenant {
    pub(crate) fn admit_request(&self, role: Role) -> Result<()> {
        let terms = self.terms.load();
        let rate = if role == Role::default() { &terms.requests } else { &terms.admin_requests };
        rate.as_ref().map_or(Ok(()), |rate| rate.take("requests"))
    }

    pub(crate) fn admit_prompt(&self, agent: &str) -> Result<()> {
        self.check_work(agent)?;
        self.terms.load().prompts.as_ref().map_or(Ok(()), |rate| rate.take("prompts"))
    }

    pub(crate) fn admit_connection(&self) -> Result<Place> {
        let limit = self.terms.load().settings.max_connections;
        self.connections
            .take(limit)
            .ok_or_else(|| exceeded(format_args!("{} connections", limit.unwrap_or(0)), SOON))
    }

    pub(crate) fn admit_session(&self, agent: &str) -> Result<Place> {
        self.check_work(agent)?;
        let limit = self.terms.load().settings.max_sessions;
        self.stored.take(limit).ok_or_else(|| {
            exceeded(format_args!("{} stored sessions; delete one", limit.unwrap_or(0)), LATER)
        })
    }

    pub(crate) fn admit_agent(&self) -> Result<Place> {
        let limit = self.terms.load().settings.max_active_sessions;
        self.active.take(limit).ok_or_else(|| too_many_active(limit))
    }

    /// The same for a whole cluster, with `more` that it has not counted yet.
    pub(crate) async fn check_active(&self, cluster: &Cluster, more: usize) -> Result<()> {
        let limit = self.terms.load().settings.max_active_sessions;
        match limit {
            Some(most) if cluster.count_active(&self.name).await? + more > most => {
                Err(too_many_active(limit))
            }
            _ => Ok(()),
        }
    }

    fn check_work(&self, agent: &str) -> Result<()> {
        self.check_model(agent).and_then(|()| self.check_disk(0))
    }

    /// Whether that agent may call its model for this tenant.
    pub(crate) fn check_model(&self, agent: &str) -> Result<()> {
        let terms = self.terms.load();
        if terms.settings.suspended || !terms.allows(agent) {
            return Err(Reason::Forbidden.because("this tenant may no longer use this agent"));
        }
        terms.settings.token_budgets().try_for_each(|(period, budget)| {
            match period.around(Utc::now()) {
                (first, _) if self.spending.lock().since(first) < budget => Ok(()),
                (_, wait) => {
                    Err(exceeded(format_args!("{budget} model tokens a {}", period.name()), wait))
                }
            }
        })
    }

    /// Whether it would be within its quota with `more` bytes.
    pub(crate) fn check_disk(&self, more: u64) -> Result<()> {
        let limit = self
            .terms
            .load()
            .settings
            .max_disk
            .filter(|limit| self.disk.load(Ordering::Relaxed) + more > limit.as_u64());
        limit.map_or(Ok(()), |limit| {
            Err(exceeded(format_args!("{limit} of disk; delete a session"), LATER))
        })
    }

    pub(crate) fn spend(&self, day: u64, tokens: u64) {
        let Spending(days) = &mut *self.spending.lock();
        days.retain(|(old, _)| old + 31 > day);
        match days.iter_mut().find(|(same, _)| *same == day) {
            Some((_, spent)) => *spent += tokens,
            None => days.push((day, tokens)),
        }
    }

    /// How much it uses of what its quotas bound. `active` is a cluster's count.
    pub(crate) fn in_use(&self, active: Option<usize>) -> Value {
        let count = |gauge: &Gauge| gauge.own() + gauge.elsewhere.load(Ordering::Relaxed);
        let tokens = |period: Period| self.spending.lock().since(period.around(Utc::now()).0);
        json!({
            "activeSessions": active.unwrap_or_else(|| count(&self.active)),
            "sessions": count(&self.stored),
            "connections": count(&self.connections),
            "disk": self.disk.load(Ordering::Relaxed),
            "tokensToday": tokens(Period::Day),
            "tokensThisMonth": tokens(Period::Month),
        })
    }
}

fn too_many_active(limit: Option<usize>) -> Error {
    exceeded(format_args!("{} active sessions; close one", limit.unwrap_or(0)), SOON)
}

fn exceeded(quota: std::fmt::Arguments, wait: Duration) -> Error {
    Reason::QuotaExceeded.because(format!("this tenant may have {quota}")).retry_after(wait)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_begins_at_midnight_utc_and_on_the_first_of_the_month() {
        let now =
            NaiveDate::from_ymd_opt(2028, 2, 28).unwrap().and_hms_opt(23, 0, 0).unwrap().and_utc();
        let (today, hour) =
            (ledger::day_of(now.timestamp_millis() as u64), Duration::from_secs(3600));
        assert_eq!(Period::Day.around(now), (today, hour));
        assert_eq!(Period::Month.around(now), (today - 27, 25 * hour));
    }
}
