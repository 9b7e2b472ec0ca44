//go:build linux

package vm

import "github.com/openenvvm/openenvvm/internal/text/terminal"

// WithLastWords adds the end of the VM's console to an error that quotes nothing yet.
func (v *VM) WithLastWords(err error) error {
	if err == nil {
		return nil
	}
	if _, quoted := terminal.Unquote(err.Error()); quoted != "" {
		return err
	}
	return v.withConsole(err)
}
