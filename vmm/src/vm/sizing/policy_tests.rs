//! The policy on a guest that boots with 256 MiB, and follows a request in a second.

use super::*;

const BOOT: u64 = 256;
const TICKS: u64 = 5;

fn auto() -> Means {
    Means { hotplug: Some((ByteSize::from_mib(4096), ByteSize::BLOCK)), ..Means::default() }
}

fn size(setting: Setting) -> u64 {
    BOOT + setting.plugged.mib() - setting.squeeze.mib()
}

/// The guest's size at each tick, as it uses so many MiB at each second. It must never run out, and must
/// have notice of each unplug.
fn play(seconds: u64, from: Setting, means: Means, is_pressed: bool, mut load: impl FnMut(f64) -> f64) -> Vec<u64> {
    let (mut policy, mut settings) = (Policy::new(), vec![from; TICKS as usize]);
    let mut assurances = Vec::<Option<ByteSize>>::new();
    let tick = |tick: u64| {
        let time = Duration::from_secs(tick) / TICKS as u32;
        let (used, setting, reached) =
            (load(time.as_secs_f64()) as u64, settings[settings.len() - 1], settings[tick as usize]);
        assert!(used < size(reached), "at {time:?} it needs {used} MiB, and has {reached:?}");
        let [spare, used] = [size(setting).saturating_sub(used), used].map(ByteSize::from_mib);
        // Linux starts a round of reports every 2 s at most.
        let (is_reached, reported) = (setting == reached, ByteSize::from_mib(if tick % 10 == 2 { 128 } else { 0 }));
        let is_blurred = setting.squeeze != reached.squeeze;
        let reading = Reading { time, setting, is_reached, is_blurred, spare, used, reported, is_pressed };
        let next = policy.decide(reading, means);
        if next.plugged < setting.plugged {
            let left = ByteSize::from_mib(size(next)).saturating_sub(used);
            let mut lately = assurances.iter().rev().take(TICKS as usize);
            assert!(lately.all(|assured| assured.is_some_and(|it| it.mib() <= left.mib() + 8)), "at {time:?}");
        }
        assurances.push(policy.assured());
        settings.push(next);
        size(reached)
    };
    (0..seconds * TICKS).map(tick).collect()
}

fn turns(sizes: &[u64]) -> usize {
    let moves = Vec::from_iter(sizes.windows(2).filter(|pair| pair[0] != pair[1]).map(|pair| pair[0] < pair[1]));
    moves.windows(2).filter(|pair| pair[0] != pair[1]).count()
}

#[test]
fn it_grows_ahead_of_the_guest_and_goes_back_to_the_boot_size_slowly() {
    for pace in [5.0, 40.0, 120.0] {
        let end = 700.0 / pace + 5.0;
        let load = |time: f64| 90.0 + if time < end { (time * pace).min(700.0) } else { 0.0 };
        let sizes = play(end as u64 + 90, Setting::default(), auto(), false, load);
        let (at, most) = (|time: f64| sizes[(time * TICKS as f64) as usize], *sizes.iter().max().unwrap());
        assert!(most < 1600 && at(end + 3.0) == most && at(end + 14.0) > 500, "at {pace} MiB/s: {sizes:?}");
        assert_eq!((turns(&sizes), sizes.last()), (1, Some(&BOOT)));
    }
}

#[test]
fn a_load_that_only_wavers_never_makes_it_grow_again() {
    let mut rng = fastrand::Rng::with_seed(1);
    for level in (100..1500).step_by(37) {
        let load = |time: f64| (90.0 + time * 50.0).min(level as f64) + rng.f64() * 6.0;
        let sizes = play(1200, Setting::default(), auto(), false, load);
        assert!(turns(&sizes) <= 1 && sizes[200..].is_sorted_by(|a, b| a >= b), "at {level} MiB");
    }
}

