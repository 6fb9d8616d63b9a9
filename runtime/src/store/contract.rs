//! What every store must do. A store's own tests run it with [`suite`].

use super::*;
use crate::journal::{Kind, Page};
use crate::ledger::{self, Tokens, Usage};
use crate::session::Access;

/// Makes a test of each case, given a function from a folder and a log limit to a store.
macro_rules! suite {
    ($open:expr) => {
        $crate::store::contract::suite!($open =>
            a_session_and_its_head_survive_reopening,
            reading_starts_at_the_row_that_holds_the_entry,
            a_commit_stores_everything_or_nothing,
            a_list_pages_through_its_owners_sessions_only,
            a_log_keeps_its_end,
            a_shared_session_is_listed_within_its_tenant_only,
            the_ledger_pages_by_its_filters_and_outlives_sessions,
            a_recovery_has_the_latest_offset_and_the_inputs_not_yet_taken,
            deliveries_are_due_in_order_with_a_share_for_each_tenant,
a_tenant_is_replaced_only_at_its_version_and_a_ticket_is_used_once,
erasing_removes_one_session_whole
        );
    };
    ($open:expr => $($case:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $case() {
            let dir = tempfile::tempdir().unwrap();
            $crate::store::contract::$case(|| $open(dir.path(), 10)).await;
        }
    )*};
}
pub(super) use suite;

fn lines_of(book: Book) -> LineQuery {
    LineQuery { book, tenant: None, issuer: None, subject: None, session: None, after: 0, limit: 9 }
}

fn owner(subject: &str) -> Owner {
    Owner { issuer: "iss".into(), tenant: "acme".into(), subject: subject.into() }
}

/// A new session, whose journal has `pages` pages of a prompt and an update.
fn created(subject: &str, updated_at: u64, pages: usize) -> Change {
    let session = SessionId::random();
    let mut head = Head::default();
    let rows = (0..pages).map(|_| {
        let mut page = Page::after(head);
        page.push_with(Kind::Prompt, |out| out.extend(b"{}"));
        page.push_with(Kind::Update, |out| out.extend(b"[1]"));
        head = page.head;
        Row::pack(&page)
    });
    let record = Record {
        owner: owner(subject),
        agent: "demo".into(),
        folder: FolderId::random(),
        disk: updated_at,
        summary: Summary {
            id: session,
            cwd: format!("/{}", updated_at % 2),
            title: None,
            updated_at,
            created_at: 1,
            metadata: [("time".into(), updated_at.to_string()), ("a.b\"".into(), "c".into())]
                .into(),
        },
        sealed: vec![1, 2, 3],
    };
    Change { record: Some(Box::new(record)), rows: rows.collect(), ..Change::empty(session) }
}

fn all_of(owner: Owner) -> Query {
    Query {
        owner,
        is_for_tenant: false,
        agent: None,
        cwd: None,
        metadata: [].into(),
        after: None,
        limit: 9,
    }
}

async fn stored(store: &impl Store, change: Change) -> SessionId {
    let id = change.session;
    store.commit(vec![change]).await.unwrap();
    id
}

pub(super) async fn a_session_and_its_head_survive_reopening<S: Store>(open: impl Fn() -> S) {
    let change = created("ann", 5, 2);
    let record = *change.record.clone().unwrap();
    let id = stored(&open(), change).await;

    let head = Head { seq: 4, bytes: 18, open_turn: Some(3) };
    assert_eq!(open().session(id).await.unwrap(), Some((record, head)));
    assert_eq!(open().session(SessionId::random()).await.unwrap(), None);
}

pub(super) async fn reading_starts_at_the_row_that_holds_the_entry<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let id = stored(&store, created("ann", 5, 5)).await;

    let rows = store.read(id, 4, 10).await.unwrap();
    assert_eq!(rows.iter().map(|row| row.first).collect::<Vec<_>>(), [3, 5]);
    assert_eq!(rows[0].unpack().unwrap().lines, b"p{}\nu[1]\n");
    assert_eq!(store.read(id, 11, 10).await.unwrap(), []);
}

