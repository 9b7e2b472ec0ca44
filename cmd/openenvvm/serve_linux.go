package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/text/shell"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// service is what run and pool have in common: a port and a line in ps.
type service struct {
	*app
	listener net.Listener
	item     control.Item
	journal  terminal.Journal
}

func newService(a *app, kind control.Kind) *service {
	s, id := &service{app: a}, make([]byte, 6)
	rand.Read(id)
	s.item = control.Item{ID: hex.EncodeToString(id), Kind: kind, Created: time.Now(), PID: os.Getpid()}
	a.log.AddHook(s)
	return s
}

// listen takes the service's port. The caller closes the listener.
func (s *service) listen(address listenAddress, keepAlive net.KeepAliveConfig) (err error) {
	if s.listener, err = address.listen(keepAlive); err == nil {
		s.item.URL = "http://" + s.listener.Addr().String()
	}
	return err
}

// target is the service as an operator reaches it. Stop does what two signals would.
func (s *service) target(state string) control.Target {
	t := control.Target{Item: s.item, Journal: &s.journal, Life: context.Background(), Stop: func(grace time.Duration) {
		s.stop(stopSignal(syscall.SIGTERM))
		time.AfterFunc(grace, func() { s.rush(stopSignal(syscall.SIGTERM)) })
	}}
	t.State = state
	return t
}

// announce writes the ready event, which programs wait for.
func (s *service) announce(vmm, more string) {
	where := "at " + s.item.URL
	if s.listener == nil {
		where = fmt.Sprintf(`to commands such as "%s"`, shell.Self("exec", "-it", s.item.ID, "sh"))
	}
	s.log.WithFields(logrus.Fields{"event": "ready", "id": s.item.ID, "url": s.item.URL}).Infof("Serving %s %s (%s, ready in %.2fs)%s",
		s.item.Environment, where, vmm, time.Since(s.item.Created).Seconds(), more)
}

// output shows and records a line of a guest. Only a pool names the session.
func (s *service) output(session string, stderr bool, line string) {
	labelled := line
	if session != "" {
		labelled = "[session=" + session + "] " + line
	}
	s.journal.Add(stderr, labelled)
	if s.logFormat == "json" {
		labelled = guestLineJSON(session, stderr, line)
	}
	_, _ = s.screen.Beside(outputStream(stderr)).Write([]byte(labelled + "\n")) // a closed pipe must not end the VM
}

func outputStream(stderr bool) *os.File {
	if stderr {
		return os.Stderr
	}
	return os.Stdout
}

// Levels implements [logrus.Hook].
func (*service) Levels() []logrus.Level { return logrus.AllLevels }

// Fire implements [logrus.Hook], so that logs shows why a VM died beside what it wrote.
func (s *service) Fire(entry *logrus.Entry) error {
	text, err := plainFormatter{}.Format(entry)
	s.journal.Add(true, strings.TrimSuffix(string(text), "\n"))
	return err
}
