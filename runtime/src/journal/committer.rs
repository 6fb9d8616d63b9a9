//! Group commit: one transaction serves every session that has something to store.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, timeout_at};

use crate::store::{Change, Store};
use crate::{Error, Result, SessionId};

/// How long streamed output may wait for company, while several sessions are streaming.
const GATHER: Duration = Duration::from_millis(4);
/// A change of this size is worth a transaction of its own.
const LARGE: usize = 32 * 1024;

pub(crate) struct Committer {
    store: Arc<dyn Store>,
    /// Each session waits for its commit, so this holds at most one change for each.
    queue: Mutex<Queue>,
    wake: Notify,
}

#[derive(Default)]
struct Queue {
    changes: Vec<Change>,
    waiters: Vec<oneshot::Sender<Result<()>>>,
    urgent: bool,
}

impl Committer {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, queue: Mutex::default(), wake: Notify::new() }
    }

    /// Returns once `change` is stored. `urgent` means that a request waits for it.
    pub(crate) async fn commit(&self, change: Change, urgent: bool) -> Result<()> {
        let (waiter, done) = oneshot::channel();
        let urgent = urgent || change.size() >= LARGE;
        let first = {
            let mut queue = self.queue.lock();
            queue.urgent |= urgent;
            queue.changes.push(change);
            queue.waiters.push(waiter);
            queue.changes.len() == 1
        };
        if first || urgent {
            self.wake.notify_one();
        }
        done.await.unwrap_or_else(|_| Err(Error::shutting_down()))
    }

    pub(crate) async fn run(&self) {
        // Who the last commit served, if it was one session, and when it began.
        let mut last: (Option<SessionId>, Instant) = (None, Instant::now());
        loop {
            self.wake.notified().await;
            let deadline = last.1 + GATHER;
            while Instant::now() < deadline && self.may_gather(last.0) {
                timeout_at(deadline, self.wake.notified()).await.ok();
            }

            let Queue { changes, waiters, .. } = std::mem::take(&mut *self.queue.lock());
            if changes.is_empty() {
                continue;
            }
            last = (only_session(&changes), Instant::now());
            let result = self.store.commit(changes).await;
            for waiter in waiters {
                waiter.send(result.clone()).ok();
            }
        }
    }

    /// A session that has the gateway to itself never waits.
    fn may_gather(&self, last: Option<SessionId>) -> bool {
        let queue = self.queue.lock();
        !queue.urgent && (last.is_none() || only_session(&queue.changes) != last)
    }
}

fn only_session(changes: &[Change]) -> Option<SessionId> {
    match changes {
        [only] => Some(only.session),
        _ => None,
    }
}
