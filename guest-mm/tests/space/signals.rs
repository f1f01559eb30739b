//! I5: a real access to forbidden memory raises a signal. Each case dies in a child process.

use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use super::*;

const CASE: &str = "GUEST_MM_FATAL_CASE";
const ARMED: &str = "about to touch";

/// Runs `case` once per config in a copy of this test, and expects its last step to be fatal.
fn expect_signal(configs: impl Iterator<Item = Config>, case: impl Fn(&AddressSpace) -> Gfn, writes: bool) {
    let test = std::thread::current().name().expect("the harness names its threads").to_owned();
    for (index, config) in configs.enumerate() {
        match std::env::var(CASE) {
            Ok(chosen) if chosen == index.to_string() => {
                let no_dump = rustix::process::DumpableBehavior::NotDumpable;
                rustix::process::set_dumpable_behavior(no_dump).unwrap();
                let space = build(&config);
                let page = case(&space);
                println!("{ARMED}");
                if writes { write(&space, [page], 9) } else { _ = read(&space, page) }
            }
            Ok(_) => {}
            Err(_) => {
                let mut child = Command::new(std::env::current_exe().unwrap());
                let output =
                    child.args([&test, "--exact", "--nocapture"]).env(CASE, index.to_string()).output().unwrap();
                assert!(String::from_utf8_lossy(&output.stdout).contains(ARMED), "{output:?}");
                assert!(matches!(output.status.signal(), Some(libc::SIGBUS | libc::SIGSEGV)), "{output:?}");
            }
        }
    }
}

#[test]
fn memory_that_was_never_plugged() {
    expect_signal(every_config(), |_| mib(HOTPLUG, 2).first(), false);
}

#[test]
fn an_emptied_slot() {
    let case = |space: &AddressSpace| {
        let range = mib(HOTPLUG + 2, 2);
        space.arena(A).plug(range).unwrap();
        write(space, range.iter(), 1);
        space.arena(A).unplug(range).unwrap();
        space.reclaim().unwrap();
        range.first()
    };
    expect_signal(every_config(), case, false);
}

#[test]
fn one_unplugged_page_of_a_huge_frame() {
    let case = |space: &AddressSpace| {
        write(space, mib(0, 8).iter(), 1);
        space.arena(A).unplug(page(1500.into())).unwrap();
        space.reclaim().unwrap();
        check(space, [1499.into(), 1501.into()], 1);
        1500.into()
    };
    expect_signal(every_config().filter(|config| config.paging == Some(Paging::Managed)), case, true);
}

/// Whether the page went before the kernel got its block or after, and whether or not the host can poison it.
#[test]
fn an_unplugged_page_beside_those_that_the_kernel_fills() {
    let case = |space: &AddressSpace| {
        let (hole, goes_first) = (Gfn::from(1500), space.index() == Design::default());
        let unplug = || space.arena(A).unplug(page(hole)).and_then(|()| space.reclaim()).unwrap();
        goes_first.then(unplug);
        write(space, [1400.into(), 1499.into()], 1);
        (!goes_first).then(unplug);
        write(space, [1501.into()], 1);
        assert_eq!(space.stats().unwrap().delegated == ByteSize::BLOCK, space.features().poison);
        hole
    };
    let configs = [true, false].into_iter().flat_map(|poison| {
        every_design().take(2).map(move |mut config| {
            config.features.poison = poison;
            config
        })
    });
    expect_signal(configs, case, false);
}

#[test]
fn a_protected_page_that_was_absent() {
    let case = |space: &AddressSpace| {
        space.arena(A).protect(mib(0, 8)).unwrap();
        mib(0, 8).iter().for_each(|page| assert_eq!(read(space, page), 0));
        1500.into()
    };
    expect_signal([config()].into_iter(), case, true);
}

#[test]
fn i11_a_protected_page_amid_fragments_that_are_discarded_in_spans() {
    let case = |space: &AddressSpace| {
        write(space, mib(0, 16).iter(), 1);
        space.arena(A).protect(page(1501.into())).unwrap();
        space.arena(A).inflate(&mib(0, 16).iter().step_by(2).collect::<Vec<_>>());
        space.reclaim().unwrap();
        assert!(space.stats().unwrap().shootdowns_issued < 300);
        check(space, [1501.into()], 1);
        1501.into()
    };
    expect_signal([config()].into_iter(), case, true);
}

#[test]
fn i11_a_protected_page_after_a_live_copy_and_in_its_clones() {
    let copy = |space: &AddressSpace| {
        write(space, mib(0, 8).iter(), 1);
        space.arena(A).protect(page(1501.into())).unwrap();
        super::snapshots::write_out(space.capture(guest_mm::Pace::Live).unwrap())
    };
    let case = |space: &AddressSpace| {
        if space.extents().iter().all(|extent| extent.1 == guest_mm::Extent::Ram) {
            copy(space);
        }
        write(space, [1500.into(), 1502.into()], 2);
        check(space, [1501.into()], 1);
        1501.into()
    };
    let saved = copy(&build(&config()));
    expect_signal([config(), saved.config(Paging::Managed), saved.config(Paging::SharedImage)].into_iter(), case, true);
}
