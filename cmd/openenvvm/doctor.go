package main

import (
	"errors"
	"slices"

	"github.com/spf13/cobra"

	"github.com/openenvvm/openenvvm/internal/doctor"
	"github.com/openenvvm/openenvvm/internal/host/owner"
	"github.com/openenvvm/openenvvm/internal/text/report"
)

func newDoctorCommand(a *app) *cobra.Command {
	var asJSON, install bool
	var release, dir string
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this machine, and say how to fix what is wrong",
		Long: `Doctor checks Docker, KVM, the VMMs, TUN, cgroups, limits and disk space, as the user
who runs it. It exits with 1 if no VM can run, and with 0 if there are only warnings.`,
		Example: `  sudo openenvvm doctor
  sudo openenvvm doctor --install`,
		Args: arguments(0, 0, "no argument"),
		RunE: func(cmd *cobra.Command, _ []string) (err error) {
			if install {
				giveBack := owner.Track(dir+"/firecracker", dir+"/jailer")
				err = doctor.Install(cmd.Context(), release, dir)
				giveBack()
				if err != nil {
					return err
				}
				a.log.Infof("Installed Firecracker %s and its jailer in %s", release, dir)
			}
			checks := doctor.Examine(cmd.Context())
			if asJSON {
				err = printJSON(checks)
			} else {
				var rows [][]string
				for _, c := range checks {
					rows = append(rows, []string{string(c.Status), c.Name, c.Message})
					if c.Remedy != "" {
						rows = append(rows, []string{"", "", "What to do: " + c.Remedy})
					}
				}
				err = printTable(rows)
			}
			if slices.ContainsFunc(checks, func(c doctor.Check) bool { return c.Status == report.Fail }) {
				return errors.Join(err, errors.New("no VM can run here until what failed is mended"))
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the checks as JSON")
	cmd.Flags().BoolVar(&install, "install", false, "first download Firecracker and its jailer, and verify their digest")
	cmd.Flags().StringVar(&release, "firecracker-version", doctor.DefaultRelease, "the `release` to install")
	cmd.Flags().StringVar(&dir, "dir", doctor.DefaultDir(), "the `folder` to install into")
	return cmd
}
