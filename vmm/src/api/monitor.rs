//! What the API acts on: a configuration, until it becomes a VM.
//!
//! Lock order: the setup, and then the stage. A read takes only the stage, which nobody holds for more than a moment.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bellows_confine::process;
use parking_lot::Mutex;

use super::metrics::Metrics;
use crate::config::{LoggerConfig, MetricsConfig, SnapshotLoad, SnapshotRollback, VmConfig};
use crate::resources::HOST;
use crate::snapshot::Load;
use crate::vm::Backends;
use crate::{Metadata, Vm};

/// How a VM comes to be.
pub(crate) enum Plan {
    Boot(Box<VmConfig>),
    Restore { load: Box<Load>, resume: bool },
}

type Launch = Box<dyn Fn(Plan, Backends) -> Result<Arc<Vm>> + Send + Sync>;

type RollBack = Box<dyn Fn(&SnapshotRollback) -> Result<()> + Send + Sync>;

#[expect(clippy::large_enum_variant, reason = "a process has one")]
enum Stage {
    Configuring(VmConfig),
    Started(Arc<Vm>),
}

pub(crate) struct Monitor {
    pub(super) id: String,
    /// Held by whoever configures or starts the VM, which opens files. `None` once it has started.
    setup: Mutex<Option<(Backends, Launch)>>,
    stage: Mutex<Stage>,
    /// Present if the process can hand its VM's place to another.
    roll_back: Option<RollBack>,
    /// SeqCst: a stop sets it and then looks at the stage, and a start does the reverse, so one of them sees both.
    is_stopped: AtomicBool,
    /// The log's settings, which a call changes only in part.
    logger: Mutex<LoggerConfig>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) metrics: Metrics,
    pub(super) idle_time_changed: tokio::sync::Notify,
}

impl Monitor {
    /// `launch` must give the VM this `metadata`.
    pub(crate) fn new(
        id: String,
        metadata: Arc<Metadata>,
        launch: impl Fn(Plan, Backends) -> Result<Arc<Vm>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Self::at(
            id,
            metadata,
            Stage::Configuring(VmConfig::default()),
            Some((Backends::with_lasting_socket(), Box::new(launch))),
            None,
        )
    }

    /// For a VM that runs already.
    pub(crate) fn of(id: String, vm: Arc<Vm>, roll_back: RollBack) -> Arc<Self> {
        Self::at(id, vm.metadata().clone(), Stage::Started(vm), None, Some(roll_back))
    }

    fn at(
        id: String,
        metadata: Arc<Metadata>,
        stage: Stage,
        setup: Option<(Backends, Launch)>,
        roll_back: Option<RollBack>,
    ) -> Arc<Self> {
        Arc::new(Self {
            id,
            setup: Mutex::new(setup),
            stage: Mutex::new(stage),
            roll_back,
            is_stopped: false.into(),
            logger: Mutex::default(),
            metadata,
            metrics: Metrics::default(),
            idle_time_changed: Default::default(),
        })
    }

    /// Boots the VM. After an error it can be configured and started again.
    pub(crate) fn start(&self) -> Result<()> {
        self.launch(|config| Ok(Plan::Boot(config.clone().into())))
    }

    /// Restores a VM. After an error the same holds.
    pub(super) fn restore(&self, request: &SnapshotLoad) -> Result<()> {
        self.launch(|config| {
            let rest = VmConfig {
                pci: false,
                memory: Default::default(),
                cold_path: None,
                serial: None,
                logger: None,
                metrics: None,
                ..config.clone()
            };
            ensure!(
                rest == VmConfig::default(),
                "a snapshot cannot be loaded once a machine or a device is configured: use a new process"
            );
            Ok(Plan::Restore { load: Load::open(request, config)?.into(), resume: request.resume_vm })
        })
    }

    pub(super) fn roll_back(&self, request: &SnapshotRollback) -> Result<()> {
        let Some(roll_back) = &self.roll_back else {
            bail!(
                "only a VM of `bellows run`, `restore` or a fork can be rolled back: load the snapshot in a new process"
            );
        };
        roll_back(request)
    }

