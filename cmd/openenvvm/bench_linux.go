package main

import "github.com/openenvvm/openenvvm/internal/bench"

var runBench = bench.Run
