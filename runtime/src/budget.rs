//! The global budget for large messages on their way in.

use std::sync::Arc;

use bytesize::ByteSize;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Error, Result};

/// The budget counts in these. A message smaller than one is free, so a full budget stops no turn
/// from being cancelled or answered.
const UNIT: usize = 256 * 1024;

#[derive(Clone, Debug)]
pub struct Budget(Arc<Semaphore>);

/// A part of the budget, which is given back on drop.
#[derive(Debug, Default)]
pub struct Share(Option<OwnedSemaphorePermit>);

impl Budget {
    pub fn new(total: ByteSize) -> Self {
        Self(Arc::new(Semaphore::new(total.as_u64() as usize / UNIT)))
    }

    /// Makes `share` cover a message of `size` bytes, or refuses at once.
    pub fn grow(&self, share: &mut Share, size: usize) -> Result<()> {
        if let missing @ 1.. = share.missing(size) {
            let permit = self.0.clone().try_acquire_many_owned(missing);
            share.add(
                permit.map_err(|_| Error::at_capacity("too many large messages are in flight"))?,
            );
        }
        Ok(())
    }

    /// Makes `share` cover a message of `size` bytes, when there is room.
    pub(crate) async fn wait_to_grow(&self, share: &mut Share, size: usize) {
        if let Ok(permit) = self.0.clone().acquire_many_owned(share.missing(size)).await {
            share.add(permit);
        }
    }
}

impl Share {
    fn missing(&self, size: usize) -> u32 {
        let held = self.0.as_ref().map_or(0, OwnedSemaphorePermit::num_permits);
        (size / UNIT).saturating_sub(held) as u32
    }

    fn add(&mut self, permit: OwnedSemaphorePermit) {
        match &mut self.0 {
            Some(held) => held.merge(permit),
            None => self.0 = Some(permit),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_budget_refuses_large_messages_until_a_share_is_dropped() {
        let budget = Budget::new(ByteSize::mib(1));
        let mut first = Share::default();
        budget.grow(&mut first, 512 << 10).unwrap();
        budget.grow(&mut first, 1 << 20).unwrap();

        assert!(budget.grow(&mut Share::default(), UNIT).is_err());
        assert!(budget.grow(&mut Share::default(), UNIT - 1).is_ok());
        drop(first);
        assert!(budget.grow(&mut Share::default(), 1 << 20).is_ok());
    }
}
