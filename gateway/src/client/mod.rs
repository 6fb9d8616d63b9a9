//! The commands that are clients of a gateway.

mod bridge;
pub(crate) mod connect;
mod folder;
mod mirror;
mod remote;
mod rest;
pub(crate) mod run;
pub(crate) mod sessions;

use anyhow::Result;

fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let thread = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = thread.block_on(command);
    // A read of stdin cannot be cancelled, and must not be waited for.
    thread.shutdown_background();
    result
}
