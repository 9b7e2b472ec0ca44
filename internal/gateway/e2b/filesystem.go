//go:build linux

package e2b

import (
	"context"
	"io/fs"
	"net/http"
	"path"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/openenvvm/openenvvm/internal/guest/agent"
	"github.com/openenvvm/openenvvm/internal/pool/session"
)

const (
	// metadataNamespace starts the extended attributes that hold a file's metadata.
	metadataNamespace = "user.e2b."
	// maxPath is Linux's limit.
	maxPath = 4095
)

func (s *Server) addFileRoutes() {
	const service = "/filesystem.Filesystem/"
	handleUnary(s.envd, service+"Stat", (*caller).stat)
	handleUnary(s.envd, service+"MakeDir", (*caller).makeDir)
	handleUnary(s.envd, service+"Move", (*caller).move)
	handleUnary(s.envd, service+"ListDir", (*caller).listDir)
	handleUnary(s.envd, service+"Remove", (*caller).remove)
	handleStream(s.envd, service+"WatchDir", watchResponse{KeepAlive: &empty{}}, (*caller).watchDir)
	handleUnary(s.envd, service+"CreateWatcher", (*caller).createWatcher)
	handleUnary(s.envd, service+"GetWatcherEvents", (*caller).getWatcherEvents)
	handleUnary(s.envd, service+"RemoveWatcher", (*caller).removeWatcher)
	s.envd.HandleFunc("GET /files", download)
	s.envd.HandleFunc("POST /files", upload)
	s.envd.HandleFunc("GET /health", func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusNoContent) })
}

func checkPath(text string) error {
	if text == "" || len(text) > maxPath || strings.Contains(text, "\x00") {
		return badRequest("give a path of 1 to %d bytes, with no NUL", maxPath)
	}
	return nil
}

func (c *caller) pathTask(op agent.PathOp) agent.Task {
	op.Namespace = metadataNamespace
	return agent.Task{Path: &op, User: c.user, FromHome: true}
}

func (c *caller) entries(ctx context.Context, op agent.PathOp) ([]agent.Entry, error) {
	return ask[agent.Entry](ctx, c.sandbox, c.pathTask(op))
}

