//go:build linux

package e2b

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"

	"github.com/openenvvm/openenvvm/internal/convert/images"
	"github.com/openenvvm/openenvvm/internal/gateway"
	"github.com/openenvvm/openenvvm/internal/gateway/e2b/template"
	"github.com/openenvvm/openenvvm/internal/launch"
	"github.com/openenvvm/openenvvm/internal/pool/checkpoint"
	"github.com/openenvvm/openenvvm/internal/pool/machine"
	"github.com/openenvvm/openenvvm/internal/pool/session"
	"github.com/openenvvm/openenvvm/internal/pool/tokens"
)

// baseTemplate is what a client asks for when its user names none.
const baseTemplate = "base"

type createRequest struct {
	TemplateID string `json:"templateID"`
	timeoutRequest
	sizeRequest
	Metadata        map[string]string `json:"metadata"`
	EnvVars         map[string]string `json:"envVars"`
	AutoPause       bool              `json:"autoPause"`
	AutoPauseMemory *bool             `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	// Secure is ignored: every sandbox has an access token, and every client sends it.
	Secure        bool    `json:"secure"`
	AllowInternet *bool   `json:"allow_internet_access"`
	Network       network `json:"network"`
}

func (c *createRequest) check() error {
	if c.AutoPause && isFalse(c.AutoPauseMemory) {
		return errFilesOnly
	} else if _, err := launch.Entries(c.EnvVars); err != nil {
		return badRequest("envVars: %v", err)
	} else if isFalse(c.Network.ExposeLocalhostPorts) {
		return unsupported("exposeLocalhostPorts: false; give allowPublicTraffic: false to keep every port behind a token")
	}
	return session.CheckLabels(c.Metadata)
}

func (s *Server) create(w http.ResponseWriter, r *http.Request) (any, error) {
	request := createRequest{TemplateID: baseTemplate}
	body, err := decode(w, r, &request)
	if err = cmp.Or(err, request.check()); err != nil {
		return nil, err
	}
	n := notes{
		Template: request.TemplateID, AutoPause: request.AutoPause, AutoResume: request.AutoResume.Enabled,
		Network: request.Network, IdempotencyKey: r.Header.Get("Idempotency-Key"),
	}
	n.Network.AllowInternet = cmp.Or(request.AllowInternet, n.Network.AllowInternet)
	egress, err := n.Network.egress()
	if err != nil {
		return nil, err
	}
	who := gateway.CallerOf(r)
	if n.IdempotencyKey != "" {
		done, err := s.takeTurn(r.Context(), who.Name+":"+n.IdempotencyKey)
		if err != nil {
			return nil, err
		}
		defer done()
		if found, err := s.search(r, url.Values{"idempotencyKey": {n.IdempotencyKey}}); err != nil {
			return nil, err
		} else if len(found) > 0 {
			return s.view(found[0]), nil
		}
	}

	from, err := s.originOf(w, r, &request, body)
	if err != nil {
		return nil, err
	}
	// Start a built template here, since a peer would not have it.
	place := s.placeHere(who)
	if !from.isBuilt {
		place = func(wanted launch.Request) (*session.Session, error) { return s.entrance.Create(w, r, wanted, body) }
	}
	started, err := s.start(r.Context(), who, from, request.sizeRequest, egress, place)
	if err != nil {
		return nil, err
	}
	defer started.Hold()()
	n.Defaults = from.With(request.EnvVars)
	var b *sandbox
	if err = cmp.Or(n.Network.check(started), started.SetLabels(request.Metadata)); err == nil {
		b, err = s.adopt(started, n, request.duration())
	}
	if err != nil {
		started.Close()
		return nil, err
	}
	return s.viewOf(b), nil
}

// takeTurn waits until no other request with this idempotency key is under way.
func (s *Server) takeTurn(ctx context.Context, key string) (done func(), err error) {
	for own := make(chan struct{}); ; {
		other, isTaken := s.creating.LoadOrStore(key, own)
		if !isTaken {
			return func() { s.creating.Delete(key); close(own) }, nil
		}
		select {
		case <-other.(chan struct{}):
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// origin is what a template name resolved to.
type origin struct {
	template.Origin
	name    string
	isBuilt bool
}

// originOf resolves the request's template. It returns errAnswered if a peer has the template and answered the request.
func (s *Server) originOf(w http.ResponseWriter, r *http.Request, request *createRequest, body []byte) (origin, error) {
	if image := request.Metadata[s.config.ImageKey]; image != "" && request.TemplateID == baseTemplate {
		return origin{Origin: template.Origin{Image: image}, name: image}, nil
	}
	who := gateway.CallerOf(r)
	from, err := s.resolve(who, request.TemplateID)
	if err == nil && (from.isBuilt || from.Image == "" && (from.Package == "" && s.pool.HasDefault() || s.pool.HasPackage(who, from.Package))) {
		return from, nil
	}
	return from, cmp.Or(s.sendToHolder(w, r, from.name, hasBuild, body), err)
}

// resolve looks a name up as a built template, then as a package, and otherwise takes it for an image.
func (s *Server) resolve(who tokens.Caller, name string) (origin, error) {
	if name == baseTemplate {
		name = cmp.Or(s.config.Base, name)
	}
	from, ref := origin{name: name}, template.ParseRef(name)
	switch t, err := s.templates.Of(who.Name).Find(ref); {
	case err == nil:
		build, err := t.Ready(ref)
		from.Origin, from.isBuilt = build.Origin, true
		return from, err
	case !errors.Is(err, template.ErrUnknown):
		return from, err
	case name == baseTemplate && !s.pool.HasPackage(who, name): // use the pool's default package, if it has one
	case !s.pool.HasPackage(who, name) && strings.ContainsAny(name, "/:@"):
		from.Image = name
	default:
		from.Package = name
	}
	return from, nil
}

// placing creates a session, without starting it.
type placing func(launch.Request) (*session.Session, error)

func (s *Server) placeHere(who tokens.Caller) placing {
	return func(request launch.Request) (*session.Session, error) {
		return s.pool.NewSession(who, session.ByURL, request)
	}
}

// start starts a session from an origin, with its start command running. The caller closes it.
func (s *Server) start(ctx context.Context, who tokens.Caller, from origin, size sizeRequest, egress string, place placing) (started *session.Session, err error) {
	canBoot := from.Package+from.Image != ""
	if from.Checkpoint != "" && !size.differsFrom(from.VCPUs, from.MemoryMiB) {
		started, err := s.pool.Resume(ctx, who, from.Checkpoint, "", cmp.Or(egress, launch.AllAllowed), true)
		if !canBoot || !errors.As(err, new(*checkpoint.UnfitError)) && !errors.Is(err, checkpoint.ErrUnknown) {
			return started, err
		}
	} else if from.Checkpoint != "" && !canBoot {
		return nil, unsupported("another cpuCount or memoryMB than a snapshot has; leave those out")
	}
	request := launch.Request{
		Package: from.Package, Image: from.Image, Egress: egress,
		VCPUs: cmp.Or(size.CPUCount, from.VCPUs), MemoryMiB: cmp.Or(size.MemoryMB, from.MemoryMiB),
	}
	started, err = place(request)
	if unknown := err; errors.As(unknown, new(*machine.UnknownError)) && !from.isBuilt && from.Package != "" {
		// Try the name as a Docker Hub image.
		request.Package, request.Image = "", from.Package
		if started, err = place(request); errors.Is(err, images.ErrForbidden) || errors.Is(err, images.ErrBadReference) {
			err = unknown
		}
	}
	if err != nil {
		return nil, from.explain(err)
	}
	if err = started.Start(ctx); err == nil {
		err = from.StartUp(ctx, started)
	}
	if err != nil {
		started.Close()
		return nil, from.explain(err)
	}
	return started, nil
}

// explain rewords an error for a client that asked for a template. Harbor looks for "does not exist".
func (o origin) explain(err error) error {
	var unknown *machine.UnknownError
	switch {
	case errors.As(err, &unknown) && unknown.Name == "":
		return refuse(http.StatusNotFound, `the template "base" does not exist; name another, or start the pool with --e2b-base PACKAGE|IMAGE`)
	case unknown != nil, errors.Is(err, images.ErrMissing):
		return refuse(http.StatusNotFound, "the template %.200q does not exist: %v", o.name, err)
	}
	return err
}
