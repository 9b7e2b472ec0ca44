package launch

import (
	"context"
	"fmt"

	"github.com/openenvvm/openenvvm/internal/bundle/registry"
	"github.com/openenvvm/openenvvm/internal/convert/kernel"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/kernels"
)

// defaultKernel returns the folder of the kernel that convert would choose.
func (l *Launcher) defaultKernel(ctx context.Context) (string, error) {
	dir, err := kernel.Default(ctx, l.Bundle.Metadata.Arch, docker.Build{Dockerfile: kernels.Debian, Progress: docker.Silent{}}, registry.LogProgress(l.options.Log))
	if err != nil {
		return "", fmt.Errorf("obtaining the default kernel: %w\nConverting any environment as this user leaves it in the cache", err)
	}
	return dir, nil
}
