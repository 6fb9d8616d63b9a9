//! The handshake that gives an agent its session: a new one, or the old one as it was set.

use std::time::Duration;

use crate::acp::schema::ErrorCode;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::prepare::Prepared;
use super::timers::Timer;
use super::{Action, Machine, Phase};
use crate::acp::{Frame, Method, Update};
use crate::session::settings::{self, Setting, Settings};
use crate::tail::excerpt;
use crate::{Reason, agent};

/// Agents that die while loading a session, in a row, before the session is given up as lost.
const MAX_FAILED_LOADS: u8 = 2;
/// How much an agent may say before its session exists.
const MAX_EARLY: usize = 1024 * 1024;

#[derive(Debug)]
pub(super) struct Handshake {
    stage: Stage,
    /// The id of the request that this stage waits for.
    awaited: u64,
    restore: Option<Method>,
    /// Notifications that came before the session had an id to send them under.
    early: Vec<Frame>,
    early_bytes: usize,
    /// The agent's settings, while they are brought back to what the session had.
    settings: Settings,
    tried: Vec<Setting>,
}

#[derive(Debug)]
enum Stage {
    Initialize,
    /// It gives up the session that it made before the workspace was filled.
    Close,
    /// It waits for the workspace.
    Prepare,
    Load,
    New,
    Apply,
}

impl Handshake {
    fn new(restore: Option<Method>) -> Box<Self> {
        let (early, tried, settings) = (Vec::new(), Vec::new(), Settings::default());
        Box::new(Self {
            stage: Stage::Initialize,
            awaited: 0,
            restore,
            early,
            early_bytes: 0,
            settings,
            tried,
        })
    }

    /// Keeps a notification for later, unless it is an old session's replay or the echo of a setting.
    pub(super) fn hold(&mut self, frame: Frame<&str>) {
        let is_news = match self.stage {
            Stage::New => true,
            Stage::Apply => frame.update() == Update::Other,
            Stage::Initialize | Stage::Close | Stage::Prepare | Stage::Load => false,
        };
        self.early_bytes += if is_news { frame.text().len() } else { 0 };
        if is_news && self.early_bytes <= MAX_EARLY {
            self.early.push(frame.into_owned());
        }
    }
}

impl Machine {
    pub(super) fn begin_handshake(
        &mut self,
        restore: Option<Method>,
        born: Instant,
        spent: Duration,
    ) {
        let lifecycle = &self.spec.lifecycle;
        self.timers.set(Timer::Start, self.now + lifecycle.start_timeout.saturating_sub(spent));
        self.timers.set(Timer::Heartbeat, self.now + lifecycle.heartbeat_timeout);
        self.is_guarded = self.spec.permissions.need_asking();
        self.retires_at = Some(born + lifecycle.max_lifetime);
        self.timers.set(Timer::Lifetime, self.retires_at);
        self.phase = Phase::Handshake(Handshake::new(restore));
        self.enter(Stage::Initialize, Method::Initialize, json!(self.memory.setup.initialize));
    }

    /// Gives an agent that has had no prompt a new session.
    pub(super) fn begin_again(&mut self) {
        self.timers.set(Timer::Start, self.now + self.spec.lifecycle.start_timeout);
        self.phase = Phase::Handshake(Handshake::new(None));
        self.enter(Stage::Close, Method::Close, json!({ "sessionId": self.memory.agent_session }));
    }

    pub(super) fn on_prepared(&mut self, Prepared { base_commit, outcome, log }: Prepared) {
        self.step.log.extend(log);
        self.memory.base_commit = base_commit.or(self.memory.base_commit.take());
        self.step.save = true;
        match outcome {
            Ok(has_run) => {
                self.memory.is_set_up |= has_run;
                self.timers.set(Timer::Start, self.now + self.spec.lifecycle.start_timeout);
                self.open_session();
            }
            Err(error) => self.lose_agent(error),
        }
    }

    fn open_session(&mut self) {
        let preparation = self.preparation();
        let Phase::Handshake(handshake) = &mut self.phase else { return };
        match (preparation, handshake.restore) {
            (Some(preparation), _) => {
                handshake.stage = Stage::Prepare;
                self.timers.stop(Timer::Start);
                self.step.actions.push(Action::Prepare(preparation.into()));
            }
            (_, Some(method))
                if self.memory.prompted && self.memory.failed_loads < MAX_FAILED_LOADS =>
            {
                let mut params = self.memory.setup.params_for(&self.spec);
                params.insert("sessionId".into(), json!(self.memory.agent_session));
                self.enter(Stage::Load, method, params.into());
            }
            _ => self.start_afresh(),
        }
    }

    fn enter(&mut self, stage: Stage, method: Method, params: Value) {
        let id = self.request(method, &params);
        if let Phase::Handshake(handshake) = &mut self.phase {
            (handshake.stage, handshake.awaited) = (stage, id);
        }
    }

