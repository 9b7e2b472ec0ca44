package doctor

import "github.com/sirupsen/logrus"

// BootOptions says how to try a guest.
type BootOptions struct {
	// VMM is "auto", "firecracker" or "qemu".
	VMM string
	// Kernel, if not empty, is the path of one to use instead of the default.
	Kernel string
	// Version is this program's, for the report.
	Version string
	// Began is told of each step as it begins.
	Began func(step string)
	Log   logrus.FieldLogger
}
