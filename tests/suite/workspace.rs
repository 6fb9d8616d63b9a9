//! A session's files, archives, diff and commands.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::*;

const TREE: &str = "mkdir -p 'süß/空 dir' empty; echo text >'süß/空 dir/é.txt'; echo 'echo ran' >run.sh; chmod 755 run.sh; ln -s ./run.sh link
    ln run.sh hard; long=$(printf 'long%.0s/' $(seq 40)); mkdir -p $long; echo deep >$long/file; ln -s $long/file far; : >nothing
    printf start >holes; truncate -s 3M holes; printf middle >>holes; truncate -s 5M holes";
const LISTING: &str = r"find . -mindepth 1 -printf '%y %p %l\n' | LC_ALL=C sort; find . -type f -printf '%p %m %Ts ' -exec cksum {} \; | LC_ALL=C sort";

async fn start(settings: &str) -> (Gateway, RestSession, tempfile::TempDir) {
    let gateway = Installation::layered(&[&with_shell(), settings]).start().await;
    let session = RestSession::create(&gateway, json!({})).await;
    (gateway, session, tempfile::tempdir().unwrap())
}

/// Uploads what `script` prints.
async fn upload(session: &RestSession, folder: impl AsRef<Path>, script: &str) -> String {
    let mut shell = std::process::Command::new("sh");
    let made =
        shell.args(["-ec", script]).env("LC_ALL", "C.UTF-8").current_dir(folder).output().unwrap();
    assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    session.text("PUT /archive", made.stdout).await
}

async fn download_into(session: &RestSession, folder: &Path, query: &str) {
    let archive = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&archive, session.bytes(&format!("GET /archive{query}"), "").await.1).unwrap();
    sh(folder, &format!("tar -xf {}", archive.path().display()));
}

#[tokio::test]
async fn archives_of_gnu_tar_and_bsdtar_unpack_alike_and_come_back_whole() {
    let (_gateway, session, folder) = start("").await;
    sh(&folder, TREE);
    let expected = sh(&folder, LISTING);
    for (script, query) in [
        ("tar -c .", ""),
        ("tar -cz *", "?gzip=true"),
        ("tar -cS .", ""),
        ("tar -c --format=pax .", ""),
        ("tar -c . | split -b 20K --filter=gzip", ""),
        ("bsdtar -cf - .", ""),
        ("bsdtar -czf - *", ""),
    ] {
        assert_eq!(upload(&session, &folder, script).await, "204 ", "{script}");
        assert_eq!(
            (session.sh(LISTING).await, session.sh("./link").await),
            (expected.clone(), "ran\n".into()),
            "{script}"
        );
        let back = tempfile::tempdir().unwrap();
        download_into(&session, back.path(), query).await;
        assert_eq!(sh(&back, LISTING), expected, "{script}");
        session.sh("rm -r ./*").await;
    }
}

#[tokio::test]
async fn a_bad_archive_is_refused_with_its_cause_and_leaves_nothing() {
    let (_gateway, session, folder) = start("limits.disk = '8MiB'").await;
    session.sh("ln -s $HOME theirs; mkdir kept").await;
    let before = session.sh(LISTING).await;
    sh(
        &folder,
        "echo a >a; echo b >b; ln -s /home/agent out; mkfifo pipe; head -c 9M /dev/zero >big; truncate -s 1G holes; head -c 2M /dev/zero >h; for i in 1 2 3 4; do ln h h$i; done",
    );
    for (script, refusal) in [
        ("tar -cP --transform s,b,../b, a b", "`..`"),
        ("tar -cP --transform s,b,/tmp/b, a b", "absolute"),
        ("tar -c --transform s,^b,out/b, a out b", "through a link"),
        ("tar -c --transform s,^b,theirs/b, a b", "is a link"),
        ("tar -cP --transform s,^h$,/etc/passwd,RS h h1", "absolute"),
        ("tar -c --transform s,b,kept, a b", "is a folder"),
        ("tar -c a pipe", "neither a file"),
        ("tar -cz a big", "413"),
        ("tar -cS a holes", "expands to more than 4.0 MiB"),
        ("bsdtar -cf - a holes", "413"),
        ("tar -c --transform s,^,$(printf d/%.0s $(seq 1100)), a", "413"),
        ("tar -c h h1 h2 h3 h4", "413"),
        ("tar -c a h | head -c 100000", "ends too early"),
        ("tar -c a b | head -c 1024", "ends too early"),
        ("tar -cz a b | head -c -8; printf 12345678", "checksum"),
        ("bsdtar --format zip -cf - a h", "not a whole tar"),
        ("true", "not a whole tar"),
    ] {
        assert_has(upload(&session, &folder, script).await, refusal);
        assert_eq!(
            session.sh(&format!("{LISTING}; find $HOME /tmp -name b")).await,
            before,
            "{script}"
        );
    }
}

