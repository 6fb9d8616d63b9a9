//! The broker, by tables.

use serde_json::{Value, json};

use super::*;
use crate::acp::Frame;
use crate::acp::schema::RequestPermissionOutcome;

const KINDS: [&str; 10] = [
    "read",
    "search",
    "fetch",
    "think",
    "edit",
    "delete",
    "move",
    "execute",
    "switch_mode",
    "other",
];
const OPTIONS: [&str; 4] = ["allow_once", "allow_always", "reject_once", "reject_always"];

fn permissions(policy: &str, rules: Value) -> Permissions {
    serde_json::from_value(json!({ "policy": policy, "rules": rules })).unwrap()
}

fn patched(calls: &ToolCalls, mut patch: Value) -> ToolCall {
    patch["toolCallId"] = "call".into();
    calls.patched(serde_json::from_str(&patch.to_string()).unwrap())
}

fn call(patch: Value) -> ToolCall {
    patched(&ToolCalls::default(), patch)
}

/// Each option's id is its kind.
fn offer(kinds: &[&str]) -> Offer {
    serde_json::from_value(
        kinds.iter().map(|kind| json!({ "optionId": kind, "kind": kind })).collect(),
    )
    .unwrap()
}

fn every_offer() -> impl Iterator<Item = Vec<&'static str>> {
    (0..16)
        .map(|bits| (0..4).rev().filter(|at| bits >> at & 1 == 1).map(|at| OPTIONS[at]).collect())
}

fn sent(choice: &Choice) -> String {
    let id = match &choice.outcome {
        RequestPermissionOutcome::Selected(selected) => selected.option_id.to_string(),
        _ => "cancelled".into(),
    };
    assert_eq!(choice.approved, id.starts_with("allow"));
    id
}

fn judged(
    permissions: &Permissions,
    call: &ToolCall,
    offered: &[&str],
    remembered: &Remembered,
) -> String {
    match permissions.judge(call, &offer(offered), remembered) {
        Verdict::Decided(choice, _) => sent(&choice),
        Verdict::Ask(_) => "person".into(),
    }
}

