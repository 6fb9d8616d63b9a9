//! The default times, to the millisecond.

use super::*;

const MOMENT: Duration = Duration::from_millis(1);
const MINUTE: Duration = Duration::from_secs(60);

/// Checks that `ticket` is answered with `expected` after exactly `time`.
#[track_caller]
fn assert_answered_after(
    rig: &mut Rig,
    time: Duration,
    ticket: Ticket,
    expected: Result<Value, Reason>,
) {
    rig.pass(time - MOMENT);
    assert_eq!(rig.response(ticket), None);
    rig.pass(MOMENT);
    assert_eq!(rig.response(ticket), Some(expected));
}

#[test]
fn a_long_silent_turn_is_followed_by_a_full_reservation() {
    let mut rig = Rig::ready();
    let (spell, _) = rig.idle.unwrap();
    rig.prompt();
    rig.pass(30 * MINUTE);
    rig.handle(Event::Evict { spell });
    rig.agent_answers(stop_reason("end_turn"));
    assert_eq!(rig.idle.unwrap().1, rig.now + MINUTE);

    rig.handle(Event::Evict { spell });
    assert_eq!(rig.machine.state(), State::Idle, "an eviction from an earlier spell is stale");
    rig.handle(Event::Evict { spell: rig.idle.unwrap().0 });
    assert_eq!(rig.machine.state(), State::Asleep);
}

#[test]
fn activity_restarts_the_idle_clock_but_does_not_renew_the_reservation() {
    let mut rig = Rig::ready();
    let activities: [fn(&mut Rig); 3] = [
        Rig::agent_streams,
        |rig| rig.handle(Event::Activity),
        |rig| rig.handle(Event::Heartbeat { busy: true }),
    ];
    for activity in activities {
        let (spell, reserved_until) = rig.idle.unwrap();
        rig.pass(MINUTE);
        rig.load(true);
        assert_eq!(
            rig.idle,
            Some((spell, reserved_until)),
            "a client or a quiet heartbeat is no activity"
        );
        activity(&mut rig);
        assert_eq!(rig.idle, Some((spell + 1, reserved_until)));
    }
}

#[test]
fn more_cancels_do_not_restart_the_grace() {
    let mut rig = Rig::ready();
    let turn = rig.prompt();
    rig.handle(Event::Cancel);
    rig.pass(SECOND);
    rig.handle(Event::Cancel);
    assert_answered_after(&mut rig, SECOND, turn, Ok(stop_reason("cancelled")));
    assert_eq!(rig.sent.iter().filter(|message| message["method"] == "session/cancel").count(), 1);
    assert_eq!(rig.machine.state(), State::Asleep);
}

#[test]
fn the_grace_of_one_turn_does_not_kill_the_next() {
    let mut rig = Rig::ready();
    rig.prompt();
    rig.handle(Event::Cancel);
    let next = rig.prompt();
    rig.agent_answers(stop_reason("cancelled"));
    rig.pass(MINUTE);
    assert_eq!((rig.response(next), rig.machine.state()), (None, State::Running));
}

#[test]
fn time_spent_waiting_for_a_person_is_not_the_turns() {
    let mut rig = Rig::ready();
    let turn = rig.prompt();
    rig.pass(119 * MINUTE);
    rig.agent_asks(1);
    rig.pass(9 * MINUTE);
    assert_eq!(rig.machine.state(), State::Waiting);
    rig.person_picks(rig.head.seq - 1, "yes");
    assert_answered_after(&mut rig, MINUTE + 2 * SECOND, turn, Err(Reason::TurnTimeout));
}

#[test]
fn each_question_has_its_own_ten_minutes() {
    let mut rig = Rig::ready();
    rig.prompt();
    let rejected = |rig: &Rig| {
        rig.sent.iter().filter(|message| message["result"]["outcome"]["optionId"] == "no").count()
    };
    rig.agent_asks(1);
    rig.pass(MINUTE);
    rig.agent_asks(2);
    rig.pass(9 * MINUTE - MOMENT);
    assert_eq!(rejected(&rig), 0);
    rig.pass(MOMENT);
    assert_eq!(rejected(&rig), 1);
    rig.pass(MINUTE);
    assert_eq!((rejected(&rig), rig.machine.state()), (2, State::Running));
}

