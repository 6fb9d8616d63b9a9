//! Fuzzes the link's decoder.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| acpgate_runtime::fuzz::link(bytes));
