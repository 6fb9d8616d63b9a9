//! Which node runs a session's task.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::{Acl, Beginning, Handle, Sessions, relay};
use crate::cluster::Claim;
use crate::{Error, Result, SessionId};

const TAKEOVERS_AT_ONCE: usize = 8;

impl Sessions {
    pub(crate) fn is_leader(&self) -> bool {
        self.cluster.as_ref().is_none_or(|cluster| cluster.is_leader())
    }

    /// Starts its task here, unless another node has it.
    pub(super) async fn own_or_relay(
        self: &Arc<Self>,
        id: SessionId,
        acl: Arc<Acl>,
        agent: &str,
        mut beginning: Beginning,
    ) -> Result<Handle> {
        let Some(cluster) = &self.cluster else {
            return Ok(self.spawn(id, acl, agent, beginning, None));
        };
        let _alone = cluster.turnstile(id).await;
        if let Some(live) = self.live.get(&id) {
            return Ok(live.clone());
        } else if self.stop.is_cancelled() {
            return Err(Error::shutting_down());
        }
        match cluster.claim(id, &acl.owner.tenant).await? {
            Claim::Elsewhere(node) => Ok(relay::open(self, node, id, acl, agent)),
            Claim::Own(lease) => {
                if let Beginning::Stored(slot) = &mut beginning {
                    *slot = lease.inherited.map(|sandbox| self.pool.count_in(sandbox));
                }
                Ok(self.spawn(id, acl, agent, beginning, Some(lease)))
            }
        }
    }

    /// Goes on with sessions whose owner has gone, whether or not anyone asks for them.
    pub(crate) async fn take_up(self: &Arc<Self>, orphans: Vec<(SessionId, Arc<str>)>) {
        let take_up = async |(id, tenant): (SessionId, Arc<str>)| {
            let (Some(cluster), Ok(None)) = (&self.cluster, self.reach(id, |_| true).await) else {
                return;
            };
            // Its owner died while making or erasing it.
            let turnstile = cluster.turnstile(id).await;
            if !self.live.contains_key(&id)
                && let Ok(Claim::Own(lease)) = cluster.claim(id, &tenant).await
            {
                drop(turnstile);
                self.tasks.spawn(async move { lease.release(Duration::ZERO).await });
            }
        };
        stream::iter(orphans).for_each_concurrent(TAKEOVERS_AT_ONCE, take_up).await;
    }
}
