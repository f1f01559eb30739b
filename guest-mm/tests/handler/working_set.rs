//! Recording and prefetch.

use std::io;
use std::sync::mpsc;

use guest_mm::WorkingSet;

use super::*;

pub fn record(file: &MemoryFile, touched: impl Iterator<Item = u64>) -> File {
    let (monitor, set) = (Monitor::new(), tempfile::tempfile().unwrap());
    let mut handler = monitor.handler(file);
    let (recorder, _serving) = (handler.record(), Serving::start(handler));
    monitor.check(touched);
    recorder.finish(&set).unwrap();
    set
}

pub fn open(set: &File, file: &MemoryFile) -> WorkingSet {
    WorkingSet::open(set.try_clone().unwrap(), file.tag()).unwrap()
}

fn prefetch(monitor: &Monitor, set: &File, file: &MemoryFile) -> (Serving, io::Result<()>) {
    let (mut handler, (ended, end)) = (monitor.handler(file), mpsc::channel());
    handler.prefetch(open(set, file), move |outcome| ended.send(outcome).unwrap());
    (Serving::start(handler), end.recv().unwrap())
}

fn touched() -> impl Iterator<Item = u64> {
    (0..600).chain((600..PAGES).step_by(7)).filter(|&page| saved(page) != 0)
}

#[test]
fn a_prefetched_guest_has_just_what_was_recorded_and_takes_no_fault() {
    let ((_, file), monitor) = (memory_file(), Monitor::new());
    let (serving, outcome) = prefetch(&monitor, &record(&file, touched()), &file);
    outcome.unwrap();
    monitor.check(touched());
    assert_eq!([serving.end().faults, monitor.resident()], [0, touched().count() as u64]);
}

#[test]
fn a_damaged_set_harms_nothing() {
    let ((_, file), monitor) = (memory_file(), Monitor::new());
    let set = record(&file, touched());
    set.write_all_at(b"damage", set.metadata().unwrap().len() - PAGE).unwrap();
    let (_serving, outcome) = prefetch(&monitor, &set, &file);
    assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::InvalidData);
    monitor.check(0..PAGES);
}

#[test]
fn a_write_to_the_memory_file_makes_the_set_stale_even_if_its_time_is_put_back() {
    let (writer, file) = memory_file();
    let (set, time) = (record(&file, touched()), writer.metadata().unwrap().modified().unwrap());
    // File times may be as coarse as the timer's tick.
    std::thread::sleep(std::time::Duration::from_millis(20));
    writer.write_all_at(b"new", 0).and_then(|()| writer.set_modified(time)).unwrap();
    assert!(WorkingSet::open(set, MemoryFile::new(writer).unwrap().tag()).is_err());
}

#[test]
fn i12_a_set_of_another_file_brings_this_files_pages() {
    let ((other_writer, _), (_, file), monitor) = (memory_file(), memory_file(), Monitor::new());
    touched().for_each(|page| other_writer.write_all_at(b"other", page * PAGE + 8).unwrap());
    let set = record(&MemoryFile::new(other_writer).unwrap(), touched());
    let (mut handler, (ended, end)) = (monitor.handler(&file), mpsc::channel());
    let set = WorkingSet::open_as_list(set).unwrap().trust_if(file.tag());
    handler.prefetch(set, move |outcome| ended.send(outcome).unwrap());
    let serving = Serving::start(handler);
    end.recv().unwrap().unwrap();
    let second_word = |page| monitor.0.host_memory().read_obj::<u64>(Gpa::new(pages(page, 1).start().get() + 8).into());
    touched().for_each(|page| assert_eq!(second_word(page).unwrap(), 0));
    monitor.check(touched());
    assert_eq!(serving.end().faults, 0);
}
