package main

import (
	"github.com/spf13/cobra"
)

func newRunCommand(a *app) *cobra.Command {
	var flags runFlags
	cmd := &cobra.Command{
		Use:   "run PACKAGE [-- COMMAND...]",
		Short: "Run a package as one microVM, and forward its port",
		Long: `Run serves a package's environment from a microVM until it is interrupted.

The first run boots the server and takes a snapshot, which every later run
restores. A COMMAND replaces the image's CMD, as it does in "docker run".
A PACKAGE is a folder, or oci:REF for one in a registry.`,
		Example: `  sudo openenvvm run echo.microvm --port 8000
  sudo openenvvm run my.microvm --env-file .env -e LOG_LEVEL=debug
  sudo openenvvm run my.microvm --cold -- python -m server.app`,
		Args: oneArgument("package", true),
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := flags.parse(a, args[1:])
			if err != nil {
				return usageError(cmd, err)
			}
			options.Package = args[0]
			return run(cmd.Context(), a, flags.listenAddress, options)
		},
	}
	flags.register(cmd)
	return cmd
}
