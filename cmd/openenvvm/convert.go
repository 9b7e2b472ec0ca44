package main

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert"
	"github.com/openenvvm/openenvvm/internal/docker"
)

// convertFlags are the flags that say how a package is made.
type convertFlags struct {
	options    convert.Options
	buildArgs  []string
	baseImages []string
}

func newConvertCommand(a *app) *cobra.Command {
	var flags convertFlags
	cmd := &cobra.Command{
		Use:   "convert DIR -o OUT",
		Short: "Make a package from an environment",
		Long: `Convert builds an environment's own Dockerfile, at its root or in server/, and
writes the image as a package that run can boot. It needs Docker and nothing else.`,
		Example: `  openenvvm convert ./envs/echo_env -o echo.microvm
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
	return cmd
}

func (f *convertFlags) register(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.IntVar(&f.options.Machine.MemoryMiB, "memory", convert.DefaultMemoryMiB, "the VM's memory, in `MiB`")
	flags.IntVar(&f.options.Machine.VCPUs, "vcpus", convert.DefaultVCPUs, "the VM's `number` of CPUs")
	flags.StringVar(&f.options.Kernel, "kernel", "", "the `path` of a kernel to use instead of Debian's cloud kernel")
	flags.StringArrayVar(&f.buildArgs, "build-arg", nil, "set a build argument: `K=V`, or K to take it from the environment")
	flags.StringVar(&f.options.BuildNetwork, "build-network", "", "the network `mode` of build steps: default, host or none")
	flags.StringArrayVar(&f.baseImages, "base-image", nil, "replace the image FROM, or else every image, with TO: `[FROM=]TO`")
}

func (f *convertFlags) parse(cmd *cobra.Command) (options convert.Options, err error) {
	options = f.options
	if err := options.Machine.Check(); err != nil {
		return options, err
	}
	// What the user did not give, the environment's manifest may.
	if !cmd.Flags().Changed("memory") {
		options.Machine.MemoryMiB = 0
	}
	if !cmd.Flags().Changed("vcpus") {
		options.Machine.VCPUs = 0
	}
	options.BuildArgs = map[string]string{}
	for _, arg := range f.buildArgs {
		name, value, given := strings.Cut(arg, "=")
		if name == "" {
			return options, fmt.Errorf("--build-arg %q has no name; write K=V", arg)
		}
		if !given {
			value, given = os.LookupEnv(name)
		}
		if given {
			options.BuildArgs[name] = value
		}
	}
	options.BaseImages, err = docker.ParseBaseImages(f.baseImages)
	return options, err
}
