package main

import (
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"
)

func newStopCommand() *cobra.Command {
	var seconds uint32
	cmd := &cobra.Command{
		Use:   "stop ID...",
		Short: "Stop runs, pools or sessions",
		Long: `Stop does to a run or a pool what Ctrl-C does, and ends it by force once the time is up.
A session is closed, as if its client had deleted it.`,
		Example: `  sudo openenvvm stop 3f2a
  sudo openenvvm stop -t 60 3f2a 91bc`,
		Args:              arguments(1, -1, "one id or more"),
		ValidArgsFunction: completeID,
		RunE: func(cmd *cobra.Command, ids []string) (failures error) {
			for _, id := range ids {
				err := stopItem(cmd.Context(), id, time.Duration(seconds)*time.Second)
				failures = errors.Join(failures, err)
				if err == nil {
					fmt.Println(id)
				}
			}
			return failures
		},
	}
	cmd.Flags().Uint32VarP(&seconds, "timeout", "t", 10, "the `seconds` to wait before using force")
	return cmd
}
