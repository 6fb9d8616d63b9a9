//! Cloning a session's repository and running its setup command, inside its sandbox.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::link::errand::Transcript;
use crate::session::machine::{Preparation, Prepared};
use crate::session::wishes::Git;
use crate::settings::AgentSpec;
use crate::{Occupancy, Reason, Result};

const USUAL_TIMEOUT: Duration = Duration::from_secs(10 * 60);
const MAX_TIMEOUT: Duration = Duration::from_secs(2 * 60 * 60);
/// How much of a command's output its error quotes.
const QUOTE: usize = 2048;
const USUAL_AUTHOR: (&str, &str) = ("acpgate agent", "agent@acpgate.invalid");
/// Its arguments are the URL, the revision, and the author's name and address.
const CLONE: &str = r#"
export GIT_TERMINAL_PROMPT=0
git config --global user.name "$3"
git config --global user.email "$4"
git clone --quiet -- "$1" .
[ -z "$2" ] || git checkout --quiet "$2" -- 2>/dev/null ||
    { git fetch --quiet origin "$2"; git checkout --quiet FETCH_HEAD; }
git rev-parse --quiet --verify HEAD || true
"#;

pub(super) async fn run(
    sandbox: Arc<Occupancy>,
    spec: Arc<AgentSpec>,
    Preparation { git, setup }: Preparation,
) -> Prepared {
    let (mut steps, mut base_commit) = (Steps { sandbox, log: Vec::new() }, None);
    let outcome = async {
        if let Some(Git { url, revision, author }) = &git {
            let (name, email) = author.as_ref().map_or(USUAL_AUTHOR, |author| author.parts());
            let clone = vec![
                "sh",
                "-ec",
                CLONE,
                "sh",
                url.as_str(),
                revision.as_deref().unwrap_or_default(),
                name,
                email,
            ];
            let commit = steps.run("cloning the repository", clone, false, USUAL_TIMEOUT).await?;
            base_commit =
                Some(commit.chars().take_while(char::is_ascii_hexdigit).take(64).collect());
            let mark = spec.own_command(&["workspace", "mark"]);
            steps.run("noting the start of the workspace", mark, true, USUAL_TIMEOUT).await?;
        }
        if let Some((command, millis)) = setup.as_ref().map(|setup| setup.parts()) {
            let limit = millis
                .map_or(USUAL_TIMEOUT, |millis| Duration::from_millis(millis.into()))
                .min(MAX_TIMEOUT);
            steps.run("the setup command", vec!["sh", "-c", command], false, limit).await?;
        }
        Ok(setup.is_some())
    };
    Prepared { outcome: outcome.await, base_commit, log: steps.log }
}

struct Steps {
    sandbox: Arc<Occupancy>,
    log: Vec<u8>,
}

impl Steps {
    /// Returns the command's stdout.
    async fn run(
        &mut self,
        what: &str,
        command: Vec<&str>,
        is_bare: bool,
        limit: Duration,
    ) -> Result<String> {
        let mut transcript = Transcript::default();
        let running = async {
            let mut process = self.sandbox.standby.run(command, is_bare).await?;
            process.input.end().await;
            process.output.finish(&mut transcript).await
        };
        let problem = match timeout(limit, running).await {
            Ok(Ok(0)) => None,
            Ok(Ok(status)) => Some(format!("exited with code {status}")),
            Ok(Err(error)) => Some(format!("failed: {}", error.message)),
            Err(_) => Some(format!("took longer than {}", humantime::format_duration(limit))),
        };
        let (stdout, stderr, _) = transcript.into_texts();
        let printed = format!("{stdout}{stderr}");
        self.log.extend(format!("acpgate: {what}\n{printed}").bytes());
        let end = printed[printed.ceil_char_boundary(printed.len().saturating_sub(QUOTE))..].trim();
        problem.map_or(Ok(stdout), |problem| {
            Err(Reason::SetupFailed.because(format!("{what} {problem}. {end}").trim_end()))
        })
    }
}
