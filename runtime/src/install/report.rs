//! What there is of the backend, of each agent and of what that needs, with what to do about it.

use std::collections::HashSet;

use schemars::JsonSchema;
use serde::Serialize;

use super::Installer;
use super::attempt::{self, Outcome};
use super::shelf::Node;
use crate::acp::schema::InitializeResponse;
use crate::settings::AgentSpec;
use crate::{BackendKind, EMPTY_IMAGE, Error, Result};

#[derive(Serialize, JsonSchema)]
pub struct Report {
    pub backend: Item,
    #[serde(rename = "items")]
    pub agents: Vec<AgentReport>,
}

#[derive(Serialize, JsonSchema)]
pub struct AgentReport {
    #[serde(flatten)]
    pub agent: Item,
    /// Its image, Node and npm, as far as it needs them.
    pub needs: Vec<Item>,
}

#[derive(Serialize, JsonSchema)]
pub struct Item {
    pub name: String,
    pub version: Option<String>,
    pub source: Source,
    pub state: State,
    /// The step that an install is at, or what is wrong.
    pub detail: Option<String>,
    pub remedy: Option<String>,
}

#[derive(Clone, Copy, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// The machine or the image has it.
    System,
    /// It is in the data folder.
    Local,
    None,
}

#[derive(Clone, Copy, PartialEq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Installed,
    Installing,
    Failed,
    Missing,
    NeedsUpdate,
}

impl Item {
    fn present(name: &str, source: Source, version: Option<String>) -> Self {
        Self {
            name: name.into(),
            version,
            source,
            state: State::Installed,
            detail: None,
            remedy: None,
        }
    }

    fn missing(name: &str, remedy: &str) -> Self {
        Self {
            state: State::Missing,
            remedy: Some(remedy.into()),
            ..Self::present(name, Source::None, None)
        }
    }

    fn fail(&mut self, problem: impl ToString, remedy: &str) {
        (self.state, self.detail, self.remedy) =
            (State::Failed, Some(problem.to_string()), Some(remedy.into()));
    }

    /// A backend that cannot be used.
    pub fn backend_down(error: &Error) -> Self {
        let mut item = Self::present("backend", Source::None, None);
        item.fail(error, "start Docker or set DOCKER_HOST; the local backend needs bubblewrap, and user namespaces");
        item
    }
}

impl AgentReport {
    /// Adds what came of starting it.
    pub(crate) fn note_start(&mut self, started: Result<&InitializeResponse, &Error>) {
        let agent = &mut self.agent;
        match started {
            Ok(answer) if agent.version.is_none() && agent.state == State::Installed => {
                agent.version =
                    answer.agent_info.as_ref().map(|info| crate::tail::excerpt(&info.version));
            }
            Err(error)
                if agent.state == State::Installed
                    || self.needs.iter().all(|need| need.name != "node") =>
            {
                agent.fail(
                    error,
                    &format!(
                        "check the image, the command and the memory of agents.{}",
                        agent.name
                    ),
                );
            }
            _ => {}
        }
    }
}

impl Installer {
    /// From the records alone. It starts nothing.
    pub async fn report(&self, specs: impl IntoIterator<Item = &AgentSpec>) -> Report {
        let backend = match self.sandboxes.backend_version().await {
            Ok(version) => {
                Item::present(&self.sandboxes.kind.to_string(), Source::System, Some(version))
            }
            Err(error) => Item::backend_down(&error),
        };
        let mut agents = Vec::new();
        for spec in specs {
            agents.push(self.report_on(spec).await);
        }
        Report { backend, agents }
    }

    /// The same, after trying a sandbox and each agent that is there. It pulls and installs nothing.
    pub async fn diagnose(&self, specs: &[AgentSpec]) -> Result<Report> {
        let _turn = self.wait_for_turn().await?;
        let report = self.unless_stopped(async { Ok(self.try_all(specs).await) }).await;
        self.sandboxes.settle().await;
        report
    }

