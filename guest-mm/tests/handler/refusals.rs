//! Monitors and files that do not fit.

use super::*;

#[test]
fn a_refusal_names_its_cause() {
    let ((writer, file), monitor) = (memory_file(), Monitor::new());
    let refusal = |change: fn(&mut MappedRegion)| {
        let mut regions = monitor.0.mapped_regions();
        change(&mut regions[1]);
        Handler::new(&file, monitor.uffd(), &regions).err().unwrap().to_string()
    };
    assert!(refusal(|region| region.size = ByteSize::PAGE).contains("another snapshot"));
    assert!(refusal(|region| region.size = ByteSize::new(u64::MAX)).contains("another snapshot"));
    assert!(refusal(|region| region.page_size = ByteSize::ZERO).contains("neither 4 KiB nor 2 MiB"));
    assert!(refusal(|region| region.address += 1).contains("not aligned"));
    assert!(refusal(|region| region.address = 0u64.wrapping_sub(PAGE)).contains("last address"));
    assert!(refusal(|region| region.offset += PAGE).contains("end of the memory file"));
    assert!(refusal(|region| region.offset = 0).contains("overlaps"));
    let other = Handler::new(&file, writer.try_clone().unwrap().into(), &monitor.0.mapped_regions());
    assert!(matches!(other, Err(HandlerError::Descriptor(_))));
    writer.set_len(PAGE + 1).unwrap();
    assert!(refusal(|_| {}).contains("has changed"));
    assert!(MemoryFile::new(writer).unwrap_err().to_string().contains("whole number of pages"));
}
