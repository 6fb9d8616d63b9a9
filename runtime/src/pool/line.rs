//! Those who wait for room. Tenants take turns, and each tenant's own wait in order.

use std::collections::VecDeque;
use std::sync::Arc;

pub(super) struct Line<T> {
    /// The tenant whose turn it is comes first. None has an empty queue.
    tenants: VecDeque<(Arc<str>, VecDeque<T>)>,
}

impl<T> Default for Line<T> {
    fn default() -> Self {
        Self { tenants: VecDeque::new() }
    }
}

impl<T> Line<T> {
    /// Refuses if `limit` of the tenant's own are waiting already.
    pub(super) fn join(&mut self, tenant: Arc<str>, waiter: T, limit: usize) -> Result<(), T> {
        match self.tenants.iter_mut().find(|(name, _)| *name == tenant) {
            Some((_, queue)) if queue.len() >= limit => return Err(waiter),
            Some((_, queue)) => queue.push_back(waiter),
            None => self.tenants.push_back((tenant, [waiter].into())),
        }
        Ok(())
    }

    pub(super) fn peek(&self) -> Option<&T> {
        self.tenants.front()?.1.front()
    }

    pub(super) fn pop(&mut self) -> Option<T> {
        let (tenant, mut queue) = self.tenants.pop_front()?;
        let waiter = queue.pop_front();
        if !queue.is_empty() {
            self.tenants.push_back((tenant, queue));
        }
        waiter
    }

    pub(super) fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        self.tenants.retain_mut(|(_, queue)| {
            queue.retain(&keep);
            !queue.is_empty()
        });
    }

    pub(super) fn len(&self) -> usize {
        self.tenants.iter().map(|(_, queue)| queue.len()).sum()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.tenants.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tenants_take_turns_and_one_cannot_fill_the_line() {
        let mut line = Line::default();
        let joined = ["a1", "a2", "a3", "a4", "b1", "c1", "b2"]
            .map(|name| line.join(name[..1].into(), name, 3).is_ok());
        assert_eq!(joined, [true, true, true, false, true, true, true]);
        assert_eq!(
            Vec::from_iter(std::iter::from_fn(|| line.pop())),
            ["a1", "b1", "c1", "a2", "b2", "a3"]
        );
    }
}
