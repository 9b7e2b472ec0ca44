package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"net"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/sirupsen/logrus"

	"github.com/openenvvm/openenvvm/internal/control"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// service is what run and pool have in common: a port, a launcher, and a line in ps.
type service struct {
	*app
	listener net.Listener
	launcher *launch.Launcher
	item     control.Item
	journal  terminal.Journal
}

// serve opens a service for the time of body.
func serve(ctx context.Context, a *app, kind control.Kind, address listenAddress, keepAlive net.KeepAliveConfig, options launch.Options, body func(*service) error) (err error) {
	s, id := &service{app: a}, make([]byte, 6)
	rand.Read(id)
	s.item = control.Item{ID: hex.EncodeToString(id), Kind: kind, Created: time.Now(), PID: os.Getpid()}
	a.log.AddHook(s)
	if s.listener, err = address.listen(keepAlive); err != nil {
		return err
	}
	defer s.listener.Close()
	if s.launcher, err = launch.New(ctx, options); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, s.launcher.Close()) }()
	s.item.Environment, s.item.Package, s.item.URL = s.launcher.Bundle.Metadata.EnvName, s.launcher.Bundle.Dir, "http://"+s.listener.Addr().String()
	return body(s)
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
func (s *service) announce(more string) {
	s.log.WithFields(logrus.Fields{"event": "ready", "id": s.item.ID, "url": s.item.URL}).Infof("Serving %s at %s (%s, ready in %.2fs)%s",
		s.item.Environment, s.item.URL, s.launcher.VMM.Name(), time.Since(s.item.Created).Seconds(), more)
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
