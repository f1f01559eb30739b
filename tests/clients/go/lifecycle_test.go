// Firecracker's Go SDK takes a guest through its life, and a second from a snapshot.
// tests/clients/run builds and starts this test.
package clients

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/vishvananda/netlink"
)

const (
	// How long anything may take before it counts as stalled. It is no speed target.
	patience   = 400 * time.Second
	bootArgs   = "console=ttyS0 loglevel=3 reboot=k panic=-1 pci=off swiotlb=noforce 8250.nr_uarts=1"
	id         = "go-sdk"
	tapName    = "sdk0"
	balloonMib = 32
)

func TestMain(m *testing.M) {
	if _, isSet := os.LookupEnv("BELLOWS_EMULATED"); !isSet {
		fmt.Fprintln(os.Stderr, "this test runs only on the emulated host: use tests/clients/run")
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func TestLifecycle(t *testing.T) {
	t.Setenv("FIRECRACKER_GO_SDK_INIT_TIMEOUT_SECONDS", fmt.Sprint(patience.Seconds()))
	t.Setenv("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", fmt.Sprint(patience.Milliseconds()))
	folder := t.TempDir()
	at := func(name string) string { return filepath.Join(folder, name) }
	for _, disk := range []string{"first.img", "second.img"} {
		must(t, os.WriteFile(at(disk), make([]byte, 1<<20), 0o600))
	}
	createTap(t)

	console, log := newTranscript(t, "console"), newTranscript(t, "log")
	bucket := sdk.TokenBucketBuilder{}.WithRefillDuration(time.Second)
	limiter := sdk.NewRateLimiter(bucket.WithBucketSize(8<<20).WithInitialSize(1<<20).Build(),
		bucket.WithBucketSize(1000).Build())
	config := sdk.Config{
		VMID:            id,
		SocketPath:      at("api"),
		LogFifo:         at("log"),
		LogLevel:        "Info",
		FifoLogWriter:   log,
		MetricsPath:     at("metrics"),
		KernelImagePath: given(t, "CLIENT_KERNEL"),
		InitrdPath:      given(t, "CLIENT_INITRD"),
		KernelArgs:      bootArgs,
		MachineCfg: models.MachineConfiguration{
			VcpuCount:  sdk.Int64(2),
			MemSizeMib: sdk.Int64(256),
			Smt:        sdk.Bool(true),
		},
		Drives: []models.Drive{{
			DriveID:      sdk.String("data"),
			PathOnHost:   sdk.String(at("first.img")),
			IsRootDevice: sdk.Bool(false),
			IsReadOnly:   sdk.Bool(false),
			RateLimiter:  limiter,
		}},
		NetworkInterfaces: sdk.NetworkInterfaces{{
			StaticConfiguration: &sdk.StaticNetworkConfiguration{HostDevName: tapName, MacAddress: "06:00:00:00:00:01"},
		}},
		VsockDevices: []sdk.VsockDevice{{ID: "vsock0", Path: at("vsock"), CID: 3}},
	}

	// Cancelling kills a monitor that a failure has left behind.
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	keys, keyboard, err := os.Pipe()
	must(t, err)
	defer keys.Close()
	defer keyboard.Close()
	// These are the flags of the SDK's default command, whose console cannot be redirected.
	monitor := func(socket string) *exec.Cmd {
		return sdk.VMCommandBuilder{}.WithBin(given(t, "CLIENT_MONITOR")).
			WithSocketPath(socket).AddArgs("--id", id, "--no-seccomp").
			WithStdin(keys).WithStdout(console).WithStderr(console).Build(ctx)
	}
	command := monitor(config.SocketPath)
	machine, err := sdk.NewMachine(ctx, config, sdk.WithProcessRunner(command))
	must(t, err)
	machine.Handlers.FcInit = machine.Handlers.FcInit.Append(sdk.NewCreateBalloonHandler(0, true, 1))
	must(t, machine.Start(ctx))

	eventually := func(what string, holds func() bool) {
		t.Helper()
		for start := time.Now(); !holds(); time.Sleep(200 * time.Millisecond) {
			if _, err := machine.PID(); err != nil || time.Since(start) > patience {
				t.Fatalf("never happened: %s (process: %v)", what, err)
			}
		}
	}
	// Returns the words that a line of shell prints.
	shell := func(line string) string {
		t.Helper()
		start := len(console.String())
		_, err := fmt.Fprintf(keyboard, "echo '<'said'>' $(%s) '<'end'>'\n", line)
		must(t, err)
		eventually("the shell runs "+line, func() bool { return strings.Contains(console.String()[start:], "<end>") })
		_, said, _ := strings.Cut(console.String()[start:], "<said>")
		said, _, _ = strings.Cut(said, "<end>")
		return strings.TrimSpace(said)
	}
	expectState := func(state string) {
		t.Helper()
		info, err := machine.DescribeInstanceInfo(ctx)
		must(t, err)
		must(t, info.Validate(nil))
		equal(t, "id", *info.ID, id)
		equal(t, "state", *info.State, state)
	}

	eventually("the shell prompts", func() bool { return strings.Contains(console.String(), "# ") })
	expectState("Running")
	equal(t, "threads of the first core", shell("cat /sys/devices/system/cpu/cpu0/topology/thread_siblings_list"), "0-1")
	// Network, block, balloon and vsock.
	equal(t, "virtio devices", shell("sort /sys/bus/virtio/devices/*/device"), "0x0001 0x0002 0x0005 0x0013")
	carrier, err := os.ReadFile("/sys/class/net/" + tapName + "/carrier")
	must(t, err)
	equal(t, "the tap's carrier", string(carrier), "1\n")
	vsock, err := os.Stat(at("vsock"))
	must(t, err)
	equal(t, "the vsock path's type", vsock.Mode().Type(), os.ModeSocket)

	must(t, machine.UpdateBalloon(ctx, balloonMib))
	eventually("the statistics show the inflated balloon and the guest's memory", func() bool {
		statistics, err := machine.GetBalloonStats(ctx)
		must(t, err)
		must(t, statistics.Validate(nil))
		equal(t, "target_mib", *statistics.TargetMib, balloonMib)
		return *statistics.ActualMib == balloonMib && statistics.TotalMemory > 0
	})
	balloon, err := machine.GetBalloonConfig(ctx)
	must(t, err)
	equal(t, "amount_mib", sdk.Int64Value(balloon.AmountMib), balloonMib)

	openDisks := func() string { return strings.Join(openFiles(t, command.Process.Pid, ".img"), " ") }
	equal(t, "open disks", openDisks(), at("first.img"))
	must(t, machine.UpdateGuestDrive(ctx, "data", at("second.img")))
	eventually("only the second disk is open", func() bool { return openDisks() == at("second.img") })

	equal(t, "what is kept", shell("pattern fill /tmp/kept 8 && echo filled"), "filled")
	must(t, machine.PauseVM(ctx))
	expectState("Paused")
	must(t, machine.CreateSnapshot(ctx, at("memory"), at("state")))
	must(t, machine.ResumeVM(ctx))
	expectState("Running")
	equal(t, "the resumed guest's answer", shell("expr 6 + 7"), "13")

	// Machine has no method for this action.
	flush := models.InstanceActionInfo{ActionType: sdk.String(models.InstanceActionInfoActionTypeFlushMetrics)}
	_, err = sdk.NewClient(config.SocketPath, machine.Logger(), false).CreateSyncAction(ctx, &flush)
	must(t, err)
	// Linux sends 1 MiB in a request, and one more for each page of the balloon that it moves.
	eventually("the metrics count the inflation", func() bool { return inflations(t, config.MetricsPath) >= balloonMib })
	eventually("the log has a line with the id", func() bool { return strings.Contains(log.String(), "["+id+":") })

	// Linux probes the keyboard in the background, and loses keys until then.
	eventually("the guest has a keyboard", func() bool {
		return shell("grep -c Handlers=.*kbd /proc/bus/input/devices") != "0"
	})
	must(t, machine.Shutdown(ctx))
	waiting, stopWaiting := context.WithTimeout(ctx, patience)
	defer stopWaiting()
	must(t, machine.Wait(waiting))
	equal(t, "exit status", command.ProcessState.ExitCode(), 0)
	// A panic would end the monitor with the same status.
	equal(t, "the guest restarted in order", strings.Contains(console.String(), "reboot: Restarting system"), true)

	// Like Firecracker, the monitor leaves vsock's socket behind, which Firecracker would then refuse.
	must(t, os.RemoveAll(at("vsock")))
	saved := sdk.Config{VMID: id, SocketPath: at("restored")}
	machine, err = sdk.NewMachine(ctx, saved, sdk.WithProcessRunner(monitor(saved.SocketPath)),
		sdk.WithSnapshot(at("memory"), at("state")))
	must(t, err)
	must(t, machine.Start(ctx))
	expectState("Paused")
	must(t, machine.ResumeVM(ctx))
	equal(t, "the restored guest's data", shell("pattern check /tmp/kept 8 && echo whole"), "whole")
	balloon, err = machine.GetBalloonConfig(ctx)
	must(t, err)
	equal(t, "the restored amount_mib", sdk.Int64Value(balloon.AmountMib), balloonMib)
	must(t, machine.StopVMM())
}

func createTap(t *testing.T) {
	tap := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: tapName}, Mode: netlink.TUNTAP_MODE_TAP}
	must(t, netlink.LinkAdd(tap))
	t.Cleanup(func() { must(t, netlink.LinkDel(tap)) })
	must(t, netlink.LinkSetUp(tap))
}