#[tokio::test]
async fn files_are_listed_read_written_and_removed_in_a_sleeping_session_with_no_shell() {
    let gateway = Gateway::start("").await;
    let session = RestSession::create(&gateway, json!({})).await;
    let large = Vec::from_iter((0..3_000_000).map(|at: u32| (at % 251) as u8));
    for (name, content) in [
        ("src/a%20b.bin", large.clone()),
        ("src/-%C3%A9", vec![]),
        ("src/c", vec![]),
        ("src/d/e", vec![]),
    ] {
        assert_eq!(session.bytes(&format!("PUT /files/{name}"), content).await.0, 204);
    }
    session.sleep().await;
    assert_eq!(session.bytes("GET /files/src/a%20b.bin", "").await, (200, large));
    session.sleep().await;
    let listed = session.user.all(&session.line("GET /files/src?")[4..]).await;
    assert_eq!(
        Vec::from_iter(listed.iter().map(|entry| &entry["name"])),
        ["-é", "a b.bin", "c", "d"]
    );
    assert_eq!((&listed[1]["size"], &listed[3]["type"]), (&json!(3_000_000), &json!("directory")));

    for (line, answer) in [
        ("DELETE /files/src/d", "204"),
        ("GET /files/src/d/e", "404"),
        ("DELETE /files/src/d", "404"),
        ("PUT /files/src", "400"),
        ("PUT /files/src/c/below", "400"),
        ("DELETE /files/", "400"),
        ("GET /files/..%2Fetc%2Fpasswd", "`..`"),
        ("GET /files/%2Fetc%2Fpasswd", "absolute"),
        ("GET /files/a%00", "400"),
    ] {
        assert_has(session.text(line, "").await, answer);
    }
}

#[tokio::test]
async fn what_an_agent_has_planted_reads_and_runs_nothing_on_the_host() {
    let (gateway, session, folder) = start("").await;
    let (key, ran) = (gateway.path("data/token.key"), folder.path().join("ran"));
    let secret = std::fs::read_to_string(&key).unwrap();
    let touch = format!("touch {}", ran.display());
    session.sh(&format!(
        "ln -s {} key; ln -s ../../../token.key near; ln -s /etc etc; mkfifo pipe; echo x >a; echo '* filter=f diff=f' >.gitattributes; git init -q
        for setting in core.fsmonitor filter.f.clean diff.f.textconv diff.external; do git config $setting '{touch} /workspace/ran'; done",
        key.display()
    )).await;
    session.sleep().await;

    for (line, status) in [
        ("GET /files/key", 404),
        ("GET /files/near", 404),
        ("GET /files/etc/passwd", 400),
        ("GET /files/pipe", 400),
        ("PUT /files/etc/x", 400),
        ("GET /diff", 200),
        ("GET /archive", 200),
        ("POST /changes", 200),
        ("PUT /files/key", 204),
    ] {
        let answer = session.text(line, "").await;
        assert!(
            answer.starts_with(&status.to_string()) && !answer.contains(secret.trim()),
            "{line}: {answer}"
        );
    }
    assert_eq!(std::fs::read_to_string(key).unwrap(), secret);
    assert!(!ran.exists() && !gateway.workspace("ran").exists());
}

/// Writes, changes and removes files, links and folders at random.
fn disturb(root: &Path, rng: &mut StdRng) {
    const NAMES: [&str; 9] =
        ["a", "a.b", "a b", "ü", "q\"\\\t", "dir", "dir/x", "dir/sub/y", "dir-z"];
    for _ in 0..12 {
        let path = root.join(NAMES[rng.random_range(0..NAMES.len())]);
        let old = std::fs::read(&path).ok().filter(|_| !path.is_symlink()).unwrap_or_default();
        std::fs::remove_dir_all(&path).or_else(|_| std::fs::remove_file(&path)).ok();
        for folder in
            path.ancestors().skip(1).filter(|folder| folder.is_symlink() || folder.is_file())
        {
            std::fs::remove_file(folder).unwrap();
        }
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        let mut lines = Vec::from_iter(old.split_inclusive(|byte| *byte == b'\n').map(Vec::from));
        let content = match rng.random_range(0..10) {
            0 => continue,
            1 => {
                std::os::unix::fs::symlink(format!("nowhere{}", rng.random_range(0..2)), &path)
                    .unwrap();
                continue;
            }
            2 => Vec::from_iter((0..rng.random_range(0..300)).map(|_| rng.random())),
            3 => Vec::new(),
            4 => old,
            _ => {
                for _ in 0..rng.random_range(1..if lines.len() < 9 { 60 } else { 6 }) {
                    let at = rng.random_range(0..=lines.len());
                    let new = ["one\n", "two\r\n", "\n", "cr\ronly\n", "-- a\n", "open"]
                        .get(rng.random_range(0..9));
                    lines.splice(
                        at..lines.len().min(at + usize::from(new.is_none()) * 2),
                        new.map(|line| line.as_bytes().to_vec()),
                    );
                }
                lines.concat()
            }
        };
        std::fs::write(&path, content).unwrap();
        std::fs::set_permissions(
            &path,
            PermissionsExt::from_mode(if rng.random_ratio(1, 5) { 0o755 } else { 0o644 }),
        )
        .unwrap();
    }
}

