package main

import (
	"github.com/spf13/cobra"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/bundle/registry"
)

func newInspectCommand(a *app) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "inspect PACKAGE...",
		Short: "Describe packages, as JSON",
		Long:  "Inspect prints a list with each package's metadata, its path and the size of its VM. A PACKAGE is a folder or oci:REF.",
		Example: `  openenvvm inspect echo.microvm
  openenvvm inspect oci:registry.example/envs/echo:1 | jq '.[0].image.cmd'`,
		Args: arguments(1, -1, "one package or more"),
		RunE: func(cmd *cobra.Command, targets []string) error {
			type description struct {
				Path string `json:"path"`
				bundle.Metadata
			}
			var all []description
			for _, target := range targets {
				pkg, release, err := registry.Open(cmd.Context(), target, a.transferProgress())
				if err != nil {
					return err
				}
				release()
				pkg.Metadata.MemoryMB, pkg.Metadata.VCPUCount = pkg.Machine.MemoryMiB, pkg.Machine.VCPUs
				all = append(all, description{pkg.Dir, pkg.Metadata})
			}
			a.screen.SetStatus("")
			return printJSON(all)
		},
	}
	cmd.Flags().Bool("json", true, "print JSON, as it does anyway")
	return cmd
}
