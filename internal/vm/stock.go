//go:build linux

package vm

import (
	"slices"
	"sync"
)

// stock keeps a few things that are costly to make. It is safe for concurrent use.
type stock[T any] struct {
	limit   int
	isFit   func(T) bool
	discard func(T)
	makers  sync.WaitGroup

	mu     sync.Mutex
	items  []T
	making int
	closed bool
}

func newStock[T any](limit int, isFit func(T) bool, discard func(T)) *stock[T] {
	return &stock[T]{limit: limit, isFit: isFit, discard: discard}
}

// take returns the oldest item that is fit, and discards those before it.
func (s *stock[T]) take() (item T, found bool) {
	for {
		if item, found = s.pop(); !found || s.isFit(item) {
			return item, found
		}
		s.discard(item)
	}
}

func (s *stock[T]) pop() (item T, found bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if found = len(s.items) > 0; found {
		item = s.items[0]
		s.items = slices.Delete(s.items, 0, 1)
	}
	return item, found
}

// put keeps an item, or discards it if there is no room.
func (s *stock[T]) put(item T) {
	s.mu.Lock()
	keep := !s.closed && len(s.items) < s.limit
	if keep {
		s.items = append(s.items, item)
	}
	s.mu.Unlock()
	if !keep {
		s.discard(item)
	}
}

// refill makes one more item in the background, if there is room. Whoever finds none meets the error for itself.
func (s *stock[T]) refill(make func() (T, error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed || len(s.items)+s.making >= s.limit {
		return
	}
	s.making++
	s.makers.Go(func() {
		if item, err := make(); err == nil {
			s.put(item)
		}
		s.mu.Lock()
		defer s.mu.Unlock()
		s.making--
	})
}

// close discards every item, now and later.
func (s *stock[T]) close() {
	s.mu.Lock()
	s.closed = true
	s.mu.Unlock()
	s.makers.Wait()
	for item, found := s.pop(); found; item, found = s.pop() {
		s.discard(item)
	}
}
