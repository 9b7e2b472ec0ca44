package lease

import "os"

// Lease holds nothing on Windows, which itself refuses to delete a file that is open.
type Lease struct{}

// Hold returns [fs.ErrNotExist] if dir has gone.
func Hold(dir string) (*Lease, error) {
	_, err := os.Stat(dir)
	return &Lease{}, err
}

// Close ends the lease.
func (*Lease) Close() error { return nil }

// Remove deletes what is not open in dir.
func Remove(dir string) error { return os.RemoveAll(dir) }