    /// Returns whether `id` was the handshake's.
    pub(super) fn advance_handshake(&mut self, id: u64, response: &Frame<&str>) -> bool {
        let Phase::Handshake(handshake) = &mut self.phase else { return false };
        if handshake.awaited != id {
            return false;
        }
        match (&handshake.stage, settings::read_result(response)) {
            (Stage::Load | Stage::New, Err(error)) if error.code == ErrorCode::AuthRequired => {
                self.memory.failed_loads = 0;
                self.lose_agent(agent::refusal(&self.spec, &error));
            }
            // The agent has been initialized once already, and need not accept it again.
            (Stage::Initialize | Stage::Close, _) => self.open_session(),
            (Stage::Prepare, _) => return false,
            (Stage::Load, Ok(result)) => {
                handshake.settings = Settings::from_result(result);
                self.apply_next_setting();
            }
            (Stage::Load, Err(error)) => {
                self.log(&format!(
                    "the agent cannot load its session: {}",
                    excerpt(&error.message)
                ));
                self.start_afresh();
            }
            (Stage::New, Ok(mut result)) => match result.remove("sessionId") {
                Some(Value::String(id)) => {
                    handshake.settings = Settings::from_result(result);
                    if self.memory.agent_session.is_none() {
                        self.memory.first_mode = handshake.settings.mode();
                    }
                    // It is said to the next prompt, which may come after a restart.
                    self.memory.context_lost |= std::mem::take(&mut self.memory.prompted);
                    self.memory.agent_session = Some(id);
                    self.apply_next_setting();
                }
                _ => self.lose_agent(
                    Reason::AgentStartFailed.because("the agent's new session has no id"),
                ),
            },
            (Stage::New, Err(error)) => self.lose_agent(agent::refusal(&self.spec, &error)),
            (Stage::Apply, outcome) => {
                let Some(setting) = handshake.tried.last() else { return true };
                match outcome {
                    Ok(result) => handshake.settings.apply(setting, result),
                    Err(error)
                        if !self.creating.is_empty()
                            && self
                                .spec
                                .briefing
                                .model
                                .as_deref()
                                .is_some_and(|model| setting.is_for(model)) =>
                    {
                        let why = format!(
                            "the agent does not take the {setting}: {}",
                            excerpt(&error.message)
                        );
                        self.lose_agent(Reason::InvalidParams.because(why));
                    }
                    Err(error) => {
                        let why = excerpt(&error.message);
                        let text = format!("The session's {setting} could not be set again: {why}");
                        self.notice(text);
                    }
                }
                self.apply_next_setting();
            }
        }
        true
    }

    fn start_afresh(&mut self) {
        self.memory.is_refilled = false;
        self.enter(Stage::New, Method::New, self.memory.setup.params_for(&self.spec).into());
    }

    fn apply_next_setting(&mut self) {
        let Phase::Handshake(handshake) = &mut self.phase else { return };
        let (guard, stored) = (self.memory.guard(&self.spec), &self.memory.settings);
        let current = handshake.settings.choices();
        let wanted = stored
            .choices()
            .into_iter()
            .filter(|setting| guard.is_none_or(|guard| stored.may_restore(setting, guard)));
        let correction = guard.and_then(|guard| handshake.settings.correction(guard));
        // After that, the model is among the stored settings, unless someone has chosen another.
        let model = self.spec.briefing.model.as_deref().filter(|_| !self.creating.is_empty());
        let next = model
            .map(|model| handshake.settings.model_choice(model))
            .into_iter()
            .chain(wanted)
            .chain(correction)
            .find(|setting| !current.contains(setting) && !handshake.tried.contains(setting));
        let Some(setting) = next else { return self.finish_handshake() };

        let (method, params) = setting.request(&self.memory.agent_session);
        handshake.tried.push(setting);
        self.enter(Stage::Apply, method, params);
    }

    fn finish_handshake(&mut self) {
        let Phase::Handshake(handshake) = &mut self.phase else { return };
        let (settings, early) =
            (std::mem::take(&mut handshake.settings), std::mem::take(&mut handshake.early));
        self.memory.settings.update_from(settings);
        if !self.insist_on_asking() {
            return;
        }
        self.phase = Phase::Ready;
        self.timers.stop(Timer::Start);
        self.agent_id_json = json!(self.memory.agent_session).to_string();
        (self.muted, self.is_briefed) = (self.memory.prompted, false);
        self.memory.failed_loads = 0;
        self.step.save = true;

        if let creating @ [_, ..] = &std::mem::take(&mut self.creating)[..] {
            self.reported = self.state();
            creating.iter().for_each(|ticket| self.answer_create(*ticket));
            self.report_dropped_servers();
        }
        for frame in &early {
            self.on_notification(frame.borrowed());
        }
    }

    /// Counts an agent that died or hung over its old session, so that a session which kills every
    /// agent can start afresh in the end.
    pub(super) fn note_failed_start(&mut self) {
        if matches!(&self.phase, Phase::Handshake(handshake) if matches!(handshake.stage, Stage::Load))
        {
            self.memory.failed_loads += 1;
            self.step.save = true;
        }
    }
}
