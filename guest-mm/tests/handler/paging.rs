//! What a fault brings in.

use super::*;

#[test]
fn a_stream_takes_few_faults_in_either_direction() {
    let (_, file) = memory_file();
    for descending in [false, true] {
        let monitor = Monitor::new();
        let serving = Serving::start(monitor.handler(&file));
        monitor.check((0..PAGES).map(|page| if descending { PAGES - 1 - page } else { page }));
        let served = serving.end();
        assert!(served.faults < 64 && served.filled == file.size(), "{served:?}");
    }
}

#[test]
fn scattered_faults_bring_one_page_each() {
    let monitor = Monitor::new();
    let serving = Serving::start(monitor.handler(&memory_file().1));
    monitor.check((0..PAGES).step_by(32));
    assert_eq!([serving.end().faults, monitor.resident()], [PAGES / 32; 2]);
}

#[test]
fn removed_pages_stay_out_of_every_window_and_then_read_as_zeros() {
    let monitor = Monitor::new();
    let serving = Serving::start(monitor.handler(&memory_file().1));
    let gone = |page: &u64| (5..15).contains(page) || (7000..7600).contains(page);
    monitor.check(0..10);
    monitor.discard(5, 10);
    monitor.0.arena(ArenaId(0)).inflate(&Vec::from_iter(pages(7000, 600).iter()));
    monitor.0.reclaim().unwrap();
    monitor.check((0..PAGES).filter(|page| !gone(page)));
    assert_eq!(monitor.resident(), PAGES - 610);
    monitor.0.arena(ArenaId(0)).deflate(&Vec::from_iter(pages(7000, 600).iter()));
    (0..PAGES).filter(gone).for_each(|page| assert_eq!(monitor.read(page), 0));
    assert_eq!(serving.end().removed.pages(), 610);
}

#[test]
fn a_window_never_replaces_what_the_guest_wrote() {
    let monitor = Monitor::new();
    let _serving = Serving::start(monitor.handler(&memory_file().1));
    monitor.discard(4000, 100);
    (0..PAGES).step_by(37).for_each(|page| monitor.write(page, 7));
    for page in 0..PAGES {
        let unwritten = if (4000..4100).contains(&page) { 0 } else { saved(page) };
        assert_eq!(monitor.read(page), if page % 37 == 0 { 7 } else { unwritten });
    }
}

/// The hugetlb pool is usually empty, so small pages stand in.
#[test]
fn huge_pages_are_filled_and_removed_whole() {
    let monitor = Monitor::new();
    let mut regions = monitor.0.mapped_regions();
    regions.iter_mut().for_each(|region| region.page_size = ByteSize::BLOCK);
    let serving = Serving::start(Handler::new(&memory_file().1, monitor.uffd(), &regions).unwrap());
    monitor.check((0..1536).rev());
    monitor.discard(512, 512);
    assert_eq!(monitor.read(600), 0);
    let served = serving.end();
    assert_eq!([served.faults, served.filled.mib()], [4, 8]);
}

#[test]
fn an_unreadable_page_is_an_error_only_when_it_is_needed() {
    let ((writer, file), monitor) = (memory_file(), Monitor::new());
    let Serving(_running, serving) = Serving::start(monitor.handler(&file));
    writer.set_len(700 * PAGE).unwrap();
    monitor.check(0..700);
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| monitor.read(700));
        let error = serving.join().unwrap().unwrap_err();
        assert!(matches!(error, HandlerError::Read { offset, .. } if offset == 700 * PAGE), "{error:?}");
        assert!(!reader.is_finished());
        // The first fault's message is spent, so it takes a second one to release the reader.
        let _serving = Serving::start(monitor.handler(&memory_file().1));
        monitor.check([700]);
    });
}
