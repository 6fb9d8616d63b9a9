//! Tickets: a browser's WebSocket can send no header, and a token must not stand in a URL. A ticket is
//! encrypted, so any node can read it, and the store notes its one use.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Runtime;
use crate::{Reason, Result, ledger};

const SCOPE: &[u8] = b"\0ticket";
/// The clocks of two nodes may differ by this many milliseconds.
const SKEW: u64 = 60_000;

impl Runtime {
    pub fn issue_ticket(&self, content: &impl Serialize, life: std::time::Duration) -> String {
        let ends_at = ledger::now() + life.as_millis() as u64;
        hex::encode(
            self.sessions.sealer.seal_json(SCOPE, &(rand::random::<[u8; 16]>(), ends_at, content)),
        )
    }

    pub async fn redeem_ticket<T: DeserializeOwned>(&self, ticket: &str) -> Result<T> {
        let opened = hex::decode(ticket).ok().and_then(|sealed| {
            self.sessions.sealer.open_json::<([u8; 16], u64, T)>(SCOPE, sealed).ok()
        });
        match opened {
            Some((id, ends_at, content))
                if ledger::now() < ends_at
                    && self.sessions.store.use_ticket(id, ends_at + SKEW).await? =>
            {
                Ok(content)
            }
            _ => Err(Reason::Unauthorized.because("the ticket has been used, or has expired")),
        }
    }
}