pub(super) async fn a_commit_stores_everything_or_nothing<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let (good, mut repeats_an_entry) = (created("ann", 5, 1), created("bob", 5, 1));
    repeats_an_entry.rows.extend_from_within(..);
    let id = good.session;

    assert!(store.commit(vec![good, repeats_an_entry]).await.is_err());
    assert_eq!(store.session(id).await.unwrap(), None);
    let id = stored(&store, created("ann", 5, 1)).await;
    assert!(store.session(id).await.unwrap().is_some());
}

pub(super) async fn a_list_pages_through_its_owners_sessions_only<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let changes = [("ann", 1), ("ann", 2), ("ann", 2), ("ann", 3), ("bob", 9)];
    store.commit(changes.map(|(subject, at)| created(subject, at, 0)).into()).await.unwrap();
    let query = Query { agent: Some("demo".into()), limit: 2, ..all_of(owner("ann")) };
    let times =
        |page: &[Listed]| page.iter().map(|session| session.summary.updated_at).collect::<Vec<_>>();

    let first = store.list(query.clone()).await.unwrap();
    let second =
        store.list(Query { after: Some((2, first[1].summary.id)), ..query.clone() }).await.unwrap();
    assert_eq!((times(&first), times(&second)), (vec![3, 2], vec![2, 1]));
    assert_ne!(first[1], second[0]);
    let metadata = [("time".into(), "3".into()), ("a.b\"".into(), "c".into())].into();
    assert_eq!(times(&store.list(Query { metadata, ..query.clone() }).await.unwrap()), [3]);
    assert_eq!(
        times(&store.list(Query { is_for_tenant: true, ..query.clone() }).await.unwrap()),
        [9, 3]
    );

    let odd = store.list(Query { cwd: Some("/1".into()), ..query.clone() }).await.unwrap();
    assert_eq!(times(&odd), [3, 1]);
    for owner in [
        Owner { issuer: "other".into(), ..owner("ann") },
        Owner { tenant: "other".into(), ..owner("ann") },
    ] {
        assert_eq!(store.list(Query { owner, ..query.clone() }).await.unwrap(), []);
    }
    assert_eq!(store.list(Query { agent: Some("other".into()), ..query }).await.unwrap(), []);
}

pub(super) async fn a_log_keeps_its_end<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let session = stored(&store, created("ann", 5, 0)).await;
    for piece in ["first ", "second ", "third ", "last"] {
        stored(&store, Change { log: piece.into(), ..Change::empty(session) }).await;
    }
    assert_eq!(store.log(session).await.unwrap(), b"third last");
}

pub(super) async fn erasing_removes_one_session_whole<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let kept = stored(&store, created("ann", 5, 1)).await;
    let result = TurnResult { turn: Some(1), response: "response".into(), may_retry: false };
    let whole = Change {
        log: "text".into(),
        checkpoint: Some(Checkpoint { state: Some(vec![1]), sandbox: None, seq: 0 }),
        results: vec![
            ("turn".into(), TurnResult { may_retry: true, ..result.clone() }),
            ("turn".into(), result.clone()),
        ],
        ..created("ann", 5, 1000)
    };
    let erased = stored(&store, whole).await;
    assert_eq!(store.turn_result(erased, "turn").await.unwrap(), Some(result));
    assert_eq!(store.turn_result(kept, "turn").await.unwrap(), None);
    store.erase(erased).await.unwrap();

    assert_eq!(store.session(erased).await.unwrap(), None);
    assert_eq!(store.read(erased, 1, 100).await.unwrap(), []);
    assert_eq!(store.log(erased).await.unwrap(), b"");
    assert_eq!(store.recovery(erased).await.unwrap(), None);
    assert_eq!(store.turn_result(erased, "turn").await.unwrap(), None);
    assert_eq!(store.session(kept).await.unwrap().unwrap().1.seq, 2);
}

