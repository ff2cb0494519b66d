// Drives the official Go SDK through each way of connecting. Run it on the node's network.
// It prints one JSON object: for each way, "ok" or what went wrong.
package main

import (
	"archive/tar"
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"reflect"
	"time"

	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/agent-sandbox/clients/go/sandbox"
)

const router = "http://sandbox-router-svc.agent-sandbox-system.svc.cluster.local:8080"

var ways = map[string]sandbox.Options{
	"tunnel":                 {},
	"direct":                 {APIURL: router, HTTPTransport: withToken{}},
	"gateway":                {GatewayName: "sandboxes"},
	"pod-ip":                 {Connectivity: sandbox.ConnectivityInClusterPodIP},
	"sandboxd-pod-tunnel":    {Runtime: sandbox.RuntimeSandboxd},
	"sandboxd-router-tunnel": {Runtime: sandbox.RuntimeSandboxd, Connectivity: sandbox.ConnectivityRouterPortForward},
	"sandboxd-service":       {Runtime: sandbox.RuntimeSandboxd, Connectivity: sandbox.ConnectivityInClusterService},
}

type withToken struct{}

func (withToken) RoundTrip(request *http.Request) (*http.Response, error) {
	request = request.Clone(request.Context())
	request.Header.Set("Authorization", "Bearer "+os.Getenv("SANDBOX_ROUTER_TOKEN"))
	return http.DefaultTransport.RoundTrip(request)
}

func main() {
	outcomes := map[string]string{}
	for name, options := range ways {
		options.RouterNamespace = "agent-sandbox-system"
		outcomes[name] = drive(options, os.Args[1])
	}
	outcomes["no-router-namespace"] = drive(sandbox.Options{}, os.Args[1])
	check(json.NewEncoder(os.Stdout).Encode(outcomes))
}

func drive(options sandbox.Options, pool string) (outcome string) {
	defer func() {
		if failure := recover(); failure != nil {
			outcome = fmt.Sprint(failure)
		}
	}()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	options.RestConfig = must(clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG")))
	options.WarmPoolName, options.Quiet = pool, true
	client := must(sandbox.NewClient(ctx, options))
	defer client.DeleteAll(ctx)
	box := must(client.CreateSandbox(ctx, pool, "default"))
	useEitherAPI(ctx, box)
	if options.Runtime == sandbox.RuntimeSandboxd {
		useFiles(ctx, box)
		useProcesses(ctx, box)
	}
	return "ok"
}

func useEitherAPI(ctx context.Context, box *sandbox.Sandbox) {
	ran := must(box.Run(ctx, "echo a | tr a b; echo c >&2; exit 3"))
	expect(*ran, sandbox.ExecutionResult{Stdout: "b\n", Stderr: "c\n", ExitCode: 3})
	name, content := `"é" %41\.bin`, bytes.Repeat([]byte{0, 255, '\r', '\n'}, 1<<18)
	check(box.Write(ctx, name, content))
	expect(bytes.Equal(must(box.Read(ctx, name)), content), true)
	expect(must(box.Exists(ctx, "none")), false)
	expect(names(must(box.List(ctx, "."))), []string{name})
}

func useFiles(ctx context.Context, box *sandbox.Sandbox) {
	var archive bytes.Buffer
	writer := tar.NewWriter(&archive)
	check(writer.WriteHeader(&tar.Header{Name: "b/c", Mode: 0o750, Size: 2}))
	must(writer.Write([]byte("hi")))
	check(writer.Close())
	check(box.Extract(ctx, "a", &archive))
	check(box.Copy(ctx, "a/b/c", "a/d", false))
	entry := must(box.Stat(ctx, "a/d"))
	expect([]any{entry.Name, entry.Size, entry.Mode}, []any{"d", int64(2), "0750"})
	expect(must(box.Stat(ctx, "a")).Type, sandbox.FileTypeDirectory)
	expect(names(must(box.List(ctx, "a", sandbox.WithRecursive()))), []string{"b", "b/c", "d"})
	expect(names(must(box.List(ctx, "a", sandbox.WithRecursive(), sandbox.WithMaxDepth(1)))), []string{"b", "d"})
	check(box.Delete(ctx, "a", true))
}

func useProcesses(ctx context.Context, box *sandbox.Sandbox) {
	process := must(box.Commands().Start(ctx, "cat"))
	defer process.Close()
	check(process.WriteStdin(ctx, []byte("in")))
	check(process.CloseStdin(ctx))
	expect(string(must(process.Recv()).Data), "in")
	expect(must(process.Recv()).Type, sandbox.ProcessEventExit)
}

func names(entries []sandbox.FileEntry) (listed []string) {
	for _, entry := range entries {
		listed = append(listed, entry.Name)
	}
	return listed
}

func expect(got, want any) {
	if !reflect.DeepEqual(got, want) {
		panic(fmt.Sprintf("got %#v, want %#v", got, want))
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}
