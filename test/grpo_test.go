//go:build linux

package test

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
)

// withTRL runs a script with the Python that "make test-grpo" installs.
func withTRL(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.CommandContext(boundedBy(t, startPatience()), os.Getenv("OPENENVVM_TEST_TRL_PYTHON"), args...)
	cmd.Env = append(os.Environ(), "PYTHONDONTWRITEBYTECODE=1", "OMP_NUM_THREADS=1", "HF_HUB_OFFLINE=1", "HF_HUB_DISABLE_TELEMETRY=1", "TRL_EXPERIMENTAL_SILENCE=1")
	output, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%v: %v\n%s", args, err, output)
	}
	return string(output)
}

// wantTwoSteps reads the trainer's own record of a run. Tools must have been called, and the model must have learnt from them.
func wantTwoSteps(t *testing.T, output string) {
	t.Helper()
	var state struct {
		Steps []struct {
			Calls    float64 `json:"tools/call_frequency"`
			Gradient float64 `json:"grad_norm"`
		} `json:"log_history"`
	}
	check(t, json.Unmarshal([]byte(read(t, output, "checkpoint-2/trainer_state.json")), &state))
	if s := state.Steps; len(s) != 2 || s[0].Calls == 0 || s[1].Calls == 0 || s[0].Gradient+s[1].Gradient == 0 {
		t.Errorf("the steps were %+v", s)
	}
	t.Logf("the steps were %+v", state.Steps)
}

func TestGRPOTrainsAgainstAPool(t *testing.T) {
	if os.Getenv("OPENENVVM_TEST_TRL_PYTHON") == "" {
		t.Skip(`this needs TRL and takes many minutes; "make test-grpo" runs it`)
	}
	// A pool of several packages boots each at its first use, which under emulation is longer than the stock client waits.
	var firstRuns []*process
	for _, env := range []*fixture{boardEnv, codingEnv} {
		firstRuns = append(firstRuns, vmCommand(t, "run", env.path(t), "--egress", "none").start())
	}
	model := filepath.Join(t.TempDir(), "tiny")
	withTRL(t, "../python/examples/tiny_model.py", model)
	train := func(t *testing.T, script, url string) (printed, output string) {
		output = t.TempDir()
		return withTRL(t, script, url, "--model", model, "--steps", "2", "--output", output), output
	}
	for _, first := range firstRuns {
		first.url()
		first.signal(syscall.SIGTERM)
		first.wait()
	}
	p := serving(vmCommand(t, "pool", boardEnv.path(t), codingEnv.path(t), "-n", "8", "--max", "8", "--egress", "none"))
	board := p.base + "/_vm/packages/tictactoe_env"

	t.Run("rewards", func(t *testing.T) {
		wantPhrases(t, withTRL(t, "testdata/board_rewards.py", board), "quitting scores less than losing")
	})
	t.Run("example", func(t *testing.T) {
		_, output := train(t, "../python/examples/trl_board.py", board)
		wantTwoSteps(t, output)
	})
	t.Run("killed VM", func(t *testing.T) {
		printed, _ := train(t, "testdata/grpo_lost_vm.py", board)
		wantPhrases(t, printed, "no killed rollout gave a gradient")
		t.Log(regexp.MustCompile(`step \d: .*`).FindAllString(printed, -1))
	})
	t.Run("mix", func(t *testing.T) {
		_, output := train(t, "../python/examples/trl_mix.py", p.base)
		wantTwoSteps(t, output)
		if packages := get[struct{ Packages []struct{ Warm bool } }](t, p.base+"/_vm/packages").Packages; !packages[0].Warm || !packages[1].Warm {
			t.Errorf("not both environments were used: %+v", packages)
		}
	})
}