pub(super) async fn a_recovery_has_the_latest_offset_and_the_inputs_not_yet_taken<S: Store>(
    open: impl Fn() -> S,
) {
    let (store, sandbox, mut first) = (open(), Some(SandboxId::random()), created("ann", 5, 2));
    let (later_rows, record) = (first.rows.split_off(1), *first.record.clone().unwrap());
    // This row's offset is that of an earlier sandbox.
    let session = stored(&store, Change { link_offset: 900, ..first }).await;
    let checkpoint = |state: Option<&str>, sandbox, seq| {
        Some(Checkpoint { state: state.map(Vec::from), sandbox, seq })
    };
    let inputs = vec![(1, vec![1]), (2, vec![2])];
    let recovery = |link_offset, inputs: &[_]| {
        Some(Recovery { state: "state".into(), link_offset, inputs: inputs.into() })
    };
    let change = || Change::empty(session);

    for (change, expected) in [
        (
            Change {
                checkpoint: checkpoint(Some("state"), sandbox, 2),
                link_offset: 10,
                inputs: inputs.clone(),
                ..change()
            },
            recovery(10, &inputs),
        ),
        (
            Change { rows: later_rows, link_offset: 20, inputs_taken: Some(1), ..change() },
            recovery(20, &inputs[1..]),
        ),
        (
            Change { checkpoint: checkpoint(Some("state"), None, 4), link_offset: 30, ..change() },
            recovery(30, &[]),
        ),
    ] {
        stored(&store, change).await;
        assert_eq!(store.recovery(session).await.unwrap(), expected);
    }
    assert_eq!(store.awake().await.unwrap(), [(record, None)]);
    stored(&store, Change { checkpoint: checkpoint(None, None, 4), ..change() }).await;
    assert_eq!(
        (store.awake().await.unwrap(), store.recovery(session).await.unwrap()),
        (vec![], None)
    );
}

pub(super) async fn a_shared_session_is_listed_within_its_tenant_only<S: Store>(
    open: impl Fn() -> S,
) {
    let store = open();
    let grants = vec![Grant { issuer: "iss".into(), subject: "bob".into(), access: Access::View }];
    let shared =
        stored(&store, Change { grants: Some(grants.clone()), ..created("ann", 5, 0) }).await;
    let own = stored(&store, created("bob", 3, 0)).await;
    let listed = async |owner| {
        let found = store.list(all_of(owner)).await.unwrap();
        Vec::from_iter(found.iter().map(|session| session.summary.id))
    };
    assert_eq!(
        (store.grants(shared).await.unwrap(), listed(owner("bob")).await),
        (grants, vec![shared, own])
    );
    assert_eq!(listed(Owner { tenant: "other".into(), ..owner("bob") }).await, []);
    assert_eq!(
        store.select(Selection::Unused { agent: "demo".into(), before: 5 }).await.unwrap(),
        [own]
    );
    assert_eq!(store.select(Selection::OfTenant("acme".into())).await.unwrap().len(), 2);

    stored(&store, Change { grants: Some(Vec::new()), ..Change::empty(shared) }).await;
    assert_eq!(listed(owner("bob")).await, [own]);
}

