//! Tickets: a browser's WebSocket can send no header, and a token must not stand in a URL.

use std::collections::HashMap;
use std::time::Duration;

use acpgate_runtime::{Error, Reason};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Principal, refuse};

const LIFE: Duration = Duration::from_secs(30);
const MAX_PER_TENANT: usize = 256;

#[derive(Default)]
pub(crate) struct Tickets(Mutex<HashMap<String, (Principal, Instant)>>);

impl Tickets {
    /// Also returns how long it is good for. Its socket lasts as long as the token does.
    pub(crate) fn issue(&self, principal: Principal) -> Result<(String, Duration), Error> {
        let (mut open, now) = (self.0.lock(), Instant::now());
        open.retain(|_, (_, ends)| *ends > now);
        let tenant = &principal.caller.owner().tenant;
        if open.values().filter(|(other, _)| other.caller.owner().tenant == *tenant).count()
            >= MAX_PER_TENANT
        {
            return Err(Reason::QuotaExceeded
                .because("this tenant has too many unused tickets")
                .retry_after(LIFE));
        }
        let (ticket, ends) =
            (hex::encode(rand::random::<[u8; 24]>()), principal.expires.min(now + LIFE));
        open.insert(ticket.clone(), (principal, ends));
        Ok((ticket, ends - now))
    }

    pub(crate) fn redeem(&self, ticket: &str) -> Result<Principal, Error> {
        let found = self.0.lock().remove(ticket).filter(|(_, ends)| *ends > Instant::now());
        let (principal, _) =
            found.ok_or_else(|| refuse("the ticket has been used, or has expired"))?;
        principal.caller.check().map(|()| principal)
    }
}
