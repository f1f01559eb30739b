//! fctools takes a guest through its life. `tests/clients/run` builds and starts this test.

use std::cell::RefCell;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, fs};

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{
    BalloonDevice, BootSource, Drive, EntropyDevice, LoggerSystem, MachineConfiguration, MetricsSystem,
    UpdateBalloonDevice, VsockDevice,
};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::{Vm, VmState};
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments, VmmLogLevel};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::id::VmmId;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, ResourceType};
use futures_util::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::task::{JoinHandle, LocalSet, spawn_local};

/// How long anything may take before it counts as stalled. It is no speed target.
const TIMEOUT: Duration = Duration::from_secs(400);
const BOOT_ARGS: &str = "console=ttyS0 loglevel=3 reboot=k panic=-1 pci=off swiotlb=noforce 8250.nr_uarts=1";
const ID: &str = "fctools";
const BALLOON_MIB: u16 = 32;

type Machine = Vm<UnrestrictedVmmExecutor, DirectProcessSpawner, TokioRuntime>;

#[test]
fn lifecycle() {
    assert!(
        env::var_os("BELLOWS_EMULATED").is_some(),
        "this test runs only on the emulated host: use tests/clients/run"
    );
    let folder = env::temp_dir().join(format!("fctools-{}", std::process::id()));
    fs::create_dir(&folder).unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    // fctools puts no limit on a request, so this one covers those that get no answer.
    let limited = async { tokio::time::timeout(2 * TIMEOUT, live(&folder)).await };
    LocalSet::new().block_on(&runtime, limited).expect("the monitor has stalled");
    fs::remove_dir_all(folder).unwrap();
}

async fn live(folder: &Path) {
    let mut vm = prepare(folder).await;
    vm.start(TIMEOUT).await.unwrap();
    let pipes = vm.take_pipes().unwrap();
    let (_errors, mut keyboard) = (Transcript::of(pipes.stderr), pipes.stdin);
    let console = Transcript::of(pipes.stdout);
    console.expect(0, "# ").await;

    let info = vm.get_info().await.unwrap();
    assert_eq!((info.id.as_str(), info.is_paused), (ID, false));
    assert_eq!(vm.get_firecracker_version().await.unwrap(), info.vmm_version);
    let machine = vm.get_machine_configuration().await.unwrap();
    assert_eq!((machine.vcpu_count, machine.mem_size_mib), (1, 256));
    // Block, entropy, balloon and vsock.
    let devices = console.shell(&mut keyboard, "sort /sys/bus/virtio/devices/*/device").await;
    assert_eq!(devices, "0x0002 0x0004 0x0005 0x0013");
    assert!(fs::metadata(folder.join("vsock")).unwrap().file_type().is_socket());

    vm.update_balloon_device(UpdateBalloonDevice { amount_mib: BALLOON_MIB }).await.unwrap();
    eventually("the statistics show the inflated balloon and the guest's memory", async || {
        let statistics = vm.get_balloon_statistics().await.unwrap();
        assert_eq!(statistics.target_mib, u32::from(BALLOON_MIB));
        statistics.actual_mib == u32::from(BALLOON_MIB) && statistics.total_memory.is_some()
    })
    .await;
    assert_eq!(vm.get_balloon_device().await.unwrap().amount_mib, i32::from(BALLOON_MIB));

    vm.flush_metrics().await.unwrap();
    let read = |name| fs::read_to_string(folder.join(name)).unwrap();
    // Linux sends 1 MiB in a request, and one more for each page of the balloon that it moves.
    eventually("the metrics count the inflation", async || inflations(&read("metrics")) >= u64::from(BALLOON_MIB))
        .await;
    eventually("the log has a line with the id", async || read("log").contains(&format!("[{ID}:"))).await;

    // Linux probes the keyboard in the background, and loses keys until then.
    eventually("the guest has a keyboard", async || {
        console.shell(&mut keyboard, "grep -c Handlers=.*kbd /proc/bus/input/devices").await != "0"
    })
    .await;
    let action = VmShutdownAction { method: VmShutdownMethod::CtrlAltDel, timeout: Some(TIMEOUT), graceful: true };
    let outcome = vm.shutdown([action]).await.unwrap();
    assert!(outcome.is_fully_graceful(), "{outcome:?}");
    assert_eq!(vm.get_state(), VmState::Exited);
    // A panic would end the monitor with the same status.
    console.expect(0, "reboot: Restarting system").await;

    // This fails if the monitor has removed its vsock socket.
    vm.cleanup().await.unwrap();
    let left = Vec::from_iter(fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name()));
    assert_eq!(left, ["disk"]);
}

