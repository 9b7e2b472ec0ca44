package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/openenvvm/openenvvm/internal/convert"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/network"
	"github.com/openenvvm/openenvvm/internal/text/terminal"
)

// runOnceVerb is how convert runs a guest. Without root that takes a user
// namespace, which only a new process can enter.
const runOnceVerb = "run-once"

func internalCommands(a *app) []*cobra.Command {
	return []*cobra.Command{{
		Use: runOnceVerb + " PACKAGE -- COMMAND...", Hidden: true, Args: cobra.MinimumNArgs(2),
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			gainPrivileges()
			options := launch.Options{Package: args[0], VMM: "auto", Cold: true, Egress: &network.Policy{Listed: true}, Log: a.log}
			options.Link, _ = network.ParseLink(network.DefaultAddress)
			launcher, err := launch.New(cmd.Context(), options)
			if err != nil {
				return err
			}
			defer func() { err = errors.Join(err, launcher.Close()) }()
			exit, err := launcher.RunOnce(cmd.Context(), args[1:], os.Stdout, os.Stderr)
			if err == nil && (exit.Status != 0 || exit.Failure != "") {
				err = errors.New(cmp.Or(exit.Failure, fmt.Sprintf("the command exited with status %d", exit.Status)))
			}
			return err
		},
	}}
}

var runGuest convert.GuestRunner = func(ctx context.Context, pkg string, command []string, stdout io.Writer) error {
	child := exec.CommandContext(ctx, "/proc/self/exe", slices.Concat([]string{runOnceVerb, "--attached", pkg, "--"}, command)...)
	said := terminal.NewTail(10)
	child.Args[0], child.Stdout, child.Stderr = "openenvvm", stdout, said
	child.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // Ctrl-C is for the parent to act on
	attachment, err := child.StdinPipe()
	if err != nil {
		return err
	}
	child.Cancel = attachment.Close
	if err := child.Run(); err != nil {
		return cmp.Or(context.Cause(ctx), fmt.Errorf("the VM failed%s", terminal.Quote("It said", strings.TrimPrefix(said.String(), "error: "))))
	}
	return nil
}
