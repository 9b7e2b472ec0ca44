package validate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/episode"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/report"
	"github.com/openenvvm/openenvvm/internal/terminal"
)

// checkDocker gives a container the checks that need no VM, and compares the results.
func (v *vmTrial) checkDocker(ctx context.Context) report.Check {
	engine, err := docker.Connect(ctx)
	if err != nil {
		return unjudged(err)
	}
	defer engine.Close()
	other := &trial{Options: v.Options, plan: v.plan}
	lines, aside, err := v.judgeContainer(ctx, engine, other)
	if errors.Is(err, launch.ErrNoContainer) {
		return unjudged(err)
	} else if err != nil {
		other.check("boot", func() report.Check { return failed("", "%v", err) })
	}
	v.result.Docker = report.Pass
	for _, c := range other.result.Checks {
		v.result.Docker = report.Worse(v.result.Docker, c.Status)
	}

	inDocker, inVM := firstFailure(other.result.Checks), firstFailure(v.result.Checks)
	switch {
	case inDocker != nil && inVM != nil:
		return passed("it fails in Docker too, so the fault is the environment's own; there, %s: %s", inDocker.Name, inDocker.Message)
	case inDocker != nil:
		c := warned("The fault is the environment's own, and may come and go.", "it works in a VM, but not in Docker; there, %s: %s", inDocker.Name, inDocker.Message)
		c.Output = inDocker.Output
		return c
	case inVM != nil:
		return failed("Mend what the failed check names. If that is not the environment's doing, report it to openenvvm.", "it works in Docker, but fails the %s check in a VM", inVM.Name)
	case len(v.played) == 0:
		return skipped("no episode was played in a VM")
	case lines != "":
		return warned("A value that depends on the kernel, the CPU or the host's name will differ. Report any other to openenvvm.", "%s", lines)
	}
	return passed("the same actions gave the same replies%s", aside)
}

// judgeContainer records its checks in other, and returns how its episodes differ from the VMs'.
func (v *vmTrial) judgeContainer(ctx context.Context, engine *docker.Engine, other *trial) (lines, aside string, err error) {
	container, err := v.launcher.StartContainer(ctx, engine)
	if err != nil {
		return "", "", err
	}
	defer container.Close()
	client, err := v.launcher.AwaitContainer(ctx, container, cmp.Or(v.port, v.Launch.GuestPort))
	if err != nil {
		return "", "", fmt.Errorf("%w%s", err, terminal.Quote("Its last output", container.LastOutput(ctx)))
	}
	defer client.Close()
	server := episode.Server{Client: client, Life: container.Life(), Timeout: v.Timeout}
	if other.checkServer(ctx, server, func() string { return container.LastOutput(ctx) }) && len(v.played) > 0 {
		again := func() episode.Transcript { return other.replay(ctx, server) }
		lines, aside = differences(other.played, again, "Docker", append([]episode.Transcript{v.played}, v.restored...), "the VM")
	}
	return lines, aside, nil
}

func firstFailure(checks []report.Check) *report.Check {
	if at := slices.IndexFunc(checks, func(c report.Check) bool { return c.Status == report.Fail }); at >= 0 {
		return &checks[at]
	}
	return nil
}