    async fn try_all(&self, specs: &[AgentSpec]) -> Report {
        let mut report = self.report(specs).await;
        if let Err(error) = self.sandboxes.recover(&HashSet::new()).await {
            return Report { backend: Item::backend_down(&error), ..report };
        }
        for (spec, found) in specs.iter().zip(&mut report.agents) {
            if !self.sandboxes.has_image(spec).await.unwrap_or(false) {
                continue;
            }
            let ready = match self.record(spec) {
                Ok(Some(record)) => self.equip(spec, &record),
                _ if spec.npm.is_none() => spec.clone(),
                _ => {
                    let own = self.find_node(spec, None).await.ok().and_then(Result::ok);
                    let own = own.filter(|own| self.sources.load().takes(own));
                    found
                        .needs
                        .splice(found.needs.len() - 2.., self.node_items(own.as_ref(), spec));
                    continue;
                }
            };
            found.note_start(self.try_out(ready).await.as_deref());
        }
        report
    }

    async fn report_on(&self, spec: &AgentSpec) -> AgentReport {
        let (name, mut needs) = (&spec.name, Vec::from_iter(self.image_item(spec).await));
        let Some(package) = &spec.npm else {
            let agent = match needs.first().filter(|image| image.state != State::Installed) {
                Some(_) => Item::missing(name, "it comes with its image"),
                None => Item::present(name, Source::System, None),
            };
            return AgentReport { agent, needs };
        };

        let (record, update) = (self.record(spec), format!("run `acpgate agents update {name}`"));
        let mut agent = match &record {
            Ok(Some(record)) => Item::present(name, Source::Local, Some(record.version.clone())),
            _ => Item::missing(name, &format!("run `acpgate agents install {name}`, or use it")),
        };
        match (&record, attempt::outcome(self.attempt_file(&spec.name), package)) {
            (Err(error), _) => agent.fail(error, &update),
            (_, Some(Outcome::Running(step))) => {
                (agent.state, agent.detail, agent.remedy) = (State::Installing, Some(step), None)
            }
            (_, Some(Outcome::Failed(problem))) => {
                agent.fail(problem, &format!("check [install] and [egress], and {update}"))
            }
            (Ok(Some(record)), None) if !self.is_current(record, spec) => {
                let wanted =
                    format!("{package} on Node {} is wanted", self.sources.load().node_version);
                (agent.state, agent.detail, agent.remedy) =
                    (State::NeedsUpdate, Some(wanted), Some(update));
            }
            (Ok(_), None) => {}
        }
        needs.extend(
            self.node_items(record.ok().flatten().map(|record| record.node).as_ref(), spec),
        );
        AgentReport { agent, needs }
    }

    async fn image_item(&self, spec: &AgentSpec) -> Option<Item> {
        if self.sandboxes.kind == BackendKind::Local || spec.image == EMPTY_IMAGE {
            return None;
        }
        let mut item = Item::present("image", Source::System, Some(spec.image.clone()));
        match self.sandboxes.has_image(spec).await {
            Ok(true) => {}
            Ok(false) => {
                item = Item {
                    version: item.version,
                    ..Item::missing(
                        "image",
                        &format!("run `docker pull {}`, or use the agent", spec.image),
                    )
                }
            }
            Err(error) => item.fail(error, &format!("check agents.{}.image", spec.name)),
        }
        Some(item)
    }

    fn node_items(&self, node: Option<&Node>, spec: &AgentSpec) -> [Item; 2] {
        let Some(node) = node else {
            return ["node", "npm"].map(|name| Item::missing(name, "it comes with the agent"));
        };
        let source = if node.folder.is_some() { Source::Local } else { Source::System };
        let mut items = [("node", &node.version), ("npm", &node.npm)]
            .map(|(name, version)| Item::present(name, source, Some(version.clone())));
        if !self.sources.load().takes(node) {
            (items[0].state, items[0].remedy) =
                (State::NeedsUpdate, Some(format!("run `acpgate agents update {}`", spec.name)));
        }
        items
    }
}
