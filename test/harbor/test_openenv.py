import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import jobs
import pytest


class ScriptedModel(BaseHTTPRequestHandler):
    """Answers as Terminus expects: it types one command until the screen shows its output."""

    def do_GET(self):
        self.answer({"object": "list", "data": [{"id": "scripted"}]})

    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
        is_done = any("/dev/pts/" in str(message["content"]) for message in messages)
        # Keys that are typed while Terminus's recorder starts are lost, and under emulation that takes seconds.
        commands = [] if is_done else [{"keystrokes": "tty | tee /tmp/terminal\n", "duration": 2}]
        text = json.dumps({"analysis": "", "plan": "", "commands": commands, "task_complete": is_done})
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        self.answer({"id": "1", "object": "chat.completion", "model": "scripted", "choices": [choice], "usage": usage})

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def model_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), ScriptedModel) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_openenv_rolls_out_a_terminal_agent(model_url, tmp_path):
    # Terminus would otherwise install these in the guest, which takes minutes under emulation.
    tools = "RUN apt-get update && apt-get install --yes --no-install-recommends tmux asciinema"
    image = {"environment/Dockerfile": jobs.BASE + tools}
    passes = "grep -q /dev/pts/ /tmp/terminal && grep -q console= /proc/cmdline"
    jobs.write_task(tmp_path / "tasks" / "terminal", passes=passes, files=image)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--sandbox", "openenvvm", "--harness", "terminus-2", "--expose", "direct", "--port", str(port)]
    flags += ["--llm-url", model_url, "--dataset", tmp_path / "tasks", "--trials-dir", tmp_path / "trials"]
    command = [sys.executable, "-m", "openenvvm.harbor.openenv", "rollout", *flags, "--out", tmp_path / "out.json"]
    subprocess.run(command, check=True, timeout=jobs.PATIENCE_S)
    [result] = json.loads((tmp_path / "out.json").read_text())
    assert (result["sandbox"], result["reward"]) == ("openenvvm", 1)
