//! What every store must do. A store's own tests run it with [`suite`].

use super::*;
use crate::journal::{Kind, Page};

/// Makes a test of each case, given a function from a folder and a log limit to a store.
macro_rules! suite {
    ($open:expr) => {
        $crate::store::contract::suite!($open =>
            a_session_and_its_head_survive_reopening,
            reading_starts_at_the_row_that_holds_the_entry,
            a_commit_stores_everything_or_nothing,
            a_list_pages_through_its_owners_sessions_only,
            a_log_keeps_its_end,
            erasing_removes_one_session_whole
        );
    };
    ($open:expr => $($case:ident),*) => {$(
        #[tokio::test]
        async fn $case() {
            let dir = tempfile::tempdir().unwrap();
            $crate::store::contract::$case(|| $open(dir.path(), 10)).await;
        }
    )*};
}
pub(super) use suite;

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
        summary: Summary {
            id: session,
            cwd: format!("/{}", updated_at % 2),
            title: None,
            updated_at,
        },
        sealed: vec![1, 2, 3],
    };
    Change {
        session,
        record: Some(Box::new(record)),
        rows: rows.collect(),
        link_offset: 0,
        log: Vec::new(),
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
    let query =
        Query { owner: owner("ann"), agent: "demo".into(), cwd: None, after: None, limit: 2 };
    let times =
        |page: &[Summary]| page.iter().map(|session| session.updated_at).collect::<Vec<_>>();

    let first = store.list(query.clone()).await.unwrap();
    let second =
        store.list(Query { after: Some((2, first[1].id)), ..query.clone() }).await.unwrap();
    assert_eq!((times(&first), times(&second)), (vec![3, 2], vec![2, 1]));
    assert_ne!(first[1].id, second[0].id);

    let odd = store.list(Query { cwd: Some("/1".into()), ..query.clone() }).await.unwrap();
    assert_eq!(times(&odd), [3, 1]);
    for owner in [
        Owner { issuer: "other".into(), ..owner("ann") },
        Owner { tenant: "other".into(), ..owner("ann") },
    ] {
        assert_eq!(store.list(Query { owner, ..query.clone() }).await.unwrap(), []);
    }
    assert_eq!(store.list(Query { agent: "other".into(), ..query }).await.unwrap(), []);
}

pub(super) async fn a_log_keeps_its_end<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let session = stored(&store, created("ann", 5, 0)).await;
    for piece in ["first ", "second ", "third ", "last"] {
        stored(
            &store,
            Change { session, record: None, rows: Vec::new(), link_offset: 0, log: piece.into() },
        )
        .await;
    }
    assert_eq!(store.log(session).await.unwrap(), b"third last");
}

pub(super) async fn erasing_removes_one_session_whole<S: Store>(open: impl Fn() -> S) {
    let store = open();
    let kept = stored(&store, created("ann", 5, 1)).await;
    let erased = stored(&store, Change { log: "text".into(), ..created("ann", 5, 1000) }).await;
    store.erase(erased).await.unwrap();

    assert_eq!(store.session(erased).await.unwrap(), None);
    assert_eq!(store.read(erased, 1, 100).await.unwrap(), []);
    assert_eq!(store.log(erased).await.unwrap(), b"");
    assert_eq!(store.session(kept).await.unwrap().unwrap().1.seq, 2);
}
