//! Text without a heap.

use core::ffi::CStr;
use core::fmt::{self, Write};

use crate::sys;

/// As `format!`, for a [`Text`].
macro_rules! text {
    ($($content:tt)*) => { $crate::text::Text::new(format_args!($($content)*)) };
}
pub(crate) use text;

/// A short string on the stack. What does not fit is cut off.
pub struct Text {
    bytes: [u8; 1024],
    len: usize,
}

impl Text {
    pub fn new(content: fmt::Arguments<'_>) -> Self {
        let mut text = Self { bytes: [0; 1024], len: 0 };
        let _ = text.write_fmt(content);
        text
    }

    pub fn append(&mut self, bytes: &[u8]) {
        let fits = bytes.len().min(self.bytes.len() - 1 - self.len);
        self.bytes[self.len..][..fits].copy_from_slice(&bytes[..fits]);
        self.len += fits;
    }

    pub fn truncate(&mut self, len: usize) {
        self.bytes[len..self.len].fill(0);
        self.len = len;
    }
}

impl core::ops::Deref for Text {
    type Target = CStr;

    fn deref(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }
}

impl Write for Text {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.append(text.as_bytes());
        Ok(())
    }
}

/// One line on standard error.
pub fn complain(line: fmt::Arguments<'_>) {
    let _ = sys::write_all(sys::stderr(), text!("{line}\n").to_bytes());
}

pub fn shown(text: &CStr) -> &str {
    text.to_str().unwrap_or("(not UTF-8)")
}

/// The strings in `bytes`, each of which ends in a zero.
pub fn strings(bytes: &[u8]) -> impl Iterator<Item = &CStr> {
    bytes.split_inclusive(|&byte| byte == 0).filter_map(|string| CStr::from_bytes_with_nul(string).ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_does_not_fit_is_cut_off_and_the_zero_stays() {
        assert_eq!(text!("{}", "x".repeat(2000)).count_bytes(), 1023);
        assert_eq!(Vec::from_iter(strings(b"a\0\0bc\0unfinished")), [c"a", c"", c"bc"]);
    }
}