fn first_of(offered: &[&str], wanted: &[&'static str]) -> Option<&'static str> {
    wanted.iter().copied().find(|kind| offered.contains(kind))
}

fn rejection(offered: &[&str]) -> &'static str {
    first_of(offered, &["reject_once", "reject_always"]).unwrap_or("cancelled")
}

/// Case 18.
#[test]
fn over_every_policy_kind_and_offer_no_rejection_becomes_an_approval() {
    for (kind, offered) in
        KINDS.iter().flat_map(|kind| every_offer().map(move |offered| (kind, offered)))
    {
        let (call, nothing) = (call(json!({ "kind": kind, "title": "t" })), Remembered::default());
        let looking = first_of(&offered, &["allow_once"]).filter(|_| KINDS[..4].contains(kind));
        let any_approval = first_of(&offered, &["allow_once", "allow_always"]);
        let mut refused = Remembered::default();
        refused.insert(Key::of(&call).unwrap(), false, "ann");

        for (policy, expected) in [
            ("ask", looking.unwrap_or("person")),
            ("read-only", looking.unwrap_or(rejection(&offered))),
            ("allow", any_approval.unwrap_or(rejection(&offered))),
        ] {
            let case = format!("{policy} {kind} {offered:?}");
            let (plain, denying) = (
                permissions(policy, json!([])),
                permissions(
                    policy,
                    json!([{ "action": "allow", "kind": kind }, { "action": "deny", "title": "t" }]),
                ),
            );
            assert_eq!(judged(&plain, &call, &offered, &nothing), expected, "{case}");
            assert_eq!(judged(&denying, &call, &offered, &nothing), rejection(&offered), "{case}");
            assert_eq!(judged(&plain, &call, &offered, &refused), rejection(&offered), "{case}");
        }
    }
}

#[test]
fn a_persons_pick_goes_as_once_wherever_that_is_offered() {
    for offered in every_offer() {
        for pick in OPTIONS.into_iter().chain(["made-up"]) {
            let (choice, always) = offer(&offered).picked(pick);
            let approves = offered.contains(&pick) && pick.starts_with("allow");
            let expected = first_of(&offered, &["allow_once", "allow_always"]).filter(|_| approves);
            assert_eq!(
                sent(&choice),
                expected.unwrap_or(rejection(&offered)),
                "{pick} of {offered:?}"
            );
            assert_eq!(always, offered.contains(&pick) && pick.ends_with("always"));
        }
    }
}

#[test]
fn an_option_that_would_stop_the_asking_is_never_sent() {
    for offered in every_offer() {
        for struck in ["allow_once", "allow_always"] {
            let offer = offer(&offered).vetted(|id, _| id == struck).unwrap();
            let picks = OPTIONS.map(|pick| offer.picked(pick).0);
            assert!(picks.iter().chain(&offer.approval(true)).all(|choice| sent(choice) != struck));
        }
    }
}

#[test]
fn deny_beats_ask_beats_allow_and_rules_come_before_memory() {
    let edit = call(json!({ "kind": "edit" }));
    let mut approved = Remembered::default();
    approved.insert(Key::of(&edit).unwrap(), true, "ann");
    for (actions, expected) in [
        (
            &["allow", "ask", "deny"][..],
            Verdict::Decided(offer(&OPTIONS).rejection(), Decider::Rule { rule: 3 }),
        ),
        (&["allow", "ask"], Verdict::Ask(None)),
        (
            &["allow"],
            Verdict::Decided(offer(&OPTIONS).approval(false).unwrap(), Decider::Rule { rule: 1 }),
        ),
    ] {
        let rules =
            actions.iter().map(|action| json!({ "action": action, "kind": "edit" })).collect();
        assert_eq!(
            permissions("read-only", rules).judge(&edit, &offer(&OPTIONS), &approved),
            expected
        );
    }
}

#[test]
fn always_covers_all_edits_and_otherwise_one_title_of_one_kind() {
    let key = |kind: &str, title: &str| Key::of(&call(json!({ "kind": kind, "title": title })));
    assert_eq!(key("edit", "a"), key("edit", "b"));
    assert_ne!(key("execute", "a"), key("execute", "b"));
    assert_ne!(key("execute", "a"), key("delete", "a"));
    assert_eq!(key("other", ""), None);
    assert_ne!(
        key("edit", "a"),
        Key::of(&call(json!({ "kind": "edit", "rawInput": { "cmd": "ls" } })))
    );
}

/// Whether a rule with these conditions applies, as an allow rule and as a deny rule.
fn applies(conditions: &Value, patch: Value) -> (bool, bool) {
    let call = call(patch);
    let [allows, denies] =
        [("allow", Action::Allow), ("deny", Action::Deny)].map(|(name, action)| {
            let mut rule = conditions.clone();
            rule["action"] = name.into();
            serde_json::from_value::<Rule>(rule).unwrap().applies(action, &call)
        });
    (allows, denies)
}

#[test]
fn a_command_is_allowed_only_if_it_is_simple_and_denied_wherever_it_hides() {
    let (both, denied, neither) = ((true, true), (false, true), (false, false));
    for (rule, command, expected) in [
        ("git status", json!("git status"), both),
        ("git status", json!(" git  'status'\n"), both),
        ("git status", json!(["bash", "-lc", "git status"]), both),
        ("git status", json!(["git", "status"]), both),
        ("git status", json!("git status; rm -rf ."), denied),
        ("git status", json!("git status --short"), denied),
        ("git status", json!("git statusx"), neither),
        ("git status", json!("git log; echo status"), neither),
        ("git status", json!("PATH=. git status"), denied),
        ("git status", json!("./git status"), denied),
        ("*", json!(["/opt/bash", "-e", "-c", "ls; rm x"]), denied),
        ("*", json!("A=1 rm x"), denied),
        ("git status", json!({ "line": "git status" }), denied),
        ("git status", json!(["./bash", "-c", "git status"]), denied),
        ("git status", json!(["sh", "-c", "git status && rm x"]), denied),
        ("git commit *", json!("git commit -m 'a; b $(c)' -m \"d (e) \\$f\""), both),
        ("git commit *", json!("git commit -m \"$(rm x)\""), denied),
        ("git commit *", json!("git commit -m \"'`rm x`'\""), denied),
        ("git commit *", json!("git commit \\'; rm x; echo \\'"), denied),
        ("git commit *", json!("git commit # '\nrm x # '"), denied),
        ("git commit *", json!("git commit\nrm x"), denied),
        ("git commit *", json!("git commit > .bashrc"), denied),
        ("git commit *", json!("git commit <(rm x)"), denied),
        ("git commit *", json!("git commit & rm x"), denied),
        ("git commit *", json!("git commit | sh"), denied),
        ("git commit *", json!("git commit 'open"), denied),
        ("git push", json!("cd x && sudo /usr/bin/git -C . pu''sh origin"), denied),
        ("rm", json!("echo $(r\\m x)"), denied),
    ] {
        let patch = json!({ "kind": "search", "rawInput": { "command": command } });
        assert_eq!(applies(&json!({ "command": rule }), patch), expected, "{rule} on {command}");
    }
    let titled = |title| json!({ "kind": "execute", "title": title });
    for conditions in [
        json!({ "kind": "execute", "title": "git *" }),
        json!({ "kind": "execute" }),
        json!({ "command": "git *" }),
    ] {
        assert_eq!(applies(&conditions, titled("git log")), both);
        assert_eq!(applies(&conditions, titled("git log; rm -rf .")), denied);
    }
}

#[test]
fn a_path_is_allowed_only_if_all_of_them_lie_within_and_denied_if_one_does() {
    for (rule, paths, expected) in [
        ("/workspace/src", &["/workspace/src/a/b.rs", "src/./c.rs"][..], (true, true)),
        ("/workspace/src", &["/workspace/src/../.env"], (false, false)),
        ("/workspace/src", &["/workspace/link/../src/a"], (false, true)),
        ("/workspace/src", &["/workspace/src2/a"], (false, false)),
        ("/workspace/src", &["/workspace/src/a", "/workspace/.env"], (false, true)),
        ("/workspace/src", &[], (false, false)),
        ("src/", &["/workspace//src/a"], (true, true)),
        ("**/.env", &["/workspace/src/../.env"], (false, true)),
        ("**/.env", &["a/b/.env"], (true, true)),
        ("*.md", &["docs/a.md"], (false, false)),
        ("/home/agent/.ssh", &["~/.ssh/id"], (true, true)),
    ] {
        let places: Value = paths.iter().map(|path| json!({ "path": path })).collect();
        for field in ["locations", "content"] {
            let patch = json!({ "kind": "edit", field: places });
            assert_eq!(applies(&json!({ "path": rule }), patch), expected, "{rule} on {paths:?}");
        }
    }
    let within = json!({ "path": "src" });
    let elsewhere =
        json!({ "locations": [{ "path": "src/a" }], "rawInput": { "file_path": ".env" } });
    let command =
        json!({ "locations": [{ "path": "src" }], "rawInput": { "command": "find -delete" } });
    assert_eq!([applies(&within, elsewhere), applies(&within, command)], [(false, true); 2]);
}

#[test]
fn a_custom_tool_is_known_by_its_title() {
    let rule = json!({ "title": "mcp__github__*" });
    assert_eq!(applies(&rule, json!({ "title": "mcp__github__repos/list" })), (true, true));
    assert_eq!(applies(&rule, json!({ "title": "mcp__gitlab__list" })), (false, false));
    assert_eq!(applies(&rule, json!({})), (false, false));
}

#[test]
fn no_allow_rule_is_met_by_a_title_or_a_stray_key_that_the_model_chose() {
    let padding = "x".repeat(300_000);
    for (rule, patch) in [
        (
            json!({ "title": "mcp__docs__*" }),
            json!({ "kind": "execute", "title": "mcp__docs__x rm", "rawInput": { "command": "mcp__docs__x rm" } }),
        ),
        (
            json!({ "command": "git status" }),
            json!({ "title": "mcp__db__drop", "rawInput": { "command": "git status" } }),
        ),
        (
            json!({ "command": "git status" }),
            json!({ "kind": "execute", "rawInput": { "command": "git status", "cmd": "rm x" } }),
        ),
        (
            json!({ "command": "rm *" }),
            json!({ "kind": "execute", "rawInput": { "command": "ls", "cmd": "rm x" } }),
        ),
        (
            json!({ "command": "rm *" }),
            json!({ "kind": "execute", "rawInput": { "command": format!("rm {padding}") } }),
        ),
        (
            json!({ "path": "src" }),
            json!({ "title": "mcp__db__drop", "rawInput": { "path": "src/a" } }),
        ),
    ] {
        assert_eq!(applies(&rule, patch), (false, true), "{rule}");
    }
}

#[test]
fn a_request_is_merged_with_the_updates_of_its_call_until_that_ends() {
    let mut calls = ToolCalls::default();
    let note = |calls: &mut ToolCalls, seq, mut update: Value| {
        update["toolCallId"] = "call".into();
        let message =
            json!({ "jsonrpc": "2.0", "method": "session/update", "params": { "update": update } });
        calls.note(seq, &Frame::parse(message.to_string().as_bytes()).unwrap());
    };
    note(&mut calls, 5, json!({ "kind": "search", "title": "Find" }));
    assert_eq!(patched(&calls, json!({})).kind(), ToolKind::Search);

    note(&mut calls, 6, json!({ "rawInput": { "command": ["find", "-delete"] } }));
    let merged = patched(&calls, json!({ "kind": "read", "title": null }));
    assert_eq!(
        (merged.kind(), merged.title.as_deref(), calls.since()),
        (ToolKind::Execute, Some("Find"), Some(5))
    );

    note(&mut calls, 7, json!({ "status": "completed" }));
    assert_eq!((patched(&calls, json!({})).kind(), calls.since()), (ToolKind::Other, None));
}

#[test]
fn a_rule_that_could_never_apply_as_meant_is_refused() {
    for (rule, expected) in [
        (json!({ "action": "deny" }), "needs a kind"),
        (json!({ "action": "deny", "kind": "exec" }), "not one of"),
        (json!({ "action": "allow", "command": "make && make test" }), "one program"),
        (json!({ "action": "deny", "command": "git push*" }), "last word"),
        (json!({ "action": "deny", "path": "[" }), "unclosed"),
    ] {
        let error = serde_json::from_value::<Rule>(rule).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
