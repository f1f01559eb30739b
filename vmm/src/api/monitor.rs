//! What the API acts on: a configuration, until it becomes a VM.
//!
//! Lock order: the setup, and then the stage. A read takes only the stage, which nobody holds for more than a moment.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bellows_confine::process;
use bellows_migration::{Migration, Phase};
use parking_lot::Mutex;

use super::metrics::Metrics;
use crate::config::{LoggerConfig, MetricsConfig, SnapshotLoad, SnapshotRollback, Upgrade, VmConfig};
use crate::migration::Reception;
use crate::resources::HOST;
use crate::snapshot::Load;
use crate::vm::Backends;
use crate::{Metadata, Vm};

/// How a VM comes to be.
pub(crate) enum Plan {
    Boot(Box<VmConfig>),
    Restore { load: Box<Load>, resume: bool },
    Receive(Box<Reception>),
}

type Launch = Box<dyn Fn(Plan, Backends) -> Result<Arc<Vm>> + Send + Sync>;

/// A process that can hand its VM's place to another.
pub(crate) trait Succeed: Send + Sync {
    fn roll_back(&self, request: &SnapshotRollback) -> Result<()>;

    /// It can be cancelled for as long as it `is_awaited`.
    fn upgrade(&self, request: &Upgrade, migration: &Migration, is_awaited: &(dyn Fn() -> bool + Sync)) -> Result<()>;
}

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
    succession: OnceLock<Arc<dyn Succeed>>,
    /// The latest.
    migration: Mutex<Option<Migration>>,
    /// SeqCst: a stop sets it and then looks at the stage, and a start does the reverse, so one of them sees both.
    is_stopped: AtomicBool,
    /// The log's settings, which a call changes only in part.
    logger: Mutex<LoggerConfig>,
    pub(super) metadata: Arc<Metadata>,
    pub(super) metrics: Metrics,
    pub(super) idle_time_changed: tokio::sync::Notify,
    pub(super) has_started: tokio::sync::Notify,
}

impl Monitor {
    /// `launch` must give the VM this `metadata`.
    pub(crate) fn new(
        id: String,
        metadata: Arc<Metadata>,
        launch: impl Fn(Plan, Backends) -> Result<Arc<Vm>> + Send + Sync + 'static,
    ) -> Arc<Self> {
        Self::with(id, metadata, Some((Backends::with_lasting_socket(), Box::new(launch))))
    }

    /// For a process that builds its VM by itself, and then has it [occupy](Self::occupy) this.
    pub(crate) fn vacant(id: String, metadata: Arc<Metadata>) -> Arc<Self> {
        Self::with(id, metadata, None)
    }

    pub(crate) fn occupy(&self, vm: &Arc<Vm>, succession: Arc<dyn Succeed>) {
        self.succession.get_or_init(|| succession);
        self.enter(vm);
    }

    fn enter(&self, vm: &Arc<Vm>) {
        *self.stage.lock() = Stage::Started(vm.clone());
        if self.is_stopped.load(SeqCst) {
            vm.stop();
        }
        self.idle_time_changed.notify_one();
        self.has_started.notify_one();
    }

    fn with(id: String, metadata: Arc<Metadata>, setup: Option<(Backends, Launch)>) -> Arc<Self> {
        Arc::new(Self {
            id,
            setup: Mutex::new(setup),
            stage: Mutex::new(Stage::Configuring(VmConfig::default())),
            succession: OnceLock::new(),
            migration: Mutex::default(),
            is_stopped: false.into(),
            logger: Mutex::default(),
            metadata,
            metrics: Metrics::default(),
            idle_time_changed: Default::default(),
            has_started: Default::default(),
        })
    }

    /// Boots the VM. After an error it can be configured and started again.
    pub(crate) fn start(&self) -> Result<()> {
        self.launch(|config| Ok(Plan::Boot(config.clone().into())))
    }

    /// Restores a VM. After an error the same holds.
    pub(super) fn restore(&self, request: &SnapshotLoad) -> Result<()> {
        self.bring("a snapshot cannot be loaded", |settings| {
            Ok(Plan::Restore { load: Load::open(request, settings)?.into(), resume: request.resume_vm })
        })
    }

    /// The same for any guest that has a configuration of its own. `plan` gets the sections that such a one leaves open.
    pub(super) fn bring(&self, refusal: &str, plan: impl FnOnce(&VmConfig) -> Result<Plan>) -> Result<()> {
        self.launch(|config| {
            let rest = VmConfig {
                pci: false,
                memory: Default::default(),
                numa: None,
                cold_path: None,
                serial: None,
                logger: None,
                metrics: None,
                ..config.clone()
            };
            ensure!(
                rest == VmConfig::default(),
                "{refusal} once a machine or a device is configured: use a new process"
            );
            plan(config)
        })
    }

    pub(super) fn succession(&self, action: &str, fix: &str) -> Result<&dyn Succeed> {
        let refusal = || anyhow!("only a VM of `bellows run`, `restore`, `receive` or a fork can be {action}: {fix}");
        self.succession.get().map(|it| &**it).ok_or_else(refusal)
    }

    pub(super) fn migration(&self) -> Option<Migration> {
        self.migration.lock().clone()
    }

    /// Has the API tell of this one, unless another is under way.
    pub(crate) fn begin_migration(&self, migration: &Migration) -> Result<()> {
        let mut latest = self.migration.lock();
        let is_over = |earlier: &Migration| matches!(earlier.status().state, Phase::Done | Phase::Failed);
        ensure!(latest.as_ref().is_none_or(is_over), "a migration is under way already: wait for it, or cancel it");
        *latest = Some(migration.clone());
        Ok(())
    }

    /// Whether it has a VM that may be another monitor's.
    pub(super) fn is_handing_over(&self) -> bool {
        self.vm().is_ok() && self.migration().is_some_and(|migration| migration.holds_the_vm())
    }

    fn launch(&self, plan: impl FnOnce(&VmConfig) -> Result<Plan>) -> Result<()> {
        let mut setup = self.setup.lock();
        let Some((backends, launch)) = &*setup else { bail!("the VM has been started already") };
        let plan = plan(&self.config())?;
        if !matches!(plan, Plan::Receive(_)) {
            // One that has failed was another guest's.
            self.migration.lock().take();
        }
        let vm = launch(plan, backends.clone())?;
        self.enter(&vm);
        *setup = None;
        self.metrics.flush(&vm);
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
