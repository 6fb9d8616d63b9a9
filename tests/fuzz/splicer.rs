//! Fuzzes the frame splicer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| acpgate_runtime::fuzz::splicer(bytes));
