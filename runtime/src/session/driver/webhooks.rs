//! The events of a step that a tenant's webhook is told of. They hold nothing that was said.

use serde_json::{Value, json};

use super::Driver;
use crate::journal::{Entry, Kind, TurnEnd, TurnOutcome};
use crate::ledger;
use crate::session::machine::{Action, Step};
use crate::store::Delivery;

const TURN_ENDED: &str = "turn.ended";

impl Driver {
    pub(super) fn deliveries(&self, step: &Step) -> Vec<Delivery> {
        if self.account.tenant.terms.load().webhook().is_none() {
            return Vec::new();
        }
        let pages = step
            .actions
            .iter()
            .filter_map(|action| if let Action::Record(page) = action { Some(page) } else { None });
        let entries = pages
            .flat_map(|page| page.entries())
            .filter_map(|entry| Some((self.event_of(&entry)?, entry.seq)));
        // A prompt that ends in the queue has had no turn, so the journal has no end for it.
        let unbegun = step.results.iter().filter(|(_, result)| result.turn.is_none()).map(|(id, result)| {
            let response: Value = serde_json::from_slice(&result.response).unwrap_or_default();
            let data = json!({ "turnId": id, "stopReason": response["result"]["stopReason"], "error": response["error"]["data"]["reason"] });
            ((TURN_ENDED, data), self.machine.head().seq)
        });
        entries.chain(unbegun).filter_map(|(event, seq)| self.delivery(event, seq)).collect()
    }

    fn event_of(&self, entry: &Entry) -> Option<(&'static str, Value)> {
        match entry.kind {
            Kind::Question => Some((
                "question.opened",
                json!({ "questionId": entry.seq.to_string(), "turnId": self.machine.turn_ids().0 }),
            )),
            Kind::TurnEnd => {
                let TurnEnd { sender, outcome, .. } = serde_json::from_slice(entry.json).ok()?;
                let (stop_reason, error) = match outcome {
                    TurnOutcome::StopReason(reason) => (Some(name_or(&reason, "other")), None),
                    TurnOutcome::Error(error) => (
                        None,
                        Some(name_or(
                            error.data.unwrap_or_default()["reason"].as_str().unwrap_or_default(),
                            "agent_error",
                        )),
                    ),
                };
                Some((
                    TURN_ENDED,
                    json!({ "turnId": sender.turn_id, "stopReason": stop_reason, "error": error }),
                ))
            }
            _ => None,
        }
    }

    fn delivery(&self, (kind, mut data): (&str, Value), seq: u64) -> Option<Delivery> {
        let (id, owner) = (self.summary.id, &self.acl.owner);
        let about = json!({ "sessionId": id, "agent": self.spec.name, "tenant": owner.tenant, "subject": owner.subject, "metadata": self.summary.metadata, "seq": seq });
        data.as_object_mut()?.extend(about.as_object()?.clone());
        let body =
            json!({ "type": kind, "timestamp": ledger::rfc3339(ledger::now()), "data": data })
                .to_string();
        Some(Delivery {
            id: format!("msg_{:032x}", rand::random::<u128>()),
            tenant: owner.tenant.clone(),
            body,
            tries: 0,
        })
    }
}

/// An agent may have written it.
fn name_or(text: &str, other: &str) -> String {
    let is_name = (1..=32).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_');
    if is_name { text } else { other }.into()
}
