package docker

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"net"
	"os"
	"path"
	"path/filepath"
	"strings"
	"time"

	"github.com/docker/cli/cli/config"
	"github.com/docker/docker/api/types/build"
	"github.com/moby/buildkit/session"
	"github.com/moby/buildkit/session/auth/authprovider"
	"github.com/moby/buildkit/session/filesync"
	"github.com/moby/buildkit/session/secrets/secretsprovider"
	"github.com/moby/buildkit/util/staticfs"
	"github.com/tonistiigi/fsutil"
	fstypes "github.com/tonistiigi/fsutil/types"

	"github.com/openenvvm/openenvvm/internal/host/owner"
	"github.com/openenvvm/openenvvm/internal/store/cache"
)

// Build describes one image to build.
type Build struct {
	// Dockerfile is the text to build, which need not be on disk.
	Dockerfile []byte
	// Ignore, if set, is used instead of the context's .dockerignore.
	Ignore []byte
	// Context is the folder that COPY reads. It may be empty.
	Context string
	// Exclude has patterns for what is left out whatever .dockerignore says.
	Exclude []string
	// Files are added to the context.
	Files map[string][]byte

	Tag      string
	Args     map[string]string
	Secrets  map[string][]byte
	Network  string
	Platform string
	Progress Progress
}

// Progress hears how a build is going.
type Progress interface {
	// Detail names a part of the work that has begun.
	Detail(text string)
	// Output is a line that the work printed.
	Output(line string)
}

// Silent is a [Progress] that shows nothing.
type Silent struct{}

// Detail implements [Progress].
func (Silent) Detail(string) {}

// Output implements [Progress].
func (Silent) Output(string) {}

// Build builds an image with BuildKit and returns its id. A step that fails
// gives a [*BuildError].
func (e *Engine) Build(ctx context.Context, b Build) (string, error) {
	// BuildKit's client keeps a seed beside the user's settings.
	defer owner.Track(filepath.Join(config.Dir(), ".token_seed"), filepath.Join(config.Dir(), ".token_seed.lock"))()
	// The engine calls back through the session for files, secrets and registry
	// credentials. Current engines pull nothing without one.
	sess, err := e.newSession(ctx, b)
	if err != nil {
		return "", err
	}
	buildCtx, cancel := context.WithCancelCause(ctx)
	sessionEnded := make(chan struct{})
	go func() {
		defer close(sessionEnded)
		err := sess.Run(buildCtx, func(ctx context.Context, proto string, meta map[string][]string) (net.Conn, error) {
			return e.api.DialHijack(ctx, "/session", proto, meta)
		})
		if err != nil {
			cancel(fmt.Errorf("opening a BuildKit session: %w; this needs Docker 20.10 or later", err))
		}
	}()
	defer func() {
		cancel(nil)
		_ = sess.Close()
		<-sessionEnded
	}()

	args := map[string]*string{}
	for name, value := range b.Args {
		args[name] = &value
	}
	response, err := e.api.ImageBuild(buildCtx, nil, build.ImageBuildOptions{
		Version:       build.BuilderBuildKit,
		SessionID:     sess.ID(),
		RemoteContext: "client-session",
		Dockerfile:    dockerfileName,
		Tags:          []string{b.Tag},
		BuildArgs:     e.config.ParseProxyConfig(e.api.DaemonHost(), args),
		NetworkMode:   b.Network,
		Platform:      b.Platform,
	})
	id := ""
	if err == nil {
		id, err = followBuild(response.Body, b.Progress)
		err = errors.Join(err, response.Body.Close())
	}
	if buildCtx.Err() != nil {
		return "", context.Cause(buildCtx)
	}
	return id, err
}

const dockerfileName = "Dockerfile"

func (e *Engine) newSession(ctx context.Context, b Build) (*session.Session, error) {
	files, err := contextFiles(b)
	if err != nil {
		return nil, err
	}
	recipe := map[string][]byte{dockerfileName: b.Dockerfile}
	if b.Ignore != nil {
		recipe[dockerfileName+".dockerignore"] = b.Ignore
	}
	// With a stable key, the engine asks only for the files that changed.
	host, _ := os.Hostname()
	sess, err := session.NewSession(ctx, cache.Key(host, b.Tag, b.Context))
	if err != nil {
		return nil, err
	}
	sess.Allow(filesync.NewFSSyncProvider(filesync.StaticDirSource{"context": files, "dockerfile": memoryFiles(recipe)}))
	sess.Allow(secretsprovider.FromMap(b.Secrets))
	sess.Allow(authprovider.NewDockerAuthProvider(authprovider.DockerAuthProviderConfig{
		AuthConfigProvider: authprovider.LoadAuthConfig(e.config),
	}))
	return sess, nil
}

func contextFiles(b Build) (fsutil.FS, error) {
	if b.Context == "" {
		return memoryFiles(b.Files), nil
	}
	files, err := fsutil.NewFS(b.Context)
	if err != nil {
		return nil, err
	}
	files, err = fsutil.NewFilterFS(files, &fsutil.FilterOpt{
		ExcludePatterns: b.Exclude,
		// COPY gives files to root, as the docker client arranges.
		Map: func(_ string, stat *fstypes.Stat) fsutil.MapResult {
			stat.Uid, stat.Gid = 0, 0
			return fsutil.MapResultKeep
		},
	})
	if err != nil || len(b.Files) == 0 {
		return files, err
	}
	return staticfs.NewMergeFS(files, memoryFiles(b.Files)), nil
}

func memoryFiles(contents map[string][]byte) fsutil.FS {
	files := staticfs.NewFS()
	for name, data := range contents {
		// The engine takes a file whose size and time are unchanged to be unchanged.
		files.Add(name, &fstypes.Stat{Mode: 0o644, ModTime: int64(crc32.ChecksumIEEE(data)>>1) * int64(time.Second)}, data)
	}
	return flatFiles{files}
}

// flatFiles mends staticfs, which takes every name that starts with a target to lie below it.
type flatFiles struct{ fsutil.FS }

func (f flatFiles) Walk(ctx context.Context, target string, visit fs.WalkDirFunc) error {
	target = strings.TrimPrefix(path.Clean("/"+filepath.ToSlash(target)), "/")
	return f.FS.Walk(ctx, "", func(name string, entry fs.DirEntry, err error) error {
		if target != "" && name != target {
			return nil
		}
		return visit(name, entry, err)
	})
}
