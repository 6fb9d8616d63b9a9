//! The budget for large messages in flight, of which no tenant can take all.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::settings::Limits;
use crate::{Error, Result};

/// The budget counts in these. A message smaller than one is free, so a full budget stops no turn
/// from being cancelled or answered.
const UNIT: usize = 256 * 1024;
/// One tenant may take one part in this many, or else the room for one message.
const TENANT_PARTS: usize = 4;

/// The budget, as one tenant draws on it.
#[derive(Clone, Debug)]
pub struct Budget {
    ledger: Arc<Ledger>,
    /// Empty for agents that serve nobody yet.
    tenant: Arc<str>,
}

#[derive(Debug)]
struct Ledger {
    total: usize,
    per_tenant: usize,
    taken: Mutex<HashMap<Arc<str>, usize>>,
    freed: Notify,
}

/// A part of the budget, which is given back on drop.
#[derive(Debug, Default)]
pub struct Share(Option<(Budget, usize)>);

impl Budget {
    pub(crate) fn new(limits: &Limits) -> Self {
        let total = limits.messages_in_flight.as_u64() as usize / UNIT;
        let per_tenant = (total / TENANT_PARTS).max(limits.max_read() / UNIT);
        let ledger = Ledger { total, per_tenant, taken: Mutex::default(), freed: Notify::new() };
        Self { ledger: ledger.into(), tenant: Arc::default() }
    }

    pub(crate) fn of(&self, tenant: &Arc<str>) -> Self {
        Self { ledger: self.ledger.clone(), tenant: tenant.clone() }
    }

    /// Makes `share` cover a message of `size` bytes, or refuses at once.
    pub fn grow(&self, share: &mut Share, size: usize) -> Result<()> {
        let missing = (size / UNIT).saturating_sub(share.0.as_ref().map_or(0, |(_, held)| *held));
        if missing == 0 {
            return Ok(());
        }
        let (Self { ledger, tenant }, held) = share.0.get_or_insert_with(|| (self.clone(), 0));
        let mut taken = ledger.taken.lock();
        let own = taken.get(tenant).unwrap_or(&0) + missing;
        if own > ledger.per_tenant || taken.values().sum::<usize>() + missing > ledger.total {
            return Err(Error::at_capacity("too many large messages are in flight"));
        }
        taken.insert(tenant.clone(), own);
        *held += missing;
        Ok(())
    }

    /// Makes `share` cover a message of `size` bytes, when there is room.
    pub(crate) async fn wait_to_grow(&self, share: &mut Share, size: usize) {
        loop {
            let freed = self.ledger.freed.notified();
            if self.grow(share, size.min(self.ledger.per_tenant * UNIT)).is_ok() {
                return;
            }
            freed.await;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let Some((Budget { ledger, tenant }, held @ 1..)) = &self.0 else { return };
        ledger.taken.lock().retain(|name, taken| {
            *taken -= if name == tenant { *held } else { 0 };
            *taken > 0
        });
        ledger.freed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;

    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_tenant_gets_a_quarter_and_a_full_budget_refuses_only_large_messages() {
        let (message, messages_in_flight) = (ByteSize::kib(256), ByteSize::mib(4));
        let budget = Budget::new(&Limits { message, messages_in_flight, ..Limits::default() });
        let take = |tenant: &str, size| {
            let mut share = Share::default();
            budget.of(&tenant.into()).grow(&mut share, size).map(|()| share)
        };
        let first = take("a", MIB).unwrap();
        assert!(take("a", UNIT).is_err());

        let _others = ["b", "c", "d"].map(|tenant| take(tenant, MIB).unwrap());
        assert!(take("e", UNIT).is_err());
        assert!(take("e", UNIT - 1).is_ok());
        drop(first);
        assert!(take("a", MIB).is_ok());
    }
}