#[test]
fn an_option_that_was_not_offered_is_a_rejection() {
    let mut rig = Rig::ready();
    rig.prompt();
    rig.agent_asks(1);
    rig.person_picks(rig.head.seq - 1, "bypassPermissions");
    assert_eq!(rig.sent.last().unwrap()["result"]["outcome"]["optionId"], "no");
}

#[test]
fn a_silent_shim_is_unresponsive_after_fifteen_seconds() {
    let mut rig = Rig::ready();
    let turn = rig.prompt();
    rig.pass_with(15 * SECOND - MOMENT, false);
    assert_eq!(rig.response(turn), None);
    rig.pass_with(MOMENT, false);
    assert_eq!(rig.response(turn), Some(Err(Reason::AgentUnresponsive)));
}

#[test]
fn the_sandboxs_start_and_the_handshake_share_one_minute() {
    let mut rig = Rig::new();
    let created = rig.request(Request::Create);
    rig.handle(Event::Acquired { restore: None, born: rig.now, spent: 20 * SECOND });
    assert_answered_after(&mut rig, 40 * SECOND, created, Err(Reason::AgentStartFailed));
    assert!(rig.machine.is_gone());
}

#[test]
fn a_queued_prompt_moves_to_a_new_sandbox_when_the_old_one_retires() {
    let mut rig = Rig::ready();
    rig.pass(24 * 60 * MINUTE - MINUTE);
    let (first, second) = (rig.prompt(), rig.prompt());
    rig.pass(2 * MINUTE);
    rig.agent_answers(stop_reason("end_turn"));
    assert_eq!(
        (rig.response(first), rig.machine.state()),
        (Some(Ok(stop_reason("end_turn"))), State::Starting)
    );

    rig.start_agent();
    rig.agent_answers(stop_reason("end_turn"));
    assert_eq!(rig.response(second), Some(Ok(stop_reason("end_turn"))));
}

#[test]
fn a_restart_resets_neither_the_turns_clock_nor_a_questions() {
    let mut rig = Rig::ready();
    rig.prompt_as(100);
    rig.pass(119 * MINUTE);
    rig.restart(true);
    rig.agent_asks(1);
    rig.pass(9 * MINUTE);
    rig.restart(true);
    let again = rig.prompt_as(100).unwrap();
    assert_answered_after(&mut rig, 2 * MINUTE + 2 * SECOND, again, Err(Reason::TurnTimeout));
    assert_eq!(rig.prompts_sent, ["100"]);
}

#[test]
fn a_prompt_that_no_agent_had_yet_goes_to_the_next_gateways_and_one_that_was_sent_does_not() {
    let mut rig = Rig::ready();
    rig.request(Request::Close);
    rig.prompt_as(100);
    rig.prompt_as(101);
    rig.restart(true);
    rig.start_agent();
    rig.restart(false);
    assert_eq!((rig.prompt_as(100), rig.machine.state()), (None, State::Asleep));
    rig.prompt_as(101);
    rig.start_agent();
    assert_eq!(rig.prompts_sent, ["100", "101"]);
}

#[test]
fn a_turn_that_no_readable_checkpoint_tells_of_is_ended_and_never_runs_again() {
    let mut rig = Rig::ready();
    rig.prompt_as(100);
    rig.restore(&Checkpoint::of_open_turn(rig.head));
    rig.handle(Event::NotAdopted(Reason::AgentIncompatible.because("it is too new")));
    assert_eq!(rig.journal.last().unwrap().1["error"]["data"]["reason"], "agent_incompatible");
    assert_eq!(rig.prompt_as(100), None);
}