pub(super) async fn the_ledger_pages_by_its_filters_and_outlives_sessions<S: Store>(
    open: impl Fn() -> S,
) {
    let store = open();
    let (kept, erased) =
        (stored(&store, created("ann", 5, 0)).await, stored(&store, created("bob", 7, 0)).await);
    let usage = Usage {
        tokens: Tokens { input_tokens: 3, output_tokens: 4, ..Tokens::default() },
        ..Usage::default()
    };
    let lines = vec![
        Line::usage(&owner("ann"), kept, &usage),
        Line::audit(&owner("bob"), &"acme".into(), None, "tenant.update", serde_json::Value::Null),
        Line::usage(&owner("bob"), erased, &usage),
        Line::usage(&Owner { tenant: "other".into(), ..owner("bob") }, kept, &usage),
    ];
    stored(&store, Change { lines: lines.clone(), ..Change::empty(kept) }).await;
    store.erase(erased).await.unwrap();

    let all = lines_of(Book::Usage);
    let first = store.lines(LineQuery { limit: 1, ..all.clone() }).await.unwrap()[0].0;
    for (query, expected) in [
        (LineQuery { after: first, ..all.clone() }, &[2, 3][..]),
        (
            LineQuery { tenant: Some("acme".into()), subject: Some("bob".into()), ..all.clone() },
            &[2],
        ),
        (LineQuery { session: Some(kept), ..all.clone() }, &[0, 3]),
        (LineQuery { issuer: Some("other".into()), ..all.clone() }, &[]),
        (LineQuery { book: Book::Audit, ..all }, &[1]),
    ] {
        let found = store.lines(query).await.unwrap();
        assert!(
            found.iter().map(|(_, line)| line).eq(expected.iter().map(|at| &lines[*at])),
            "{found:?}"
        );
    }
    let sums = async |turn| {
        serde_json::to_value(store.tokens(erased, turn).await.unwrap()).unwrap()["outputTokens"]
            .take()
    };
    assert_eq!((sums(None).await, sums(Some(8)).await), (4.into(), 0.into()));
    let tenant = store.tenant("acme", ledger::day_of(lines[0].at)).await.unwrap();
    assert_eq!(
        (tenant.sessions, tenant.disk, tenant.tokens_by_day.iter().map(|day| day.1).sum()),
        (1, 5, 14u64)
    );
}

pub(super) async fn a_tenant_is_replaced_only_at_its_version_and_a_ticket_is_used_once<S: Store>(
    open: impl Fn() -> S,
) {
    let (store, line) = (
        open(),
        Line::audit(&owner("a\0b"), &"zeta".into(), None, "tenant.update", serde_json::Value::Null),
    );
    stored(&store, created("a\0b", 5, 0)).await;
    for (version, record, is_taken) in [(0, 1, true), (0, 2, false), (1, 3, true), (1, 4, false)] {
        assert_eq!(
            store.replace_tenant(("zeta", version), vec![record], line.clone()).await.unwrap(),
            is_taken
        );
    }
    let (tenant, audit) = (store.tenant("zeta", 0).await.unwrap(), lines_of(Book::Audit));
    assert_eq!(
        (tenant.sealed, tenant.version, store.lines(audit).await.unwrap().len()),
        (Some(vec![3]), 2, 2)
    );
    assert_eq!(store.tenant_names("", 9).await.unwrap(), ["acme", "zeta"]);
    for (ticket, is_first) in [(1, true), (2, true), (1, false)] {
        assert_eq!(store.use_ticket([ticket; 16], ledger::now() + 60_000).await.unwrap(), is_first);
    }
}

pub(super) async fn deliveries_are_due_in_order_with_a_share_for_each_tenant<S: Store>(
    open: impl Fn() -> S,
) {
    let delivery = |(id, tenant): (&str, &str)| Delivery {
        id: id.into(),
        tenant: tenant.into(),
        body: "{}".into(),
        tries: 0,
    };
    let deliveries =
        [("c", "acme"), ("b", "acme"), ("a", "acme"), ("d", "globex")].map(delivery).into();
    stored(&open(), Change { deliveries, ..created("ann", 5, 0) }).await;
    let (store, now) = (open(), ledger::now());
    let due = async |at| {
        Vec::from_iter(
            store
                .deliveries(at, 2)
                .await
                .unwrap()
                .iter()
                .map(|due| format!("{}{}", due.id, due.tries)),
        )
        .join(" ")
    };

    assert_eq!(due(now).await, "c0 b0 d0");
    store.reschedule("c", Some(now + 1000)).await.unwrap();
    store.reschedule("b", None).await.unwrap();
    assert_eq!(due(now).await, "a0 d0");
    assert_eq!(due(now + 1000).await, "c1 a0 d0");
}
