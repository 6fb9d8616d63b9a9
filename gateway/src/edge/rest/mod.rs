//! The REST API. A handler's argument and result say how its request is read and its answer written,
//! and the OpenAPI document is made from the same types. The runtime decides who may do what.

mod agents;
mod input;
mod job;
mod openapi;
mod output;
mod people;
mod sessions;
mod tenants;
mod workspace;

use std::sync::LazyLock;

use acpgate_runtime::{Caller, Error, Result, Runtime};
use futures_util::future::BoxFuture;
use http::Method;
use pingora::protocols::http::ServerSession;

use input::Input;
pub(super) use openapi::DOCUMENT;
use openapi::Description;
use output::Output;

use super::{Edge, Outcome};
use crate::auth::Principal;

/// A request whose caller is known.
#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    edge: &'a Edge,
    runtime: &'a Runtime,
    principal: &'a Principal,
    caller: &'a Caller,
    /// What stands in the braces of its path.
    names: [&'a str; 2],
}

type Serve = for<'a> fn(Call<'a>, &'a mut ServerSession) -> BoxFuture<'a, Result<Outcome>>;

pub(super) struct Operation {
    pub(super) method: Method,
    pub(super) path: &'static str,
    name: &'static str,
    summary: &'static str,
    serve: Serve,
    describe: fn(&mut Description),
}

macro_rules! operations {
    ($($method:ident $path:literal $module:ident::$handler:ident $summary:literal;)*) => {
        vec![$(Operation {
            method: Method::$method,
            path: $path,
            name: stringify!($handler),
            summary: $summary,
            serve: |call, http| serve($module::$handler, call, http),
            describe: |description| describe($module::$handler, description),
        }),*]
    };
}

pub(super) static OPERATIONS: LazyLock<Vec<Operation>> = LazyLock::new(|| {
    operations! {
        GET "/v1/agents" agents::list_agents "The agents that the caller may use, and their state";
        GET "/v1/agents/{agent}/options" agents::agent_options "An agent's models, modes and options";

        POST "/v1/sessions" sessions::create_session "Make a session, and wait until it is ready";
        GET "/v1/sessions" sessions::list_sessions "List sessions, the last used first; `metadata.KEY=VALUE` filters by a label";
        GET "/v1/sessions/{session}" sessions::get_session "Show a session";
        DELETE "/v1/sessions/{session}" sessions::delete_session "Erase a session, with its history and files";
        POST "/v1/sessions/{session}/prompts" sessions::prompt "Begin a turn, or queue it";
        GET "/v1/sessions/{session}/turns/{turn}" sessions::get_turn "Show a turn";
        POST "/v1/sessions/{session}/cancel" sessions::cancel "Cancel the turn, and those that are queued";
        POST "/v1/sessions/{session}/close" sessions::close_session "Cancel the turn, and put the session to sleep";
        GET "/v1/sessions/{session}/events" sessions::follow_events "The session's history, and then what happens";
        GET "/v1/sessions/{session}/permissions" sessions::list_questions "The questions that wait for an answer";
        POST "/v1/sessions/{session}/permissions/{question}" sessions::answer_question "Answer a question";
        GET "/v1/sessions/{session}/logs" sessions::get_log "The end of the session's log";
        PUT "/v1/sessions/{session}/credentials" sessions::set_credentials "Set the secrets of routes, or with null remove them";
        POST "/v1/sessions/{session}/previews" sessions::open_preview "Get a link to a server in the sandbox";

        POST "/v1/sessions/{session}/exec" workspace::exec "Run a command in the workspace";
        GET "/v1/sessions/{session}/files" workspace::list_files "List the workspace";
        GET "/v1/sessions/{session}/files/{path}" workspace::read_file "Read a file, or list a folder";
        PUT "/v1/sessions/{session}/files/{path}" workspace::write_file "Write a file";
        DELETE "/v1/sessions/{session}/files/{path}" workspace::remove_file "Remove a file or a folder";
        GET "/v1/sessions/{session}/archive" workspace::download "The workspace as a tar archive";
        PUT "/v1/sessions/{session}/archive" workspace::upload "Lay a tar archive, plain or gzipped, over the workspace";
        POST "/v1/sessions/{session}/archive" workspace::upload "The same as PUT";
        GET "/v1/sessions/{session}/diff" workspace::diff "What has changed since the start, as a patch for `git apply`";
        POST "/v1/sessions/{session}/changes" workspace::changes "A tar archive of all that differs from a manifest";

        GET "/v1/sessions/{session}/shares" people::list_shares "Those whom the session is shared with";
        POST "/v1/sessions/{session}/shares" people::share "Share the session";
        DELETE "/v1/sessions/{session}/shares/{subject}" people::unshare "Take a share away";
        POST "/v1/tickets" people::issue_ticket "Get a ticket for a browser's WebSocket";
        POST "/v1/tenants/{tenant}/revocations" people::revoke "Revoke a subject or a token";
        DELETE "/v1/tenants/{tenant}/revocations/{revocation}" people::lift_revocation "Lift a revocation";

        GET "/v1/usage" tenants::usage "What has been used";
        GET "/v1/audit" tenants::audit "Who has done what";
        GET "/v1/tenants" tenants::list_tenants "List the tenants";
        GET "/v1/tenants/{tenant}" tenants::get_tenant "Show a tenant";
        PUT "/v1/tenants/{tenant}" tenants::set_tenant "Replace the settings that lie over the configuration's";
        DELETE "/v1/tenants/{tenant}" tenants::delete_tenant "Erase a tenant's sessions and secrets, and suspend it";
        PUT "/v1/tenants/{tenant}/model-keys/{agent}" tenants::set_model_key "Set the tenant's own model key";
        DELETE "/v1/tenants/{tenant}/model-keys/{agent}" tenants::remove_model_key "Remove that key";
        PUT "/v1/tenants/{tenant}/credentials/{route}" tenants::set_credential "Set the tenant's secret for a route";
        DELETE "/v1/tenants/{tenant}/credentials/{route}" tenants::remove_credential "Remove that secret";
        PUT "/v1/tenants/{tenant}/webhook" tenants::set_webhook "Set the tenant's webhook";
        DELETE "/v1/tenants/{tenant}/webhook" tenants::remove_webhook "Remove that webhook";
    }
});

fn serve<'a, I: Input<'a>, O: Output, F: Future<Output = Result<O>> + Send + 'a>(
    handler: fn(Call<'a>, I) -> F,
    call: Call<'a>,
    http: &'a mut ServerSession,
) -> BoxFuture<'a, Result<Outcome>> {
    Box::pin(async move {
        let input = I::read(call, &mut Some(http)).await?;
        Ok(handler(call, input).await?.into_outcome(call.principal))
    })
}

fn describe<'a, I: Input<'a>, O: Output, F: Future<Output = Result<O>>>(
    _: fn(Call<'a>, I) -> F,
    description: &mut Description,
) {
    I::describe(description);
    O::describe(description);
}

impl Operation {
    pub(super) async fn serve(
        &self,
        edge: &Edge,
        http: &mut ServerSession,
        principal: &Principal,
        names: [&str; 2],
    ) -> Result<Outcome> {
        (self.serve)(
            Call { edge, runtime: &edge.runtime, principal, caller: &principal.caller, names },
            http,
        )
        .await
    }
}

impl Call<'_> {
    /// Waits until a request that is still under way must end.
    async fn until_cut(self) -> Error {
        self.edge.until_cut(self.principal).await
    }
}
