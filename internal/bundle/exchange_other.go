//go:build !linux

package bundle

import "errors"

func exchange(_, _ string) error { return errors.ErrUnsupported }