// openFiles lists the paths with this suffix that a process has open.
func openFiles(t *testing.T, pid int, suffix string) (paths []string) {
	links, err := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	must(t, err)
	for _, link := range links {
		// A descriptor may have been closed since the listing.
		if path, err := os.Readlink(link); err == nil && strings.HasSuffix(path, suffix) {
			paths = append(paths, path)
		}
	}
	return paths
}

// inflations adds up the complete lines of a metrics file, each of which counts since the one before.
func inflations(t *testing.T, path string) (sum int) {
	text, err := os.ReadFile(path)
	must(t, err)
	lines := strings.Split(string(text), "\n")
	for _, line := range lines[:len(lines)-1] {
		var metrics struct {
			Balloon struct {
				InflateCount int `json:"inflate_count"`
			}
		}
		must(t, json.Unmarshal([]byte(line), &metrics))
		sum += metrics.Balloon.InflateCount
	}
	return sum
}

// A transcript collects a stream, and shows it if the test fails.
type transcript struct {
	lock sync.Mutex
	text strings.Builder
}

func newTranscript(t *testing.T, name string) *transcript {
	heard := &transcript{}
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("the %s:\n%s", name, heard)
		}
	})
	return heard
}

func (heard *transcript) Write(bytes []byte) (int, error) {
	heard.lock.Lock()
	defer heard.lock.Unlock()
	return heard.text.Write(bytes)
}

func (heard *transcript) String() string {
	heard.lock.Lock()
	defer heard.lock.Unlock()
	return heard.text.String()
}

func given(t *testing.T, variable string) string {
	t.Helper()
	path := os.Getenv(variable)
	if path == "" {
		t.Fatalf("%s must name a file", variable)
	}
	return path
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s: got %#v, want %#v", what, got, want)
	}
}