async fn prepare(folder: &Path) -> Machine {
    let given = |name| PathBuf::from(env::var_os(name).unwrap_or_else(|| panic!("{name} must name a file")));
    fs::write(folder.join("disk"), vec![0; 1 << 20]).unwrap();
    let mut resources = ResourceSystem::new(DirectProcessSpawner, TokioRuntime, VmmOwnershipModel::Shared);
    let mut resource = |path: PathBuf, kind| resources.create_resource(path, kind).unwrap();
    // The unrestricted executor leaves a moved resource where it is.
    let (input, output) =
        (ResourceType::Moved(MovedResourceType::Copied), ResourceType::Created(CreatedResourceType::File));
    let data = VmConfigurationData {
        boot_source: BootSource {
            kernel_image: resource(given("CLIENT_KERNEL"), input),
            initrd: Some(resource(given("CLIENT_INITRD"), input)),
            boot_args: Some(BOOT_ARGS.into()),
        },
        machine_configuration: MachineConfiguration {
            vcpu_count: 1,
            mem_size_mib: 256,
            smt: None,
            track_dirty_pages: None,
            huge_pages: None,
        },
        drives: vec![Drive {
            drive_id: "data".into(),
            is_root_device: false,
            block: Some(resource(folder.join("disk"), input)),
            is_read_only: None,
            cache_type: None,
            partuuid: None,
            rate_limiter: None,
            io_engine: None,
            socket: None,
        }],
        balloon_device: Some(BalloonDevice {
            amount_mib: 0,
            deflate_on_oom: true,
            stats_polling_interval_s: Some(1),
            free_page_reporting: None,
        }),
        vsock_device: Some(VsockDevice { guest_cid: 3, uds: resource(folder.join("vsock"), ResourceType::Produced) }),
        entropy_device: Some(EntropyDevice { rate_limiter: None }),
        logger_system: Some(LoggerSystem {
            logs: Some(resource(folder.join("log"), output)),
            level: Some(VmmLogLevel::Info),
            show_level: None,
            show_log_origin: None,
            module: None,
        }),
        metrics_system: Some(MetricsSystem { metrics: resource(folder.join("metrics"), output) }),
        pmem_devices: Vec::new(),
        network_interfaces: Vec::new(),
        cpu_template: None,
        memory_hotplug_configuration: None,
        mmds_configuration: None,
    };
    let arguments = VmmArguments::new(VmmApiSocket::Enabled(folder.join("api")));
    let executor = UnrestrictedVmmExecutor::new(arguments).id(VmmId::new(ID).unwrap());
    // Neither the jailer nor the snapshot editor is used.
    let installation = VmmInstallation::new(given("CLIENT_MONITOR"), PathBuf::new(), PathBuf::new());
    let configuration = VmConfiguration::New { init_method: InitMethod::ViaApiCalls, data };
    Vm::prepare(executor, resources, installation, configuration).await.unwrap()
}

/// Adds up the complete lines of a metrics file, each of which counts since the one before.
fn inflations(metrics: &str) -> u64 {
    let lines = metrics.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let parsed = lines.map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap());
    parsed.map(|line| line["balloon"]["inflate_count"].as_u64().unwrap()).sum()
}

async fn eventually(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    let start = Instant::now();
    while !holds().await {
        assert!(start.elapsed() < TIMEOUT, "never happened: {what}");
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

/// Collects a stream, and prints it for the harness to show if the test fails.
struct Transcript {
    text: Rc<RefCell<String>>,
    listener: JoinHandle<()>,
}

impl Transcript {
    fn of(mut stream: impl AsyncRead + Unpin + 'static) -> Self {
        let text = Rc::<RefCell<String>>::default();
        let (sink, mut chunk) = (text.clone(), [0; 4096]);
        let listener = spawn_local(async move {
            while let count @ 1.. = stream.read(&mut chunk).await.unwrap() {
                let heard = String::from_utf8_lossy(&chunk[..count]);
                print!("{heard}");
                sink.borrow_mut().push_str(&heard);
            }
        });
        Self { text, listener }
    }

    /// Waits for `wanted` after the offset `start`, and returns what came between them.
    async fn expect(&self, start: usize, wanted: &str) -> String {
        let before = || self.text.borrow()[start..].split_once(wanted).map(|(before, _)| before.to_owned());
        eventually(&format!("the output has {wanted:?}"), async || before().is_some() || self.listener.is_finished())
            .await;
        before().unwrap_or_else(|| panic!("the output ended without {wanted:?}"))
    }

    /// Returns the words that a line of shell prints.
    async fn shell(&self, keyboard: &mut (impl AsyncWrite + Unpin), line: &str) -> String {
        let start = self.text.borrow().len();
        keyboard.write_all(format!("echo '<'said'>' $({line}) '<'end'>'\n").as_bytes()).await.unwrap();
        self.expect(start, "<end>").await.split_once("<said>").unwrap().1.trim().into()
    }
}
