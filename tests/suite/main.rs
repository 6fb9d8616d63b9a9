//! Black-box tests of the `acpgate` binary. `scripts/test` provides what they need.
//!
//! They run on the backend that `ACPGATE_TEST_BACKEND` names. The modules `docker`, `pull`, `real`,
//! `install`, `tools`, `oidc`, `interop` and `as_root` need more, so the script can leave them out by name.

#![allow(clippy::unwrap_used)]

mod abuse;
mod access;
mod agents;
mod as_root;
mod auth;
mod cancel;
mod commands;
mod connect;
mod connections;
mod discovery;
mod docker;
mod edge;
mod egress;
mod identity;
mod install;
mod interop;
mod lifecycle;
mod model_route;
mod oidc;
mod permissions;
mod pool;
mod protocol;
mod pull;
mod questions;
mod quotas;
mod real;
mod reattach;
mod reload;
mod restart;
mod run;
mod streamable;
mod support;
mod tenants;
mod tools;
mod usage;
mod websocket_agent;
