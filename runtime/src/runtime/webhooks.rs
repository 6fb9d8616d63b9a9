//! Tenants' webhooks, and the events that wait for them. The gateway does the sending.

use std::time::Duration;

use serde_json::json;

use super::Runtime;
use crate::settings::Webhook;
use crate::{Caller, Result, ledger};

/// The pauses between tries, in seconds. Together they are about a day.
const PAUSES: [u64; 11] = [1, 5, 30, 120, 600, 1800, 3600, 7200, 14_400, 28_800, 28_800];
const POLL: Duration = Duration::from_secs(1);

pub struct Due {
    pub id: String,
    pub tenant: String,
    pub body: String,
    pub webhook: Webhook,
    /// The operator has chosen its URL, in the configuration.
    pub is_configured: bool,
    tries: usize,
}

impl Runtime {
    pub async fn set_webhook(
        &self,
        caller: &Caller,
        tenant: &str,
        webhook: Option<Webhook>,
    ) -> Result<()> {
        let detail = json!({ "host": webhook.as_ref().map(|webhook| webhook.url.host_str()) });
        self.edit(caller, tenant, "tenant.webhook", detail, |kept| {
            kept.webhook.clone_from(&webhook);
            Ok(())
        })
        .await
    }

    /// Waits until an event may have become due.
    pub async fn until_due(&self) {
        tokio::time::timeout(POLL, self.sessions.has_deliveries.notified()).await.ok();
    }

    /// Of each tenant, the oldest `each`. They stay due until they are settled.
    pub async fn due(&self, each: usize) -> Result<Vec<Due>> {
        let mut due = Vec::new();
        if !self.sessions.is_leader() {
            return Ok(due);
        }
        for delivery in self.sessions.store.deliveries(ledger::now(), each).await? {
            let Ok(tenant) = self.sessions.tenants.get(&delivery.tenant).await else { continue };
            let terms = tenant.terms.load_full();
            let Some(webhook) = terms.webhook().filter(|_| !terms.settings.suspended).cloned()
            else {
                self.sessions.store.reschedule(&delivery.id, None).await?;
                continue;
            };
            let is_configured = terms.kept.webhook.is_none();
            due.push(Due {
                id: delivery.id,
                tenant: delivery.tenant.to_string(),
                body: delivery.body,
                webhook,
                is_configured,
                tries: delivery.tries,
            });
        }
        Ok(due)
    }

    /// Notes how a try went, and returns whether there will be another.
    pub async fn settle_delivery(&self, due: &Due, failure: Option<&str>) -> Result<bool> {
        if let Ok(tenant) = self.sessions.tenants.get(&due.tenant).await {
            *tenant.webhook_failure.lock() = failure.map(String::from);
        }
        let next = PAUSES
            .get(due.tries)
            .filter(|_| failure.is_some())
            .map(|pause| ledger::now() + 1000 * pause);
        self.sessions.store.reschedule(&due.id, next).await.map(|()| next.is_some())
    }
}
