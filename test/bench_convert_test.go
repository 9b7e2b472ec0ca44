//go:build linux

package test

import (
	"archive/tar"
	"bufio"
	"errors"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"
)

var largeGiB = flag.Int64("large", 10, "the size of the large image, in GiB; measuring it takes four times that on disk")

// convertImage returns the time of the stage that compiles bytecode, of all the rest, and the peak memory.
func convertImage(b *testing.B, image string) (bytecode, rest time.Duration, peakMiB float64) {
	pkg := filepath.Join(b.TempDir(), "out.microvm")
	defer os.RemoveAll(pkg)
	began := time.Now()
	p := openenvvm(b, convertArgs("docker:"+image, pkg)...).succeeds()
	took := time.Since(began)
	seconds, err := strconv.ParseFloat(p.await(`bytecode\n\s+done in (\S+)s`)[1], 64)
	check(b, err)
	bytecode = time.Duration(seconds * float64(time.Second))
	return bytecode, took - bytecode, float64(p.cmd.ProcessState.SysUsage().(*syscall.Rusage).Maxrss) / 1024
}

// BenchmarkConvert sets image to package against the usual way of making a root disk.
func BenchmarkConvert(b *testing.B) {
	image, rows := imageOf(b, measured().path(b)), timings{}
	for range *benchRuns {
		syscall.Sync()
		bytecode, rest, _ := convertImage(b, image)
		rows["bytecode"], rows["convert"] = append(rows["bytecode"], bytecode), append(rows["convert"], rest)

		for row, image := range map[string]string{"usual": image, "usual+pyc": compiledImage(b, image)} {
			usual := exec.Command("sh", "-ec", `id=$(docker create "$0"); mkdir tree; docker export "$id" | tar -x -C tree; docker rm "$id"
				mke2fs -q -t ext4 -d tree root.ext4 16G`, image)
			usual.Dir = b.TempDir()
			syscall.Sync()
			rows.time(row, func() { check(b, usual.Run()) })
			check(b, os.RemoveAll(usual.Dir))
		}
	}
	rows.report(b, [2]string{"usual", "convert"}, [2]string{"usual+pyc", "convert"})
}

// compiledImage returns the image that has the same files as the package: those of image, and its bytecode.
func compiledImage(b *testing.B, image string) string {
	tag, err := exec.Command("docker", "image", "inspect", "--format", "{{index .RepoTags 0}}", image).Output()
	check(b, err)
	return strings.TrimSpace(string(tag)) + "-bytecode"
}

// importImage makes an image of files that do not compress.
func importImage(b *testing.B, files, size int64) string {
	layer, to := io.Pipe()
	go func() {
		buffered, noise := bufio.NewWriterSize(to, 1<<20), rand.NewChaCha8([32]byte{})
		out := tar.NewWriter(buffered)
		for i := range files {
			// Close repeats any error.
			_ = out.WriteHeader(&tar.Header{Name: fmt.Sprintf("%d/%d", i/100, i), Mode: 0o644, Size: size})
			_, _ = io.CopyN(out, noise, size)
		}
		to.CloseWithError(errors.Join(out.Close(), buffered.Flush()))
	}()
	load := exec.Command("docker", "import", "-")
	load.Stdin = layer
	id, err := load.Output()
	check(b, err)
	b.Cleanup(func() { check(b, exec.Command("docker", "rmi", "--force", strings.TrimSpace(string(id))).Run()) })
	return strings.TrimSpace(string(id))
}

// BenchmarkConvertManyFiles shows how the time grows with the number of files.
func BenchmarkConvertManyFiles(b *testing.B) {
	images, rows := map[string]string{"20k": importImage(b, 20_000, 1000), "200k": importImage(b, 200_000, 1000)}, timings{}
	for range *benchRuns {
		for row, image := range images {
			_, rest, _ := convertImage(b, image)
			rows[row] = append(rows[row], rest)
		}
	}
	rows.report(b, [2]string{"200k", "20k"})
}

// BenchmarkConvertLargeImage gives the peak memory.
func BenchmarkConvertLargeImage(b *testing.B) {
	_, took, peakMiB := convertImage(b, importImage(b, 1024**largeGiB, 1<<20))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(took.Seconds(), "seconds")
	b.ReportMetric(peakMiB, "peak-MiB")
}