    fn launch(&self, plan: impl FnOnce(&VmConfig) -> Result<Plan>) -> Result<()> {
        let mut setup = self.setup.lock();
        let Some((backends, launch)) = &*setup else { bail!("the VM has been started already") };
        let vm = launch(plan(&self.config())?, backends.clone())?;
        *self.stage.lock() = Stage::Started(vm.clone());
        *setup = None;
        if self.is_stopped.load(SeqCst) {
            vm.stop();
        }
        self.metrics.flush(&vm);
        self.idle_time_changed.notify_one();
        Ok(())
    }

    /// Stops the VM, also one that is only being started. It waits for nothing.
    pub(super) fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.vm().iter().for_each(|vm| vm.stop());
    }

    /// Waits for a start or a change of the configuration that is under way.
    pub(crate) fn await_setup(&self) {
        drop(self.setup.lock());
    }

    pub(crate) fn vm(&self) -> Result<Arc<Vm>> {
        match &*self.stage.lock() {
            Stage::Started(vm) => Ok(vm.clone()),
            Stage::Configuring(_) => bail!("this call is not possible before the VM starts"),
        }
    }

    pub(super) fn config(&self) -> VmConfig {
        match &*self.stage.lock() {
            Stage::Started(vm) => vm.config(),
            Stage::Configuring(config) => config.clone(),
        }
    }

    /// Makes `change` to a copy, and keeps that only if it is valid as a whole.
    pub(super) fn configure(&self, change: impl FnOnce(&mut VmConfig) -> Result<()>) -> Result<()> {
        let Some((backends, _)) = &mut *self.setup.lock() else {
            bail!("this call is not possible after the VM has started");
        };
        let mut changed = self.config();
        change(&mut changed)?;
        changed.check()?;
        *backends = backends.adapted_to(&changed, HOST)?;
        *self.stage.lock() = Stage::Configuring(changed);
        Ok(())
    }

    /// Takes a config file's content, as the calls for its sections would.
    pub(crate) fn load(&self, mut file: VmConfig) -> Result<()> {
        let (logger, metrics) = (file.logger.take(), file.metrics.take());
        logger.map(|logger| self.set_logger(logger)).transpose()?;
        metrics.map(|metrics| self.set_metrics(metrics)).transpose()?;
        self.configure(|config| {
            *config = VmConfig { logger: config.logger.take(), metrics: config.metrics.take(), ..file };
            Ok(())
        })
    }

    /// Has a guest that boots get PCI. A restored one is as it was saved.
    pub(crate) fn enable_pci(&self) -> Result<()> {
        self.configure(|config| {
            config.pci = true;
            Ok(())
        })
    }

    /// Notes the settings that the log has begun with.
    pub(crate) fn note_logger(&self, logger: LoggerConfig) {
        *self.logger.lock() = logger;
    }

    pub(super) fn set_logger(&self, logger: LoggerConfig) -> Result<()> {
        self.configure(|config| {
            let file = logger.log_path.as_deref().map(|path| HOST.sink("log", path)).transpose()?;
            let mut current = self.logger.lock();
            let changed = logger.over(current.clone());
            process::change_log(changed.style(), file)?;
            *current = config.logger.insert(changed).clone();
            Ok(())
        })
    }

    pub(crate) fn set_metrics(&self, metrics: MetricsConfig) -> Result<()> {
        self.configure(|config| {
            ensure!(config.metrics.is_none(), "the metrics have their path already, which is set once");
            let file = HOST.sink("metrics file", &metrics.metrics_path)?;
            self.metrics.direct(file, config.metrics.insert(metrics), &self.id);
            Ok(())
        })
    }

    /// Notes a figure of how long the process took to start.
    pub(crate) fn note_start_up(&self, name: &str, time: Duration) {
        self.metrics.set("api_server", name, time);
    }

    pub(crate) fn flush_metrics(&self) -> Result<()> {
        self.vm().map(|vm| self.metrics.flush(&vm))
    }
}
