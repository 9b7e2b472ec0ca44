//go:build !linux

package main

import (
	"context"
	"errors"

	"github.com/openenvvm/openenvvm/internal/launch"
)

var errNeedsLinux = errors.New("microVMs run on Linux only; copy the package to a Linux host, or use a Linux VM (WSL 2 on Windows, Lima on macOS)")

func becomeInitInGuest() {}

func run(context.Context, *app, listenAddress, launch.Options) error { return errNeedsLinux }

func runPool(context.Context, *app, *poolFlags, launch.Options) error { return errNeedsLinux }
