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
    /// Each waits for its commit, so this holds one change for each session, model call and request.
    queue: Mutex<Queue>,
    wake: Notify,
    /// Held during a commit.
    last: tokio::sync::Mutex<Last>,
}

struct Last {
    /// Whom the last commit served, if that was one session.
    session: Option<SessionId>,
    began: Instant,
}

#[derive(Default)]
struct Queue {
    changes: Vec<Change>,
    waiters: Vec<oneshot::Sender<Result<()>>>,
    urgent: bool,
}

impl Committer {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        let last = Last { session: None, began: Instant::now() }.into();
        Self { store, queue: Mutex::default(), wake: Notify::new(), last }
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
        match self.last.try_lock() {
            // Handing it to another task would cost more than the commit.
            Ok(mut last) if !self.may_gather(&last) => self.flush(&mut last).await,
            _ if first || urgent => self.wake.notify_one(),
            _ => {}
        }
        done.await.unwrap_or_else(|_| Err(Error::shutting_down()))
    }

    /// Commits the changes that have waited for company, or for another commit.
    pub(crate) async fn run(&self) {
        loop {
            self.wake.notified().await;
            loop {
                let mut last = self.last.lock().await;
                if !self.may_gather(&last) {
                    break self.flush(&mut last).await;
                }
                let deadline = last.began + GATHER;
                drop(last);
                timeout_at(deadline, self.wake.notified()).await.ok();
            }
        }
    }

    async fn flush(&self, last: &mut Last) {
        let Queue { changes, waiters, .. } = std::mem::take(&mut *self.queue.lock());
        if !changes.is_empty() {
            *last = Last { session: only_session(&changes), began: Instant::now() };
            let result = self.store.commit(changes).await;
            for waiter in waiters {
                waiter.send(result.clone()).ok();
            }
        }
    }

    /// A session that has the gateway to itself never waits.
    fn may_gather(&self, last: &Last) -> bool {
        let queue = self.queue.lock();
        let is_alone = last.session.is_some() && only_session(&queue.changes) == last.session;
        !queue.urgent && !is_alone && !queue.changes.is_empty() && last.began.elapsed() < GATHER
    }
}

fn only_session(changes: &[Change]) -> Option<SessionId> {
    match changes {
        [only] => Some(only.session),
        _ => None,
    }
}
