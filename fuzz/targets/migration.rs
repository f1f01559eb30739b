//! Runs [`bellows_fuzz::migration`] under libFuzzer.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| drop(bellows_fuzz::migration(bytes)));
