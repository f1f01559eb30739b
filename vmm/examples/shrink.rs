//! Boots Linux in this process, takes half of its memory back with the balloon, and stops it.
//!
//! `bellows guest` prints the paths of a kernel and an initrd:
//!
//! ```sh
//! cargo build --example shrink
//! target/debug/examples/shrink KERNEL INITRD                      # with KVM
//! bellows emulate -- target/debug/examples/shrink KERNEL INITRD   # anywhere
//! ```

use std::error::Error;
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use bellows_vmm::config::{BalloonConfig, VmConfig};
use bellows_vmm::{ByteSize, Exit, MemoryReport, Options, Vm};

fn wait_for(vm: &Vm, exit: &Receiver<Exit>, holds: fn(&MemoryReport) -> bool) -> Result<MemoryReport, Box<dyn Error>> {
    loop {
        let report = vm.memory()?;
        if holds(&report) {
            return Ok(report);
        }
        if let Ok(how) = exit.recv_timeout(Duration::from_millis(50)) {
            return Err(format!("the guest has ended: {how:?}").into());
        }
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut paths = std::env::args_os().skip(1);
    let (kernel, initrd) = paths.next().zip(paths.next()).ok_or("usage: shrink KERNEL INITRD")?;
    let mut config = VmConfig::default();
    config.boot_source.kernel_image_path = kernel.into();
    config.boot_source.initrd_path = Some(initrd.into());
    config.boot_source.boot_args = Some("console=ttyS0 quiet panic=-1 reboot=k".into());
    config.machine.mem_size_mib = 256;
    config.balloon = Some(BalloonConfig::default());

    let (exited, exit) = mpsc::channel();
    let vm = Vm::start(&config, Options::new(std::io::sink(), move |how| _ = exited.send(how)))?;
    let booted = wait_for(&vm, &exit, |report| report.drivers_ready)?;
    vm.set_balloon(ByteSize::from_mib(128))?;
    let shrunk = wait_for(&vm, &exit, |report| report.guest_bytes == report.target_bytes)?;
    println!("the guest had {}, and has {}", ByteSize::new(booted.guest_bytes), ByteSize::new(shrunk.guest_bytes));
    Ok(())
}
