//! What the API acts on: a configuration, until it becomes a VM.

use std::sync::Arc;

use anyhow::{Result, bail};
use parking_lot::Mutex;

use crate::Vm;
use crate::config::VmConfig;

type Launch = Box<dyn Fn(&VmConfig) -> Result<Arc<Vm>> + Send + Sync>;

#[expect(clippy::large_enum_variant, reason = "a process has one")]
enum Stage {
    Configuring(VmConfig, Launch),
    Started(Arc<Vm>),
}

pub(crate) struct Monitor {
    pub(super) id: String,
    stage: Mutex<Stage>,
}

impl Monitor {
    pub(crate) fn new(
        id: String,
        config: VmConfig,
        launch: impl Fn(&VmConfig) -> Result<Arc<Vm>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { id, stage: Mutex::new(Stage::Configuring(config, Box::new(launch))) })
    }

    /// For a VM that runs already.
    pub(crate) fn of(id: String, vm: Arc<Vm>) -> Arc<Self> {
        Arc::new(Self { id, stage: Mutex::new(Stage::Started(vm)) })
    }

    /// Boots the VM. After an error it can be configured and started again.
    pub(crate) fn start(&self) -> Result<()> {
        let mut stage = self.stage.lock();
        let Stage::Configuring(config, launch) = &*stage else { bail!("the VM has been started already") };
        *stage = Stage::Started(launch(config)?);
        Ok(())
    }

    pub(crate) fn vm(&self) -> Result<Arc<Vm>> {
        match &*self.stage.lock() {
            Stage::Started(vm) => Ok(vm.clone()),
            Stage::Configuring(..) => bail!("this call is not possible before the VM starts"),
        }
    }

    pub(super) fn config(&self) -> VmConfig {
        match &*self.stage.lock() {
            Stage::Started(vm) => vm.config(),
            Stage::Configuring(config, _) => config.clone(),
        }
    }

    /// Makes `change` to a copy, and keeps that only if it is valid as a whole.
    pub(super) fn configure(&self, change: impl FnOnce(&mut VmConfig) -> Result<()>) -> Result<()> {
        let Stage::Configuring(config, _) = &mut *self.stage.lock() else {
            bail!("this call is not possible after the VM has started");
        };
        let mut changed = config.clone();
        change(&mut changed)?;
        changed.check()?;
        *config = changed;
        Ok(())
    }
}
