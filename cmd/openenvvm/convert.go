package main

import (
	"errors"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert"
	"github.com/openenvvm/openenvvm/internal/host/owner"
)

func newConvertCommand(a *app) *cobra.Command {
	var flags convertFlags
	cmd := &cobra.Command{
		Use:   "convert SOURCE -o OUT",
		Short: "Make a package from an environment",
		Long: `Convert builds an environment's own Dockerfile, or generates one, and writes the
image as a package that run can boot. It needs no root.

SOURCE is a folder, hf:ORG/SPACE[@REV] or a git URL[#REF[:FOLDER]], which need
Docker or Podman. Or it is an image, which needs neither: docker:IMAGE,
registry:REF, oci-layout:DIR[:TAG] or docker-archive:FILE[:TAG].`,
		Example: `  openenvvm convert ./envs/echo_env -o echo.microvm
  openenvvm convert hf:openenv/echo_env -o echo.microvm
  openenvvm convert docker:my-env:latest -o my.microvm
  openenvvm convert registry:registry.example/my-env:1 -o my.microvm
  openenvvm convert . -o my.microvm --memory 1024 --force
  openenvvm convert . -o my.microvm --base-image python:3.11-slim=mirror.example/python:3.11-slim`,
		Args: oneArgument("environment", false),
		RunE: func(cmd *cobra.Command, args []string) error {
			options, err := flags.parse(cmd)
			if err == nil && options.Output == "" {
				err = errors.New("say where to write the package, with -o or --output")
			}
			if err != nil {
				return usageError(cmd, err)
			}
			if options.Force {
				warnOfCheckpoints(cmd.Context(), a, options.Output)
			}
			defer owner.Track(options.Output)()
			display := newProgress(a)
			options.Source, options.Progress, options.Log = args[0], display, a.log
			pkg, err := convert.Convert(cmd.Context(), options)
			display.end(err == nil)
			if err != nil {
				return err
			}
			a.log.Infof("Wrote %s (%s root disk). Start it with \"sudo openenvvm run\"",
				options.Output, units.BytesSize(float64(pkg.Metadata.Files[bundle.RootfsFile].Size)))
			return nil
		},
	}
	cmd.Flags().StringVarP(&flags.options.Output, "output", "o", "", "the package `folder` to write")
	cmd.Flags().BoolVar(&flags.options.Force, "force", false, "replace a package that is already there")
	flags.register(cmd)
	cmd.Flags().BoolVar(&flags.options.NoInit, "no-init", false, "have every run make the command itself PID 1")
	return cmd
}