#[tokio::test]
async fn git_applies_the_diff_of_any_change() {
    const FILES: &str =
        r"find . ! -type d -printf '%y %m %p %l\n' -type f -exec cksum {} \; | LC_ALL=C sort";
    let (gateway, session, folder) = start("").await;
    let (mut rng, patch, workspace) =
        (StdRng::seed_from_u64(1), gateway.path("patch"), gateway.workspace(""));
    for round in 0..60 {
        assert_eq!(upload(&session, &folder, "tar -cT /dev/null").await, "204 ");
        disturb(&workspace, &mut rng);
        std::fs::write(&patch, session.bytes("GET /diff", "").await.1).unwrap();
        sh(&folder, &format!("git apply --allow-empty --whitespace=nowarn {}", patch.display()));
        assert_eq!(sh(&folder, FILES), sh(&workspace, FILES), "round {round}");
    }
}

#[tokio::test]
async fn the_diff_leaves_out_new_files_that_are_ignored_and_keeps_its_start_after_the_first_turn() {
    let (_gateway, session, folder) = start("").await;
    upload(
        &session,
        &folder,
        r"printf '\357\273\277*.log\r\nbuild/\r\n' >.gitignore; echo 1 >kept.log; tar -c .",
    )
    .await;
    session.turn("sh echo 2 >kept.log; mkdir build; touch build/x new.log; git init -q").await;
    upload(&session, &folder, "echo later >later; tar -c later").await;
    session.sleep().await;
    let diff = session.text("GET /diff", "").await;
    let files = diff.split("diff --git ").skip(1).map(|part| part.lines().next().unwrap());
    assert_eq!(Vec::from_iter(files), ["a/kept.log b/kept.log", "a/later b/later"]);
}

#[tokio::test]
async fn a_command_gets_its_input_and_ends_at_its_timeout_or_when_its_caller_leaves() {
    let (gateway, session, _) = start("lifecycle.idle_ttl = '1s'").await;
    let exec = async |body| session.must("POST /exec", body).await;
    let ran = exec(
        json!({ "command": "sleep 2; wc -c; pwd >&2; exit 3", "stdin": "x".repeat(1_000_000) }),
    )
    .await;
    assert_eq!(
        ran,
        json!({ "exitCode": 3, "stdout": "1000000\n", "stderr": "/workspace\n", "timedOut": false, "truncated": false })
    );
    let ran = exec(json!({ "command": "seq 900000" })).await;
    assert!(ran["truncated"] == true && ran["stdout"].as_str().unwrap().ends_with("\n900000\n"));
    let ran = exec(json!({ "command": "echo begun; sleep 99 | cat", "timeoutMs": 1500, "stdin": "x".repeat(1_000_000) })).await;
    assert_eq!((&ran["timedOut"], &ran["stdout"]), (&json!(true), &json!("begun\n")));
    assert_has(session.text("POST /exec", r#"{"command":["none"]}"#).await, "cannot run none");

    let sleeps = || gateway.processes().iter().any(|(_, name)| name == "sleep");
    session.must("POST /prompts", json!({ "text": "wait" })).await;
    eventually("the first has been killed", async || !sleeps()).await;
    tokio::select! {
        _ = exec(json!({ "command": "sleep 999" })) => unreachable!(),
        () = eventually("it runs", async || sleeps()) => {}
    }
    eventually("it has been killed", async || !sleeps()).await;
}

#[tokio::test]
async fn a_host_folder_is_one_tenants_workspace_and_is_never_erased() {
    let folder = tempfile::tempdir().unwrap();
    sh(&folder, "chmod 777 .; echo theirs >old");
    let mounted =
        format!("agents.scripted.workspace = {{ source = {:?}, tenant = 'acme' }}", folder.path());
    let (gateway, session, _) = start(&mounted).await;
    assert_eq!(session.turn("read old\nwrite new ours").await["text"], "theirs\nwritten");
    assert_eq!(
        User::new(&gateway, "globex", "gus", "sessions").status("POST /v1/sessions").await,
        404
    );
    session.must("DELETE", Value::Null).await;
    until_asleep(&gateway).await;
    assert_eq!(sh(&folder, "cat old new"), "theirs\nours");

    let reader = RestSession::create(&gateway, json!({ "policy": "read-only" })).await;
    assert_eq!(
        (reader.bytes("GET /files/old", "").await.0, reader.bytes("DELETE /files/old", "").await.0),
        (200, 403)
    );
}
