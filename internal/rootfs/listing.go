package rootfs

import (
	"archive/tar"
	"bufio"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"time"
)

// maxListing is the size of a listing of some three million files, which is as many as an image may have.
const maxListing = 512 << 20

// Listing is what a container sees of its files and a tar from the engine does not hold. Programs such
// as uv and make compare these times with those that they noted during the build.
type Listing struct {
	times      map[nameKey]fileTimes
	attributes map[nameKey]map[string]string
}

// nameKey stands for a name, and takes less memory.
type nameKey [16]byte

func keyOf(name string) nameKey {
	sum := sha256.Sum256([]byte(name))
	return nameKey(sum[:])
}

type timestamp struct {
	Seconds     int64
	Nanoseconds uint32
}

func (t timestamp) time() time.Time { return time.Unix(t.Seconds, int64(t.Nanoseconds)) }

type fileTimes struct{ Modified, Changed, Born timestamp }

// listingRecord starts each file's entry, in little-endian order. Its strings follow, each after
// its length in 16 bits: the file's name, and then the name and the value of each extended attribute.
type listingRecord struct {
	Times   fileTimes
	Strings uint16
}

// Read replaces the listing with the one that convert's listing.py printed.
func (l *Listing) Read(from io.Reader) error {
	*l = Listing{times: map[nameKey]fileTimes{}, attributes: map[nameKey]map[string]string{}}
	for in := bufio.NewReader(io.LimitReader(from, maxListing)); ; {
		if _, err := in.Peek(1); errors.Is(err, io.EOF) {
			return nil
		}
		if err := l.readEntry(in); err != nil {
			return fmt.Errorf("the list of the image's files is damaged, or over the limit of %d MiB: %w; convert with --no-bytecode", maxListing>>20, err)
		}
	}
}

func (l *Listing) readEntry(in io.Reader) error {
	var record listingRecord
	if err := binary.Read(in, binary.LittleEndian, &record); err != nil {
		return err
	} else if record.Strings%2 == 0 {
		return errors.New("an attribute has no value")
	}
	texts := make([]string, record.Strings)
	for i := range texts {
		var size uint16
		if err := binary.Read(in, binary.LittleEndian, &size); err != nil {
			return err
		}
		text := make([]byte, size)
		if _, err := io.ReadFull(in, text); err != nil {
			return err
		}
		texts[i] = string(text)
	}
	key := keyOf(texts[0])
	l.times[key] = record.Times
	if len(texts) > 1 {
		l.attributes[key] = map[string]string{}
	}
	for i := 1; i < len(texts); i += 2 {
		l.attributes[key][xattrRecord+texts[i]] = texts[i+1]
	}
	return nil
}

// header is [Header], with what the listing knows of the file.
func (l Listing) header(name string, in *tar.Header) *tar.Header {
	key := keyOf(name)
	if attributes := l.attributes[key]; attributes != nil {
		maps.Copy(attributes, in.PAXRecords)
		in.PAXRecords = attributes
	}
	out := Header(name, in)
	if times, listed := l.times[key]; listed {
		// repair moves the birth time to its own field.
		out.ModTime, out.ChangeTime, out.AccessTime = ext4Time(times.Modified.time()), ext4Time(times.Changed.time()), ext4Time(times.Born.time())
	}
	return out
}