#[test]
fn pages_that_are_being_reported_do_not_count_as_used() {
    // Each reading is what seems used, and the largest report around it.
    let plugs = |readings: &[(u64, u64)]| {
        let mut policy = Policy::new();
        (0..).zip(readings).any(|(tick, &(used, reported))| {
            let [spare, used, reported] = [BOOT - used, used, reported].map(ByteSize::from_mib);
            let time = Duration::from_secs(tick) / TICKS as u32;
            policy.decide(Reading { time, spare, used, reported, ..Reading::default() }, auto()) != Setting::default()
        })
    };
    assert!(!plugs(&[(90, 0), (218, 128), (150, 128), (90, 60), (90, 0)]));
    assert!(!plugs(&[(218, 128), (90, 128), (90, 0)]));
    assert!(plugs(&[(90, 0), (218, 2)]) && plugs(&[(250, 2)]));
    assert!(plugs(&[(90, 0), (218, 128), (218, 0)]));
    // A steady burst is met as early as without a report.
    assert!([(0, 0), (128, 0), (0, 128)].iter().all(|&(first, second)| plugs(&[(90, 0), (114, first), (138, second)])));
}

#[test]
fn a_burst_that_could_be_a_report_puts_a_shrink_off() {
    let setting = Setting { plugged: ByteSize::from_mib(512), ..Setting::default() };
    for (burst, shrinks) in [(0, true), (128, false)] {
        let mut policy = Policy::new();
        let mut decide = |seconds, used: u64, reported| {
            let [spare, used, reported] = [size(setting) - used, used, reported].map(ByteSize::from_mib);
            let time = Duration::from_secs(seconds);
            policy.decide(
                Reading { time, setting, is_reached: true, spare, used, reported, is_pressed: true, is_blurred: false },
                auto(),
            )
        };
        assert_eq!([0, 1].map(|seconds| decide(seconds, 90, 0)), [setting; 2]);
        assert_eq!(decide(2, 90 + burst, 128) != setting, shrinks);
    }
}

#[test]
fn a_load_that_comes_and_goes_is_soon_left_its_peak() {
    for period in [30.0, 60.0, 90.0] {
        let load = |time: f64| 90.0 + if time % period < 12.0 { time % period * 40.0 } else { 0.0 };
        let sizes = play(3600, Setting::default(), auto(), false, load);
        assert!(turns(&sizes) <= 8 && turns(&sizes[3000..]) == 0, "every {period} s: {} turns", turns(&sizes));
    }
}

#[test]
fn near_the_limit_the_guest_gives_up_what_it_can_spare_and_gets_it_back_when_it_needs_it() {
    let (from, limit) = (Setting { plugged: ByteSize::from_mib(768), ..Setting::default() }, 300);
    for hotplug in [None, auto().hotplug] {
        let means =
            Means { hotplug, balloon: Some((ByteSize::from_mib(BOOT), ByteSize::from_mib(limit))), is_limited: true };
        let sizes = play(60, from, means, true, |time| 90.0 + ((time - 20.0) * 40.0).clamp(0.0, 800.0));
        assert_eq!(sizes[25], if hotplug.is_some() { BOOT } else { limit });
        assert!(turns(&sizes[..200]) == 1 && sizes[200] >= 1000);
        assert_eq!(play(9, from, means, false, |_| 90.0).last(), Some(&1024));
    }
}

#[test]
fn under_a_limit_a_fill_at_any_speed_gets_little_more_than_it_needs() {
    for pace in [5, 40, 120, 500, 5000] {
        let (mut policy, means) = (Policy::new(), Means { is_limited: true, ..auto() });
        let (mut setting, mut used) = (Setting::default(), 60);
        for tick in 0..60 * TICKS {
            let (time, spare) = (Duration::from_secs(tick) / TICKS as u32, size(setting) - used);
            let [spare, seen] = [spare, used].map(ByteSize::from_mib);
            let reading = Reading { time, setting, is_reached: true, spare, used: seen, ..Reading::default() };
            // The agent holds a program back that would leave less than this.
            used = (used + pace / TICKS).min(60 + 240).min(size(setting) - 48);
            setting = policy.decide(reading, means);
            assert!(size(setting) <= 580, "at {pace} MiB/s it has {} MiB", size(setting));
        }
        assert_eq!(used, 60 + 240);
    }
}
