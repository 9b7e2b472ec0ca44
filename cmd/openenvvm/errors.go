package main

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"
)

// statusError is an error with an exit status of its own.
type statusError struct {
	error
	status int
}

func (e statusError) ExitStatus() int { return e.status }

// usageError is a mistake in the command line.
func usageError(cmd *cobra.Command, err error) error {
	return statusError{fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath()), 2}
}

// oneArgument accepts one argument, and a command after "--" if the verb takes one.
func oneArgument(what string, takesCommand bool) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if dash := cmd.ArgsLenAtDash(); takesCommand && dash >= 0 {
			args = args[:dash]
		}
		if len(args) != 1 {
			return usageError(cmd, fmt.Errorf("%s takes one %s, but got %d", cmd.Name(), what, len(args)))
		}
		return nil
	}
}

func isDiskFull(err error) bool {
	const windowsDiskFull = syscall.Errno(112)
	return errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) ||
		runtime.GOOS == "windows" && errors.Is(err, windowsDiskFull)
}
