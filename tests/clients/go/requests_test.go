// The same requests for either monitor. requests.txt has Firecracker's answers, and Bellows' where those differ.
package clients

import (
	"context"
	_ "embed"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"time"
)

//go:embed requests.txt
var requests string

// Whether got has all that want has. Bellows adds fields of its own.
func covers(got, want any) bool {
	switch want := want.(type) {
	case map[string]any:
		fields, isObject := got.(map[string]any)
		for name, value := range want {
			found, isThere := fields[name]
			isObject = isObject && isThere && covers(found, value)
		}
		return isObject
	case []any:
		items, isList := got.([]any)
		isList = isList && len(items) == len(want)
		for place := 0; isList && place < len(want); place++ {
			isList = covers(items[place], want[place])
		}
		return isList
	}
	return reflect.DeepEqual(got, want)
}

type monitor struct {
	process *exec.Cmd
	client  http.Client
}

func startMonitor(t *testing.T, folder string, flags []string) *monitor {
	socket := filepath.Join(t.TempDir(), "api")
	process := exec.Command(given(t, "CLIENT_MONITOR"), append(flags, "--api-sock", socket)...)
	process.Dir = folder
	must(t, process.Start())
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		for {
			connection, err := net.Dial("unix", socket)
			if err == nil || ctx.Err() != nil {
				return connection, err
			}
			time.Sleep(20 * time.Millisecond)
		}
	}
	return &monitor{process, http.Client{Transport: &http.Transport{DialContext: dial}, Timeout: patience}}
}

func (it *monitor) end() {
	if it != nil {
		_ = it.process.Process.Kill()
		_ = it.process.Wait()
	}
}

func (it *monitor) ask(t *testing.T, line string) (int, string) {
	words := append(strings.SplitN(line, " ", 3), "")
	request, err := http.NewRequest(words[0], "http://localhost"+words[1], strings.NewReader(words[2]))
	must(t, err)
	response, err := it.client.Do(request)
	must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	must(t, err)
	return response.StatusCode, string(body)
}

// Each monitor words its refusals itself.
func matches(t *testing.T, status int, body, expected string) bool {
	code, reply, _ := strings.Cut(expected, " ")
	var got, want any
	_ = json.Unmarshal([]byte(body), &got)
	if reply != "" {
		must(t, json.Unmarshal([]byte(reply), &want))
	} else if fields, isObject := got.(map[string]any); isObject && status >= 400 && fields["fault_message"] != nil {
		got = nil
	} else if status >= 400 {
		return false
	}
	return code == strconv.Itoa(status) && covers(got, want)
}

func TestRequests(t *testing.T) {
	folder := t.TempDir()
	must(t, os.Symlink(given(t, "CLIENT_KERNEL"), filepath.Join(folder, "kernel")))
	must(t, os.Symlink(given(t, "CLIENT_INITRD"), filepath.Join(folder, "initrd")))
	for _, image := range []string{"a.img", "b.img", "p.img", "log", "metrics"} {
		must(t, os.WriteFile(filepath.Join(folder, image), make([]byte, 2<<20), 0o600))
	}
	var running *monitor
	defer func() { running.end() }()
	isBellows := false
	for number, line := range strings.Split(requests, "\n") {
		if line == "" || line[0] == '#' {
			continue
		}
		if words := strings.Fields(line); words[0] == "start" {
			running.end()
			running = startMonitor(t, folder, words[1:])
			_, instance := running.ask(t, "GET /")
			isBellows = strings.Contains(instance, "Bellows")
			continue
		}
		request, answers, _ := strings.Cut(line, " => ")
		expected, ours, differs := strings.Cut(answers, " | Bellows ")
		if differs && isBellows {
			expected = ours
		}
		if status, body := running.ask(t, request); !matches(t, status, body, expected) {
			t.Errorf("line %d: %s\n\tgave %d %s\n\tand not %s", number+1, request, status, body, expected)
		}
	}
}
