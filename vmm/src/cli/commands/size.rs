//! Sizes as people write them.

use guest_mm::ByteSize;

/// A number and a unit, which is binary however it is spelt. The size must be whole MiB.
pub(super) fn parse(text: &str) -> Result<ByteSize, &'static str> {
    const FORM: &str = "write a number and a unit, such as 512M or 1.5G";
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').ok_or(FORM)?);
    let shift = match unit.trim_start() {
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        "t" | "tb" | "tib" => 40,
        _ => return Err(FORM),
    };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u64 = format!("{whole}{fraction}").parse().map_err(|_| FORM)?;
    let (scaled, scale) = (u128::from(digits) << shift, 10u128.checked_pow(fraction.len() as u32).ok_or(FORM)?);
    if digits == 0 || !scaled.is_multiple_of(scale.saturating_mul(1 << 20)) {
        return Err("choose a whole number of MiB, and at least 1M");
    }
    u64::try_from(scaled / scale).map(ByteSize::new).map_err(|_| "no machine has that much: choose less")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_spelling_is_understood() {
        for text in ["512M", "512MiB", "512mb", " 512 m ", "0.5G", ".5g", "524288K", "512.00M"] {
            assert_eq!(parse(text), Ok(ByteSize::from_mib(512)), "{text}");
        }
    }

    #[test]
    fn the_rest_is_refused() {
        for text in ["", "512", "M", "0M", "-1G", "1.1G", "1.2.3G", "1e3M", "4K", "1,5G", "99999999999T", "5µ"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
