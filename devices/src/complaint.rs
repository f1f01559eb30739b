//! Warnings that a guest can cause at will, and that must not fill the log (I9).

/// Warns the 1st, 2nd, 4th, 8th... time that this place is reached.
macro_rules! complain {
    ($($message:tt)*) => {{
        static TIMES: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(0);
        // Relaxed: only the log depends on it.
        match TIMES.fetch_add(1, std::sync::atomic::Ordering::Relaxed) + 1 {
            1 => tracing::warn!($($message)*),
            times if times.is_power_of_two() => tracing::warn!("{} ({times} times)", format_args!($($message)*)),
            _ => {}
        }
    }};
}

pub(crate) use complain;