type entryInfo struct {
	Name          string            `json:"name"`
	Type          string            `json:"type"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	IsSymlink     bool              `json:"isSymlink,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

func infoOf(e agent.Entry) *entryInfo {
	info := &entryInfo{
		Name: path.Base(e.Path), Type: "FILE_TYPE_FILE", Path: e.Path, Size: e.Size, Mode: uint32(e.Mode.Perm()), Permissions: e.Mode.String(),
		Owner: e.Owner, Group: e.Group, ModifiedTime: e.Modified.UTC(), SymlinkTarget: e.Link, IsSymlink: e.Link != "", Metadata: e.Attributes,
	}
	if e.Mode.IsDir() {
		info.Type = "FILE_TYPE_DIRECTORY"
	} else if e.Mode&fs.ModeSymlink != 0 {
		info.Type = "FILE_TYPE_SYMLINK"
	}
	return info
}

type pathRequest struct {
	Path string `json:"path"`
}

type entryResponse struct {
	Entry *entryInfo `json:"entry"`
}

func (c *caller) entry(ctx context.Context, op agent.PathOp) (entryResponse, error) {
	if err := checkPath(op.Path); err != nil {
		return entryResponse{}, err
	}
	entry, err := agent.Only(c.entries(ctx, op))
	return entryResponse{infoOf(entry)}, err
}

func (c *caller) stat(ctx context.Context, request *pathRequest) (entryResponse, error) {
	return c.entry(ctx, agent.PathOp{Verb: agent.PathStat, Path: request.Path})
}

func (c *caller) makeDir(ctx context.Context, request *pathRequest) (entryResponse, error) {
	response, err := c.entry(ctx, agent.PathOp{Verb: agent.PathMakeFolder, Path: request.Path})
	if err != nil && classify(err).Status == http.StatusConflict {
		err = connect.NewError(connect.CodeAlreadyExists, err)
	}
	return response, err
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func (c *caller) move(ctx context.Context, request *moveRequest) (entryResponse, error) {
	if err := checkPath(request.Destination); err != nil {
		return entryResponse{}, err
	}
	return c.entry(ctx, agent.PathOp{Verb: agent.PathMove, Path: request.Source, Destination: request.Destination})
}

type listRequest struct {
	pathRequest
	Depth uint16 `json:"depth"`
}

func (c *caller) listDir(ctx context.Context, request *listRequest) (map[string][]*entryInfo, error) {
	entries, err := c.entries(ctx, agent.PathOp{Verb: agent.PathList, Path: request.Path, Depth: int(request.Depth)})
	infos := make([]*entryInfo, len(entries))
	for i, entry := range entries {
		infos[i] = infoOf(entry)
	}
	return map[string][]*entryInfo{"entries": infos}, err
}

func (c *caller) remove(ctx context.Context, request *pathRequest) (_ empty, err error) {
	// An empty path would be the user's home.
	if err = checkPath(request.Path); err == nil {
		_, err = c.entries(ctx, agent.PathOp{Verb: agent.PathRemove, Path: request.Path})
	}
	return empty{}, err
}

type watchRequest struct {
	pathRequest
	Recursive    bool `json:"recursive"`
	IncludeEntry bool `json:"includeEntry"`
	// AllowNetworkMounts is ignored, since nothing here refuses to watch such mounts.
	AllowNetworkMounts bool `json:"allowNetworkMounts"`
}

func (w *watchRequest) op(follow bool) agent.PathOp {
	return agent.PathOp{Verb: agent.PathWatch, Path: w.Path, Recursive: w.Recursive, Describe: w.IncludeEntry, Follow: follow}
}

type fileEvent struct {
	Name  string     `json:"name"`
	Type  string     `json:"type,omitempty"`
	Entry *entryInfo `json:"entry,omitempty"`
}

func eventOf(change agent.Change) *fileEvent {
	event := &fileEvent{Name: change.Name, Type: map[agent.ChangeKind]string{
		agent.Created: "EVENT_TYPE_CREATE", agent.Written: "EVENT_TYPE_WRITE", agent.Removed: "EVENT_TYPE_REMOVE",
		agent.Renamed: "EVENT_TYPE_RENAME", agent.AttributesChanged: "EVENT_TYPE_CHMOD",
	}[change.Kind]}
	if change.Entry != nil {
		event.Entry = infoOf(*change.Entry)
	}
	return event
}

// watchResponse has exactly one field set.
type watchResponse struct {
	Start      *empty     `json:"start,omitempty"`
	Filesystem *fileEvent `json:"filesystem,omitempty"`
	KeepAlive  *empty     `json:"keepalive,omitempty"`
}

func (c *caller) watchDir(ctx context.Context, request *watchRequest, send func(watchResponse) error) error {
	_, err := c.run(ctx, c.pathTask(request.op(true)), session.Interactive, agent.Streams{Reply: agent.Decoded(func(change agent.Change) error {
		if change.Watcher != "" {
			return send(watchResponse{Start: &empty{}})
		}
		return send(watchResponse{Filesystem: eventOf(change)})
	})})
	return err
}

type watcherID struct {
	ID string `json:"watcherId"`
}

func (c *caller) createWatcher(ctx context.Context, request *watchRequest) (watcherID, error) {
	first, err := agent.Only(ask[agent.Change](ctx, c.sandbox, c.pathTask(request.op(false))))
	return watcherID{first.Watcher}, err
}

func (c *caller) getWatcherEvents(ctx context.Context, request *watcherID) (map[string][]*fileEvent, error) {
	changes, err := ask[agent.Change](ctx, c.sandbox, c.pathTask(agent.PathOp{Verb: agent.PathChanges, Watcher: request.ID}))
	events := make([]*fileEvent, len(changes))
	for i, change := range changes {
		events[i] = eventOf(change)
	}
	return map[string][]*fileEvent{"events": events}, err
}

func (c *caller) removeWatcher(ctx context.Context, request *watcherID) (empty, error) {
	_, err := c.entries(ctx, agent.PathOp{Verb: agent.PathUnwatch, Watcher: request.ID})
	return empty{}, err
}
