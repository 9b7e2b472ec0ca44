package docker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/distribution/reference"
	"github.com/docker/docker/api/types/image"
	"github.com/docker/docker/api/types/registry"
)

// Obtain gives an image one more tag. It pulls the image first, with the user's
// credentials, if told to or if the engine does not have it for platform.
func (e *Engine) Obtain(ctx context.Context, ref, tag, platform string, pull bool, progress Progress) (*Image, error) {
	arch := strings.TrimPrefix(platform, "linux/")
	fits := func(found *Image) bool { return found != nil && (arch == "" || arch == found.Arch) }
	found, _ := e.Inspect(ctx, ref, arch)
	if pull || !fits(found) {
		err := e.pull(ctx, ref, platform, progress)
		if err == nil {
			found, err = e.Inspect(ctx, ref, arch)
		}
		switch {
		case found != nil && !fits(found):
			return nil, fmt.Errorf("%s is for linux/%s, not %s; build it for that, or pass --platform linux/%[2]s", ref, found.Arch, platform)
		case err != nil && found != nil:
			return nil, fmt.Errorf("could not pull %s: %w\nLeave out --pull to use the image that the engine has", ref, err)
		case err != nil:
			return nil, fmt.Errorf("the engine has no image %s, and could not pull it: %w\nCheck its name, and that docker login has been run for its registry", ref, err)
		}
	}
	return found, e.api.ImageTag(ctx, found.Config.ID, tag)
}

func (e *Engine) pull(ctx context.Context, ref, platform string, progress Progress) error {
	named, err := reference.ParseNormalizedNamed(ref)
	if err != nil {
		return err
	}
	login, err := e.config.GetAuthConfig(reference.Domain(named))
	if err != nil {
		return err
	}
	encoded, err := registry.EncodeAuthConfig(registry.AuthConfig{
		Username: login.Username, Password: login.Password, ServerAddress: login.ServerAddress,
		IdentityToken: login.IdentityToken, RegistryToken: login.RegistryToken,
	})
	if err != nil {
		return err
	}
	stream, err := e.api.ImagePull(ctx, ref, image.PullOptions{RegistryAuth: encoded, Platform: platform})
	if err != nil {
		return err
	}
	defer stream.Close()
	for decoder := json.NewDecoder(stream); ; {
		var message struct{ ID, Status, Progress, Error string }
		switch err := decoder.Decode(&message); {
		case errors.Is(err, io.EOF):
			return nil
		case err != nil:
			return err
		case message.Error != "":
			return errors.New(message.Error)
		}
		progress.Output(message.ID + " " + message.Status + " " + message.Progress)
	}
}
