//! A session's home and workspace in the object store. They are packed and unpacked in its sandbox.
//!
//! A snapshot's key is new and rises with the epoch, and it counts once the lease names it. So an owner
//! that has been replaced can overwrite nothing, and removes only what is older than its own.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{Stream, StreamExt, TryStreamExt, future};
use object_store::aws::AmazonS3Builder;
use object_store::buffered::BufWriter;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{Certificate, ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use tokio::io::AsyncWriteExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::{ClusterSettings, Lease};
use crate::link::errand::{Printed, Process, Transcript};
use crate::settings::AgentSpec;
use crate::store::postgres::{Fields, sql};
use crate::tail::excerpt;
use crate::{Context, Error, Occupancy, Reason, Result, WORKSPACE, ledger};

/// Each holds up to three parts in memory.
const UPLOADS_AT_ONCE: usize = 16;
const PART: usize = 8 * 1024 * 1024;
const SILENCE: Duration = Duration::from_secs(60);
const MAX_TIME: Duration = Duration::from_secs(30 * 60);
const UNAVAILABLE: &str = "the store of snapshots failed";

pub(super) struct Snapshots {
    store: Arc<dyn ObjectStore>,
    uploads: Semaphore,
}

/// What this owner knows of the last snapshot.
#[derive(Clone)]
pub(super) struct Saved {
    at: Option<u64>,
    /// The sandbox's own word for the state of its files.
    stamp: String,
    tries: u32,
}

impl Saved {
    pub(super) fn new(at: Option<u64>) -> Self {
        Self { at, stamp: String::new(), tries: 0 }
    }
}

/// One that is dropped with its writer is aborted, since the store would keep its parts.
struct Upload<'a> {
    writer: Option<BufWriter>,
    size: u64,
    place: Option<SemaphorePermit<'a>>,
}

impl Drop for Upload<'_> {
    fn drop(&mut self) {
        if let Some(mut writer) = self.writer.take() {
            tokio::spawn(async move { writer.abort().await });
        }
    }
}

impl Snapshots {
    pub(super) fn open(
        ClusterSettings { snapshots: url, roots, .. }: &ClusterSettings,
    ) -> Result<Self> {
        let open = || -> Result<Arc<dyn ObjectStore>, Box<dyn std::error::Error>> {
            if let (Ok(folder), "file") = (url.to_file_path(), url.scheme()) {
                std::fs::create_dir_all(&folder)?;
                return Ok(Arc::new(
                    LocalFileSystem::new_with_prefix(folder)?
                        .with_automatic_cleanup(true)
                        .with_fsync(true),
                ));
            }
            let mut options =
                ClientOptions::new().with_timeout_disabled().with_read_timeout(SILENCE);
            for root in roots {
                options = options.with_root_certificate(Certificate::from_der(root)?);
            }
            let retry = RetryConfig { max_retries: 3, ..RetryConfig::default() };
            let variables = std::env::vars().filter(|(name, _)| name.starts_with("AWS_"));
            let variables = variables
                .filter_map(|(name, value)| Some((name.to_lowercase().parse().ok()?, value)));
            let s3 = variables
                .fold(AmazonS3Builder::new().with_client_options(options), |s3, (key, value)| {
                    s3.with_config(key, value.trim())
                });
            Ok(Arc::new(PrefixStore::new(
                s3.with_url(url.as_str()).with_retry(retry).build()?,
                Path::from_url_path(url.path())?,
            )))
        };
        Ok(Self {
            store: open().or_fail(Reason::StoreFailed, "cluster.snapshots cannot be used")?,
            uploads: Semaphore::new(UPLOADS_AT_ONCE),
        })
    }
}

impl Lease {
    /// When the last snapshot was known to have all the files.
    pub(crate) fn saved_at(&self) -> Option<u64> {
        self.saved.lock().at
    }

    /// Makes a snapshot, unless nothing has changed, and returns the size of the files. A failure of
    /// the object store, and no other, has the reason [`Reason::StoreFailed`].
    pub(crate) async fn save(
        &self,
        sandbox: &Occupancy,
        spec: &AgentSpec,
        max_size: u64,
    ) -> Result<u64> {
        let (began, Saved { stamp, tries, .. }) = (ledger::now(), self.saved.lock().clone());
        self.saved.lock().tries += 1;
        let key = Path::from(format!("{}/{:016x}-{tries:08x}.tar.zst", self.session, self.epoch));
        let mut process = run(sandbox, spec, &["save", "--unless", &stamp]).await?;
        let writer =
            BufWriter::with_capacity(self.cluster.snapshots.store.clone(), key.clone(), PART);
        let mut upload =
            Upload { writer: Some(writer.with_max_concurrency(2)), size: 0, place: None };
        let copied = timeout(MAX_TIME, self.copy(&mut process, &mut upload, max_size)).await;
        let said = copied.unwrap_or_else(|_| Err(failed("it took too long")))?;
        let (stamp, size) =
            said.trim().split_once(' ').ok_or_else(|| failed("it gave no stamp"))?;
        if let Some(mut writer) = upload.writer.take_if(|_| upload.size > 0) {
            writer.shutdown().await.or_fail(Reason::StoreFailed, UNAVAILABLE)?;
            let publish = "UPDATE leases SET snapshot = $3, saved_at = $4 WHERE session = $1 AND node = $2 RETURNING 1";
            self.write(sql!(publish, self.session, self.cluster.node(), key.to_string(), began))
                .await?;
            self.erase_before(Some(&key)).await.ok();
        }
        let saved = &mut *self.saved.lock();
        (saved.at, saved.stamp) =
            (Some(began), stamp.chars().filter(char::is_ascii_hexdigit).take(64).collect());
        Ok(size.parse().unwrap_or(0).min(max_size))
    }

