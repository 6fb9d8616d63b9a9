//! Black-box tests of the `acpgate` binary. `scripts/test` provides what they need.
//!
//! They run on the backend that `ACPGATE_TEST_BACKEND` names. Some modules need more, and the script can
//! leave those out by name.

#![allow(clippy::unwrap_used)]

mod abuse;
mod access;
mod agents;
mod as_root;
mod auth;
mod browser;
mod cancel;
mod cluster;
mod commands;
mod connect;
mod connections;
mod container;
mod discovery;
mod docker;
mod edge;
mod egress;
mod folders;
mod identity;
mod install;
mod interop;
mod kubernetes;
mod lifecycle;
mod manual;
mod model_route;
mod oidc;
mod permissions;
mod pool;
mod previews;
mod protocol;
mod pull;
mod questions;
mod quotas;
mod real;
mod reattach;
mod reload;
mod rest;
mod restart;
mod run;
mod setup;
mod streamable;
mod support;
mod tenants;
mod tools;
mod usage;
mod webhooks;
mod websocket_agent;
mod workspace;
