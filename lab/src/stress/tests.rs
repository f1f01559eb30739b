//! The checks that no broken invariant sets off.

use bellows_devices::Operation;
use bellows_devices::driver::Ring;
use bellows_devices::virtio::Memory;
use guest_mm::{ArenaId, Gpa};
use vm_memory::{Bytes, GuestAddress};

use super::driver::Drivers;
use super::*;
use crate::program::Span;
use crate::vcpus::native;

fn run() -> (Arc<Run>, Watch) {
    let (duration, timeout) = (Duration::from_millis(50), Duration::from_millis(200));
    let (index, kind) = (Default::default(), Kind::Native);
    Run::new(Settings { cpus: 1, index, duration, seed: 7, kind, timeout, saves: false, forks: true, limit: None })
}

#[test]
fn a_stall_fails_the_run_with_the_history_of_its_page() {
    let (run, watch) = run();
    let (_never, ever) = mpsc::channel::<()>();
    run.spawn("stuck".into(), move |run| {
        for (start, action) in [(0x5000, Action::Write), (0x6000, Action::Check)] {
            run.recorder.record(0, action, vec![native::range(Span { start, pages: 1 })], Duration::ZERO);
        }
        run.recorder.awaits(0, "a page", Some(Gpa::new(0x5008)));
        Ok(ever.recv()?)
    });
    let text = watch.finish("native", &[], |_, _| {}).to_string();
    assert!(text.contains("FAILED: stalled: vCPU 0 has waited") && text.contains("--seed 7 --forks"), "{text}");
    assert!(text.contains("write     0x5000..0x6000 by vCPU 0") && !text.contains("check"), "{text}");
}

#[test]
fn an_operation_that_never_ran_fails_the_run() {
    let (run, watch) = run();
    run.spawn("lazy".into(), |run| {
        run.recorder.record(0, Action::Check, Vec::new(), Duration::ZERO);
        while run.pause(TICK) {}
        Ok(())
    });
    let report = watch.finish("native", &[Action::Check, Action::Device(Operation::Unplug)], |_, _| {});
    assert!(!report.passed && report.failure.unwrap().cause.starts_with("never ran: unplug;"));
}

#[test]
fn a_run_goes_on_past_its_time_for_an_operation_that_has_yet_to_run() {
    let (run, watch) = Run::new(Settings { timeout: Duration::MAX, ..run().0.settings });
    run.spawn("slow".into(), |run| {
        if run.pause(run.settings.duration + 2 * TICK) {
            run.recorder.record(0, Action::Check, Vec::new(), Duration::ZERO);
        }
        while run.pause(TICK) {}
        Ok(())
    });
    let report = watch.finish("native", &[Action::Check], |_, _| {});
    assert!(report.passed, "{report}");
}

#[test]
fn a_size_that_the_guest_does_not_believe_fails_the_audit() {
    let space = native::vcpu_set(1, Default::default()).unwrap().space.unwrap();
    let (run, sizes) = (run().0, [ByteSize::new(crate::program::RAM), ByteSize::ZERO].map(Some));
    run.audit(&space, sizes).unwrap();
    space.arena(ArenaId(0)).inflate(&[9.into()]);
    assert!(run.audit(&space, sizes).unwrap_err().cause.contains("4096 bytes count as ballooned"));
}

#[test]
fn a_refused_access_fails_the_run_with_its_address() {
    let ((run, watch), space) = (run(), native::vcpu_set(1, Default::default()).unwrap().space.unwrap());
    trap::set(&run, &space).unwrap();
    run.spawn("stray".into(), move |_| {
        native::page(&space, 0x1_0000_3000)[1].store(1, Relaxed);
        Ok(())
    });
    assert_eq!(watch.finish("native", &[], |_, _| {}).failure.unwrap().address, Some(Gpa::new(0x1_0000_3008)));
}

#[test]
fn a_device_that_gives_up_fails_the_request_with_that_cause() {
    let space = native::vcpu_set(1, Default::default()).unwrap().space.unwrap();
    let vcpu = Memory::new(space.clone(), ArenaId(0), |error| panic!("{error}"));
    let (drivers, mut rng) = (Drivers::new(&space, &[], || vcpu.clone()).unwrap(), fastrand::Rng::with_seed(7));
    let page = [Span { start: 0x9000, pages: 1 }];
    drivers.balloon(&vcpu, &page, true, &mut rng).unwrap();
    drivers.balloon(&vcpu, &page, false, &mut rng).unwrap();
    // The driver's writes to its first ring are lost, so that the device sees the index go back.
    space.host_memory().write_obj(0_u16, GuestAddress(Ring::new(driver::QUEUES, 16).available_at() + 2)).unwrap();
    // A request that was served before the device looked at that ring has its answer.
    let error = (0..100).find_map(|_| drivers.balloon(&vcpu, &page, false, &mut rng).err()).unwrap();
    assert!(error.to_string().contains("demands a reset"), "{error}");
}
