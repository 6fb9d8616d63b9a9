//! The `[tenants.NAME]` tables.

use std::collections::{BTreeMap, HashMap};

use acpgate_runtime::Purpose;
use acpgate_runtime::settings::{Layer, TenantSettings, Webhook};
use anyhow::Result;
use secrecy::ExposeSecret;
use serde::Deserialize;

use super::secret::{Key, Secret};
use super::source::Source;
use crate::egress::{Rules, webhooks};

#[derive(Deserialize)]
pub(super) struct TenantTable {
    #[serde(default)]
    model_keys: BTreeMap<String, Secret>,
    #[serde(default)]
    credentials: BTreeMap<String, Secret>,
    webhook: Option<WebhookTable>,
    #[serde(flatten)]
    pub(super) settings: Layer,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct WebhookTable {
    url: String,
    secret: Secret,
}

impl TenantTable {
    pub(super) fn webhook(&self, name: &str, source: &Source) -> Result<Option<Webhook>> {
        let Some(WebhookTable { url, secret }) =
            self.webhook.as_ref().filter(|_| source.needs_keys)
        else {
            return Ok(None);
        };
        let checked = secret.read(source).and_then(|secret| {
            webhooks::checked(url, secret.expose_secret()).map_err(anyhow::Error::msg)
        });
        checked.map(Some).map_err(|problem| source.error(&["tenants", name, "webhook"], problem))
    }

    /// Checks it, and returns its secrets.
    pub(super) fn resolve(
        &self,
        name: &str,
        rules: &Rules,
        source: &Source,
    ) -> Result<HashMap<(String, Purpose, String), Key>> {
        for (key, value) in &self.settings {
            let error = |problem: &str| source.error(&["tenants", name, key], problem);
            let alone = TenantSettings::read(&Layer::from_iter([(key.clone(), value.clone())]));
            let alone = alone
                .map_err(|wrong| error(wrong.message.trim_start_matches(&format!("{key}: "))))?;
            if let Some(agent) =
                alone.agents.iter().flatten().find(|agent| !rules.agents.contains_key(*agent))
            {
                return Err(error(&format!("no agent is named {agent}")));
            }
        }
        let mut keys = HashMap::new();
        for (table, purpose, secrets) in [
            ("model_keys", Purpose::ModelKeys, &self.model_keys),
            ("credentials", Purpose::Credentials, &self.credentials),
        ] {
            for (user, secret) in secrets {
                let place = ["tenants", name, table, user];
                if name == "default" {
                    return Err(source
                        .error(&place, "a secret for all tenants belongs in its agent or route"));
                }
                rules.check_use(purpose, user).map_err(|problem| source.error(&place, problem))?;
                keys.insert(
                    (name.into(), purpose, user.clone()),
                    secret.key(source).map_err(|problem| source.error(&place, problem))?,
                );
            }
        }
        Ok(keys)
    }
}
