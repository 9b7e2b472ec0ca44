//go:build linux

package test

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/miekg/dns"
	"github.com/vishvananda/netlink"
)

// The sealed world: this process is the host, and one other namespace has the
// rest. Nothing in it has a way out.
const (
	hostAddress    = "203.0.113.1"
	publicAddress  = "203.0.113.7"
	otherAddress   = "203.0.113.8"
	privateAddress = "10.11.12.13"
)

func TestEgress(t *testing.T) {
	t.Parallel()
	pkg := probe.path(t)
	if !sealed(t) {
		return
	}
	buildWorld(t)
	reachable := func(t *testing.T, args []string, want map[string]bool) {
		wantReachable(t, vmCommand(t, "run", pkg, args...).start().url(), want)
	}
	t.Run("public", func(t *testing.T) {
		reachable(t, []string{"--allow-host", "81"}, map[string]bool{
			"public.test": true, otherAddress: true, "host.docker.internal:81": true,
			"host.docker.internal:80": false, hostAddress: false, privateAddress: false, "private.test": false,
		})
	})
	t.Run("listed", func(t *testing.T) {
		reachable(t, []string{"--egress", "public.test,*.inside.test"}, map[string]bool{
			"public.test": true, "a.inside.test": true, "other.test": false, otherAddress: false, "host.docker.internal:81": false,
		})
	})
	t.Run("none", func(t *testing.T) {
		reachable(t, []string{"--egress", "none"}, map[string]bool{"public.test": false, publicAddress: false})
	})
	t.Run("changed while it runs", func(t *testing.T) {
		p := startPoolOf(t, pkg, "-n", "0")
		s := p.createWith(`{"egress":"none"}`)
		// A connection that opened and was then reset would pass for a network.
		wantReachable(t, s.URL, map[string]bool{"public.test": false})
		wantPhrases(t, fetchFrom(t, s.URL, publicAddress), "connection refused")
		for _, egress := range []string{"*", "none", "public.test"} {
			wantStatus(t, http.StatusNoContent, http.MethodPut, p.base+"/_vm/sessions/"+s.ID+"/egress", `{"egress":"`+egress+`"}`)
			wantReachable(t, s.URL, map[string]bool{"public.test": egress != "none", otherAddress: egress == "*", privateAddress: false})
		}
		wantReachable(t, p.fork(s.ID, "")[0].URL, map[string]bool{"public.test": true, otherAddress: false})
	})
}

func fetchFrom(t *testing.T, server, target string) string {
	_, reply := send(t, http.MethodGet, server+"/fetch?url="+url.QueryEscape("http://"+target), "")
	return reply
}

func wantReachable(t *testing.T, server string, want map[string]bool) {
	t.Helper()
	for target, allowed := range want {
		if reply := fetchFrom(t, server, target); strings.Contains(reply, "reached") != allowed {
			t.Errorf("%s: allowed is %v, but the guest got %q", target, allowed, reply)
		}
	}
}

const sealedVariable = "OPENENVVM_TEST_SEALED"

// sealed runs the test again in network and mount namespaces of its own, and
// reports whether this is that run.
func sealed(t *testing.T) bool {
	needVMM(t)
	if os.Getenv(sealedVariable) != "" {
		return true
	}
	cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v", "-prepared", "-dir", *workDir, "-vmm", *vmm, "-slowdown", fmt.Sprint(*slowdown))
	cmd.Env = append(os.Environ(), sealedVariable+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNET | syscall.CLONE_NEWNS}
	if output, err := cmd.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+" ") {
		t.Errorf("%v\n%s", err, output)
	}
	return false
}

func buildWorld(t *testing.T) {
	up := func(name string, addresses ...string) error {
		link, err := netlink.LinkByName(name)
		if err != nil {
			return err
		}
		for _, text := range addresses {
			address, _ := netlink.ParseAddr(text + "/24")
			if err := netlink.AddrAdd(link, address); err != nil {
				return err
			}
		}
		return netlink.LinkSetUp(link)
	}
	serve := func(address string) error {
		listener, err := net.Listen("tcp4", address)
		if err == nil {
			go http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "reached") })) //nolint:errcheck // it ends with the process
		}
		return err
	}

	outside := make(chan error, 5)
	go func() {
		runtime.LockOSThread()
		defer close(outside)
		outside <- syscall.Unshare(syscall.CLONE_NEWNET)
		outside <- netlink.LinkAdd(&netlink.Veth{LinkAttrs: netlink.LinkAttrs{Name: "world"}, PeerName: "host", PeerNamespace: netlink.NsPid(os.Getpid())})
		outside <- up("world", publicAddress, otherAddress, privateAddress)
		outside <- serve(":80")
	}()
	for err := range outside {
		check(t, err)
	}
	for _, err := range []error{up("lo"), up("host", hostAddress, "10.11.12.1"), serve(":80"), serve("127.0.0.1:81")} {
		check(t, err)
	}

	// The host's resolver is on its own loopback, as with systemd-resolved.
	resolvConf := filepath.Join(writeTree(t, map[string]string{"resolv.conf": "nameserver 127.0.0.53\n"}), "resolv.conf")
	check(t, syscall.Mount(resolvConf, "/etc/resolv.conf", "", syscall.MS_BIND, ""))
	queries, err := net.ListenPacket("udp4", "127.0.0.53:53")
	check(t, err)
	zone := map[string]string{"public.test.": publicAddress, "other.test.": otherAddress, "private.test.": privateAddress, "a.inside.test.": privateAddress}
	go dns.ActivateAndServe(nil, queries, dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) { //nolint:errcheck // it ends with the process
		reply := (&dns.Msg{}).SetReply(query)
		if record, err := dns.NewRR(query.Question[0].Name + " A " + zone[query.Question[0].Name]); err == nil {
			reply.Answer = append(reply.Answer, record)
		}
		_ = w.WriteMsg(reply)
	}))
}

// The main thread must stay in the host's namespace, which NsPid names by it.
func init() { runtime.LockOSThread() }
