package convert

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/openenvvm/openenvvm/internal/bundle"
	"github.com/openenvvm/openenvvm/internal/convert/source"
	"github.com/openenvvm/openenvvm/internal/convert/task"
	"github.com/openenvvm/openenvvm/internal/docker"
	"github.com/openenvvm/openenvvm/internal/rootfs"
	"github.com/openenvvm/openenvvm/internal/store/cache"
	"github.com/openenvvm/openenvvm/internal/store/workdir"
)

// Outcome is what became of one task of a set.
type Outcome struct {
	Name      string
	Unchanged bool
	Err       error
}

// set is one run of Set.
type set struct {
	Options
	sharing sharing
	files   *sharedFiles
	// kernels has each CPU's kernel and modules, and pythonLibs those of each image, by the key of its layers.
	kernels, pythonLibs sync.Map
}

// member is a task on its way to a package.
type member struct {
	Outcome
	*conversion
	image      *docker.Image
	fromEngine bool
}

// Set writes a package for each task into the folder options.Output, so many at once. It leaves those
// that have not changed, unless options.Force or options.Pull is set. One task's failure does not stop the others.
func Set(ctx context.Context, tasks map[string]string, options Options, jobs int) (outcomes []Outcome, err error) {
	s := &set{Options: options, sharing: newSharing()}
	if err := (&conversion{Options: options}).checkKernel(); err != nil {
		return nil, err
	} else if s.Context != "" {
		return nil, errors.New("each task is built in its own environment folder, so leave --context out")
	} else if _, err := os.Lstat(filepath.Join(s.Output, bundle.MetadataFile)); err == nil {
		return nil, fmt.Errorf("%s is a package, and a set of tasks needs a folder for many; choose another --output", s.Output)
	}
	var work *workdir.Dir
	if err = os.MkdirAll(s.Output, 0o755); err == nil {
		work, err = workdir.New(s.Output, bundle.DraftPrefix)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w; choose another --output", s.Output, err)
	}
	defer func() { err = errors.Join(err, work.Remove()) }()
	s.files = &sharedFiles{dir: work.Path, files: map[string]*sharedFile{}}

	var members []*member
	for _, name := range slices.Sorted(maps.Keys(tasks)) {
		members = append(members, s.membersOf(name, tasks[name])...)
	}
	// Where to cut an image is known only once all are there.
	s.each(ctx, members, jobs, "Built", s.obtain)
	s.survey(members)
	s.each(ctx, members, jobs, "Wrote", s.write)
	for _, m := range members {
		outcomes = append(outcomes, m.Outcome)
	}
	return outcomes, context.Cause(ctx)
}

// membersOf returns a member for the agent's environment, and one for each verifier that has its own image.
func (s *set) membersOf(name, dir string) (members []*member) {
	t, err := task.Read(dir)
	if err != nil {
		return []*member{{Outcome: Outcome{Name: name, Err: err}}}
	}
	environments := t.Environments()
	for _, part := range slices.Sorted(maps.Keys(environments)) {
		members = append(members, s.newMember(task.PackageName(name, part), dir, environments[part]))
	}
	return members
}

func (s *set) newMember(name, dir string, environment task.Environment) *member {
	options := s.Options
	options.Output, options.Log = filepath.Join(s.Output, name+bundle.Extension), s.Log.WithField("task", name)
	options.Progress = quietProgress{LogProgress{options.Log}}
	m := &member{Outcome: Outcome{Name: name}, conversion: &conversion{Options: options, source: source.Source{Location: dir}, taskPart: environment.Dir}}
	var digest string
	if digest, m.Err = task.Digest(dir, environment); m.Err != nil {
		return m
	}
	var kernel string
	if info, err := os.Stat(s.Kernel); err == nil {
		kernel = cache.Identity(info)
	}
	m.meta.EnvName = name
	m.meta.SourceKey = cache.Key(digest, task.Revision, s.ForceBuild && environment.Image != "", rootfs.Revision, kernel, s.Machine, s.BuildArgs, fmt.Sprint(s.BaseImages), s.IgnoreLock, s.Platform, s.NoInit)
	old, err := bundle.Open(options.Output)
	m.Unchanged = err == nil && old.Metadata.SourceKey == m.meta.SourceKey && !s.Force && !s.Pull
	return m
}

// quietProgress leaves the stages of hundreds of tasks to --verbose.
type quietProgress struct{ LogProgress }

func (p quietProgress) Stage(name string) { p.Log.Debug(name) }

// each does a step for the members that still need it.
func (s *set) each(ctx context.Context, members []*member, jobs int, verb string, step func(context.Context, *member) error) {
	members = slices.DeleteFunc(slices.Clone(members), func(m *member) bool { return m.Unchanged || m.Err != nil })
	var workers errgroup.Group
	var done atomic.Int64
	workers.SetLimit(jobs)
	for _, m := range members {
		workers.Go(func() error {
			if m.Err = context.Cause(ctx); m.Err == nil {
				m.Err = m.inDraft(func() error { return step(ctx, m) })
			}
			if count := done.Add(1); m.Err == nil {
				s.Log.Infof("%s %s (%d of %d)", verb, m.Name, count, len(members))
			} else if ctx.Err() == nil {
				s.Log.Warnf("%s failed (%d of %d); the end says why", m.Name, count, len(members))
			}
			return nil
		})
	}
	_ = workers.Wait() // each member has its own error
}

// inDraft holds a draft and an engine only for one step, since a set may have thousands of tasks.
func (m *member) inDraft(step func() error) (err error) {
	if m.draft, err = bundle.NewDraft(m.Output, true); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.draft.Close()) }()
	defer m.release()
	return step()
}

func (s *set) obtain(ctx context.Context, m *member) (err error) {
	if m.image, err = m.obtain(ctx); err != nil {
		return err
	}
	m.fromEngine = m.engine != nil
	return checkArch(m.image)
}

// survey counts who shares what, and offers the files of the packages that are there.
func (s *set) survey(members []*member) {
	replaced := map[string]bool{}
	for _, m := range members {
		if m.image != nil && m.Err == nil {
			s.sharing.add(m.image.Layers)
			replaced[m.Name+bundle.Extension] = true
		}
	}
	if len(replaced) == 0 {
		return
	}
	for _, dir := range bundle.InFolder(s.Output) {
		pkg, err := bundle.Open(dir)
		if err != nil || pkg.Metadata.RootfsKey != layersKey {
			continue
		}
		layers, runs := runsOf(pkg.Metadata.Layers)
		isKept := !replaced[filepath.Base(dir)]
		if isKept {
			s.sharing.add(layers)
		}
		for i, r := range runs {
			s.sharing.disks[r.key(layers)] = s.sharing.disks[r.key(layers)] || isKept
			s.files.offer(r.key(layers), pkg, bundle.LayerFile(i))
		}
		for _, name := range []string{bundle.KernelFile, bundle.ModulesFile} {
			s.files.offer(cache.Key(pkg.Metadata.Files[name]), pkg, name)
		}
		s.pythonLibs.Store(cache.Key(layers), pkg.Metadata.PythonLibs)
	}
}
