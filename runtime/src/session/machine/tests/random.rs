//! Random lives of a session. The rig checks each step, and this checks each end.

use std::collections::HashSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;

const LIVES: u64 = 1000;
const EVENTS: usize = 120;

#[test]
fn every_request_is_answered_once_no_turn_is_evicted_and_nothing_leaks() {
    let mut outcomes = HashSet::new();
    for seed in 0..LIVES {
        // Shown only if the test fails.
        println!("seed {seed}");
        let (mut rng, mut rig) = (StdRng::seed_from_u64(seed), Rig::new());
        rig.request(Request::Create);
        for _ in 0..EVENTS {
            act(&mut rig, &mut rng);
        }
        wind_down(&mut rig);

        assert!(rig.responses.values().all(Option::is_some), "every request is answered");
        assert_eq!(
            (rig.has_sandbox, rig.machine.deadline(), rig.head.open_turn),
            (false, None, None)
        );
        let asked = rig.journal.iter().filter(|(kind, _)| *kind == Kind::Question).count();
        let closed = rig
            .journal
            .iter()
            .filter(|(kind, json)| *kind == Kind::Decision && json["question"].is_u64());
        assert_eq!(asked, closed.count(), "every question is closed");
        outcomes.extend(rig.responses.values().flatten().map(|outcome| match outcome {
            Ok(result) => result["stopReason"].to_string(),
            Err(reason) => format!("{reason:?}"),
        }));
    }

    // The lives must reach the paths that matter.
    for outcome in [
        "\"end_turn\"",
        "\"cancelled\"",
        "TurnTimeout",
        "ContextLost",
        "AgentExited",
        "AgentUnresponsive",
        "AgentStartFailed",
        "RequestCancelled",
        "SessionNotFound",
        "AtCapacity",
    ] {
        assert!(outcomes.contains(outcome), "no life met {outcome}");
    }
}

fn act(rig: &mut Rig, rng: &mut StdRng) {
    let is_acquiring = matches!(rig.machine.phase, Phase::Acquiring);
    match rng.random_range(0..200) {
        0..100 if is_acquiring => rig.acquired(),
        0..70 => agent_responds(rig, rng),
        70..75 => rig.agent_streams(),
        75..80 => {
            let status = ["pending", "completed"].choose(rng);
            let update = json!({ "sessionUpdate": "tool_call_update", "toolCallId": (["call", "other"].choose(rng)), "kind": "read", "status": status });
            rig.agent_says(json!({ "method": "session/update", "params": { "sessionId": "own", "update": update } }));
        }
        80..95 => rig.agent_asks(rng.random_range(0..4)),
        95..100 => rig.agent_says(json!({ "method": "$/cancel_request", "params": { "requestId": rng.random_range(0..4) } })),
        100..115 => _ = rig.prompt(),
        115..120 => _ = rig.prompt_as(rig.tickets.saturating_sub(rng.random_range(1..6))),
        120..125 if rig.machine.exists() => rig.restart(rng.random_bool(0.8)),
        125 => (0..10).for_each(|_| _ = rig.prompt()),
        126..132 => _ = rig.request(Request::Call(frame(json!({ "id": 0, "method": "_call", "params": { "sessionId": "" } })))),
        132..137 => rig.load(rng.random()),
        137..147 => rig.handle(Event::Cancel),
        147..152 => rig.handle(Event::Withdraw(Ticket(rig.tickets.saturating_sub(rng.random_range(0..3))))),
        152..162 => rig.person_picks(rig.head.seq.saturating_sub(rng.random_range(0..4)), ["yes", "no", "other"].choose(rng).unwrap()),
        162..166 => _ = rig.request(Request::Close),
        166 if rng.random() => _ = rig.request(Request::Delete),
        166..170 => rig.handle(Event::Gone(Reason::AgentExited.because("it crashed"))),
        170..174 => rig.handle(Event::ModelCall(rng.random::<bool>().then(String::new))),
        174..184 => {
            let (spell, before) = (rig.machine.spells.saturating_sub(rng.random_range(0..2)), rig.machine.state());
            let is_current = rig.idle.is_some_and(|(current, _)| current == spell);
            rig.handle(Event::Evict { spell });
            assert_eq!(rig.machine.state(), if is_current { State::Asleep } else { before });
        }
        _ => rig.pass_with(*[1, 1, 3, 20, 700, 8000].choose(rng).unwrap() * SECOND, rng.random_bool(0.9)),
    }
}

/// Answers a recent request, well or badly, whether or not it has been answered before.
fn agent_responds(rig: &mut Rig, rng: &mut StdRng) {
    let id = rig.machine.requests.saturating_sub(*[0, 0, 0, 0, 1, 2].choose(rng).unwrap());
    let mode = ["default", "plan", "plan", "yolo"].choose(rng);
    rig.agent_says(match rng.random_range(0..20) {
        0 => json!({ "id": id, "error": { "code": ([-32000, -32603, -32603].choose(rng)), "message": "no" } }),
        1 => json!({ "id": id, "result": null }),
        _ => json!({ "id": id, "result": { "sessionId": "own", "stopReason": "end_turn", "modes": { "currentModeId": mode } } }),
    });
}

/// No client and no agent says anything more. Timers and the pool alone must end everything.
fn wind_down(rig: &mut Rig) {
    for _ in 0..100 {
        if matches!(rig.machine.phase, Phase::Acquiring) {
            rig.acquired();
        } else if let Some((spell, _)) = rig.idle {
            rig.handle(Event::Evict { spell });
        } else if rig.has_sandbox {
            rig.pass(600 * SECOND);
        }
    }
}
