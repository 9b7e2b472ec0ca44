package main

import (
	"errors"
	"fmt"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"
)

// badUsage is a mistake in the command line.
type badUsage struct{ error }

func (badUsage) ExitStatus() int { return 2 }

func usageError(cmd *cobra.Command, err error) error {
	return badUsage{fmt.Errorf("%w; see \"%s --help\"", err, cmd.CommandPath())}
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
