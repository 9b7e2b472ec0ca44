//go:build linux

package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"strings"
	"sync/atomic"
	"time"
)

// hostile is text that would be markup in XML or Markdown, a command in a terminal, or one in a CI log.
const hostile = "]]><b>bold</b> | [link](x) \x1b[2J\x00\n::error::forged"

// serveFaulty is a hand-written environment, played over HTTP, that has the fault which $FAULT names.
func serveFaulty(address string) {
	fault, mux := os.Getenv("FAULT"), http.NewServeMux()
	var episodes atomic.Int64
	var outside net.Conn
	if port := os.Getenv("OUTSIDE"); port != "" {
		var err error
		if outside, err = net.Dial("tcp", "host.docker.internal:"+port); err != nil {
			log.Fatal(err)
		}
	}
	route := func(pattern string, answer func(body object) (status int, reply any)) {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			var body object
			_ = json.NewDecoder(r.Body).Decode(&body)
			status, reply := answer(body)
			text, _ := json.Marshal(reply)
			if raw, ok := reply.(string); ok {
				text = []byte(raw)
			}
			w.WriteHeader(status)
			_, _ = w.Write(text)
		})
	}
	fixed := func(pattern, reply string) { route(pattern, func(object) (int, any) { return 200, reply }) }
	if fault != "no health" {
		fixed("GET /health", `{"status":"ok"}`)
	}
	fixed("GET /metadata", `{"name":"faulty"}`)
	fixed("GET /state", `{}`)
	fixed("GET /schema", `{"action":{"required":["move"],"properties":{"move":{"type":"integer"}}},"observation":{"properties":{"task":{"type":"integer"}}}}`)
	if fault == "only tools" {
		fixed("GET /openapi.json", `{"paths":{"/mcp":{}}}`)
		fixed("POST /mcp", `{"result":{"tools":[{"name":"only","inputSchema":{}}]}}`)
		listenAndServe(address, mux)
	}
	fixed("GET /openapi.json", `{"paths":{"/reset":{}}}`)

	route("POST /reset", func(body object) (int, any) {
		seen := object{"task": kernelNumber(), "legal_moves": []int{7}, "episode_id": kernelRandom()}
		if seed, given := body["seed"]; given && fault != "ignores seed" {
			seen["task"] = seed
		} else if fault == "counter" {
			seen["task"] = episodes.Add(1) % 3
		}
		if fault == "hides moves" {
			delete(seen, "legal_moves")
		}
		return 200, object{"observation": seen}
	})
	route("POST /step", func(body object) (int, any) {
		if action, _ := body["action"].(object); action["move"] != 7.0 {
			return 422, "only 7 is a move"
		}
		seen := object{"task": 1}
		commandLine, _ := os.ReadFile("/proc/cmdline")
		switch inVM := strings.Contains(string(commandLine), "OPENENVVM"); fault {
		case "raises":
			log.Println("the step's traceback")
			return 500, hostile
		case "hangs":
			time.Sleep(time.Hour)
		case "wrong type":
			seen["task"] = "one"
		case "NaN":
			return 200, `{"observation":{},"reward":NaN}`
		case "hog":
			hog()
		case "needs connection":
			fmt.Fprintln(outside, "ping")
			if _, err := bufio.NewReader(outside).ReadString('\n'); err != nil {
				return 500, err.Error()
			}
		case "sees VM":
			seen["in_vm"] = inVM
		case "needs Docker":
			if inVM {
				return 500, "this is no container"
			}
		}
		return 200, object{"observation": seen, "reward": 0.5, "done": true}
	})
	listenAndServe(address, mux)
}

// kernelNumber differs between clones, which Go's own generator would not.
func kernelNumber() (n int) {
	_, _ = fmt.Sscanf(kernelRandom(), "%x", &n)
	return n
}

func listenAndServe(address string, handler http.Handler) {
	listener, err := net.Listen("tcp4", address)
	if err == nil {
		fmt.Println("listening on", listener.Addr())
		err = http.Serve(listener, handler)
	}
	log.Fatal(err)
}