    /// Returns what the sandbox has said beside the snapshot.
    async fn copy<'a>(
        &'a self,
        process: &mut Process,
        upload: &mut Upload<'a>,
        max_size: u64,
    ) -> Result<String> {
        let (mut said, writer) =
            (Transcript::default(), upload.writer.as_mut().expect("it has only begun"));
        loop {
            let printed = timeout(SILENCE, process.output.next()).await;
            match printed.map_err(|_| failed("it fell silent"))?? {
                Printed::Stdout(piece) => {
                    upload.size += piece.len() as u64;
                    if upload.size > max_size {
                        return Err(failed("the files are too large"));
                    } else if upload.size > PART as u64 / 8 && upload.place.is_none() {
                        upload.place = self.cluster.snapshots.uploads.acquire().await.ok();
                    }
                    writer.put(piece).await.or_fail(Reason::StoreFailed, UNAVAILABLE)?;
                }
                Printed::Stderr(text) => said.stderr.push(&text),
                Printed::Exited(0) => return Ok(said.into_texts().1),
                Printed::Exited(_) => return Err(failed(&said.into_texts().1)),
            }
        }
    }

    /// Fills a new sandbox from the last snapshot, if there is one.
    pub(crate) async fn restore(&self, sandbox: &Occupancy, spec: &AgentSpec) -> Result<()> {
        let found = self
            .cluster
            .db
            .rows(sql!("SELECT snapshot FROM leases WHERE session = $1", self.session))
            .await?;
        let Some(key) = found.first().and_then(|row| row.field::<Option<String>>("snapshot"))
        else {
            return Ok(());
        };
        let unavailable = |error| {
            Reason::StoreFailed
                .because("the session's snapshot cannot be read")
                .with_detail(error)
                .retry_after(Duration::from_secs(5))
        };
        let store = &self.cluster.snapshots.store;
        let found = match store.get(&key.into()).await {
            // The database has been restored to an earlier time than the bucket.
            Err(object_store::Error::NotFound { .. }) => {
                let keys: Vec<_> = self.keys().try_collect().await.map_err(unavailable)?;
                let missing = || {
                    Reason::StoreFailed.because("the session's snapshot is missing from the bucket")
                };
                store.get(keys.iter().max().ok_or_else(missing)?).await
            }
            found => found,
        };
        let mut pieces = found.map_err(unavailable)?.into_stream();
        let (Process { input, output, .. }, mut said) =
            (&mut run(sandbox, spec, &["restore"]).await?, Transcript::default());
        let feeding = async {
            while let Some(piece) = pieces.try_next().await.map_err(unavailable)?
                && input.write(&piece).await.is_ok()
            {}
            input.end().await;
            Ok(())
        };
        let restoring =
            timeout(MAX_TIME, future::try_join(feeding, output.finish(&mut said))).await;
        match restoring.unwrap_or_else(|_| Err(failed("it took too long")))? {
            ((), 0) => Ok(()),
            _ => Err(failed(&said.into_texts().1)),
        }
    }

    pub(super) async fn erase_snapshots(&self) -> Result<()> {
        self.erase_before(None).await
    }

    fn keys(&self) -> impl Stream<Item = object_store::Result<Path>> + use<> {
        self.cluster
            .snapshots
            .store
            .list(Some(&self.session.to_string().into()))
            .map_ok(|object| object.location)
    }

    async fn erase_before(&self, kept: Option<&Path>) -> Result<()> {
        let (store, kept) = (&self.cluster.snapshots.store, kept.cloned());
        let old = self
            .keys()
            .try_filter(move |key| future::ready(kept.as_ref().is_none_or(|kept| key < kept)));
        store
            .delete_stream(old.boxed())
            .map_ok(drop)
            .try_collect()
            .await
            .or_fail(Reason::StoreFailed, UNAVAILABLE)
    }
}

async fn run(sandbox: &Occupancy, spec: &AgentSpec, words: &[&str]) -> Result<Process> {
    let mounts = spec.mounts.iter().filter_map(|mount| mount.target.to_str());
    let mounts = Vec::from_iter(mounts.chain(spec.workspace.as_ref().map(|_| WORKSPACE)));
    sandbox.standby.run(spec.own_command(&[&["workspace"], words, &mounts].concat()), true).await
}

fn failed(why: &str) -> Error {
    Reason::AgentStartFailed
        .because(format!("the sandbox failed at the session's snapshot: {}", excerpt(why.trim())))
}
