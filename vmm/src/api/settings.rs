//! The calls that set a section of the configuration, or change one.

use anyhow::{Result, ensure};

use super::route::Call;
use crate::config::*;
use crate::resources::HOST;

pub(super) fn put<T: Body>(call: Call<T>, set: impl FnOnce(&mut VmConfig, T)) -> Result<()> {
    call.monitor.configure(|config| Ok(call.body().map(|section| set(config, section))?))
}

pub(super) fn put_boot_source(call: Call<BootSource>) -> Result<()> {
    call.monitor.configure(|config| {
        config.boot_source = call.body()?;
        // The memory size may still change, so whether the images fit is for the start to say.
        Ok(config.boot_source.check(HOST)?)
    })
}

pub(super) fn put_serial(call: Call<SerialConfig>) -> Result<()> {
    call.monitor.configure(|config| {
        let section = config.serial.insert(call.body()?);
        Ok(section.serial_out_path.iter().try_for_each(|path| HOST.sink("console", path).map(drop))?)
    })
}

pub(super) fn patch_machine(call: Call<MachineUpdate>) -> Result<()> {
    call.monitor.configure(|config| Ok(call.body()?.over(&config.machine).map(|it| set_machine(config, it))?))
}

/// The CPU template that was chosen last holds, of either kind.
pub(super) fn set_machine(config: &mut VmConfig, section: MachineConfig) {
    config.cpu.take_if(|_| section.cpu_template.is_some());
    let cpu_template = section.cpu_template.or(config.machine.cpu_template.take());
    config.machine = MachineConfig { cpu_template, ..section };
}

pub(super) fn set_cpu(config: &mut VmConfig, section: CpuConfig) {
    (config.cpu, config.machine.cpu_template) = (Some(section), None);
}

pub(super) fn patch_memory(call: Call<MemoryUpdate>) -> Result<()> {
    let update = call.body()?;
    match call.monitor.vm() {
        Ok(vm) => {
            vm.update_memory(&update)?;
            update.hibernate_after_s.inspect(|_| call.monitor.idle_time_changed.notify_one());
            Ok(())
        }
        Err(_) => call.monitor.configure(|config| Ok(update.apply(&mut config.memory)?)),
    }
}

pub(super) fn put_drive(call: Call<DriveConfig>) -> Result<()> {
    let drive = call.body()?;
    check_id(call.id, &drive.drive_id)?;
    if let Ok(vm) = call.monitor.vm() {
        return Ok(vm.add_drive(&drive)?);
    }
    call.monitor.configure(|config| {
        replace(&mut config.drives, drive.clone(), |old| old.drive_id == call.id);
        Ok(config.check().and_then(|()| if drive.socket.is_some() { Ok(()) } else { drive.check_image() })?)
    })
}

pub(super) fn patch_drive(call: Call<DriveUpdate>) -> Result<()> {
    let update = call.body()?;
    check_id(call.id, &update.drive_id)?;
    Ok(call.monitor.vm()?.update_drive(&update)?)
}

pub(super) fn put_pmem(call: Call<PmemConfig>) -> Result<()> {
    let section = call.body()?;
    check_id(call.id, &section.id)?;
    if let Ok(vm) = call.monitor.vm() {
        return Ok(vm.add_pmem(&section)?);
    }
    call.monitor.configure(|config| {
        replace(&mut config.pmem, section.clone(), |old| old.id == call.id);
        config.check()?;
        Ok(section.open_file().map(drop)?)
    })
}

pub(super) fn patch_pmem(call: Call<PmemUpdate>) -> Result<()> {
    let update = call.body()?;
    check_id(call.id, &update.id)?;
    Ok(call.monitor.vm()?.update_pmem(&update)?)
}

pub(super) fn put_interface(call: Call<NetworkConfig>) -> Result<()> {
    let interface = call.body()?;
    check_id(call.id, &interface.iface_id)?;
    if let Ok(vm) = call.monitor.vm() {
        return Ok(vm.add_network_interface(&interface)?);
    }
    call.monitor.configure(|config| {
        replace(&mut config.network_interfaces, interface, |old| old.iface_id == call.id);
        Ok(())
    })
}

pub(super) fn patch_interface(call: Call<NetworkUpdate>) -> Result<()> {
    let update = call.body()?;
    check_id(call.id, &update.iface_id)?;
    Ok(call.monitor.vm()?.update_network_interface(&update)?)
}

fn check_id(in_path: &str, in_body: &str) -> Result<()> {
    ensure!(in_path == in_body, "the path has the id {in_path:?} and the body {in_body:?}: make them the same");
    Ok(())
}

/// In the place of the section that it replaces, or else last.
fn replace<T>(sections: &mut Vec<T>, section: T, is_old: impl Fn(&T) -> bool) {
    match sections.iter().position(is_old) {
        Some(place) => sections[place] = section,
        None => sections.push(section),
    }
}
