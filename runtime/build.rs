//! Compiles the shim into a static program, which the library embeds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=shim");
    println!("cargo::rerun-if-changed=src/link/wire.rs");
    let var = |name| env::var(name).unwrap_or_else(|_| panic!("cargo sets {name}"));

    let mut rustc = Command::new(var("RUSTC"));
    rustc
        .args(["shim/main.rs", "--edition=2024", "--crate-name=shim"])
        .args(["-Copt-level=2", "-Cpanic=abort", "-Clto", "-Cstrip=symbols"])
        // Position-dependent code needs no relocation, so all shims share its pages.
        .args(["-Ctarget-feature=+crt-static", "-Crelocation-model=static"])
        .args(["--target", &var("TARGET"), "-o"])
        .arg(PathBuf::from(var("OUT_DIR")).join("shim"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    let status = rustc.status().expect("rustc starts");
    assert!(
        status.success(),
        "the shim did not build; it needs the static C library (libc6-dev or glibc-static)"
    );
}
