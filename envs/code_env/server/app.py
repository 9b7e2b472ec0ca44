"""Runs submitted Python. Files and background processes last as long as the machine does."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from openenv.core.env_server import create_app
from openenv.core.env_server.interfaces import Environment
from openenv.core.env_server.types import Action, Observation, State
from pydantic import Field

DEFAULT_TIMEOUT_S = 30.0
MAX_OUTPUT_BYTES = 64 * 1024


class Code(Action):
    code: str = Field(description="A Python program")


class Result(Observation):
    stdout: str = ""
    stderr: str = ""
    exit_code: int = 0


def read_start(stream: IO[bytes]) -> str:
    stream.seek(0)
    return stream.read(MAX_OUTPUT_BYTES).decode(errors="replace")


class CodeEnvironment(Environment[Code, Result, State]):
    def __init__(self) -> None:
        super().__init__()
        self._state = State(episode_id=str(uuid4()))

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Result:
        self._state = State(episode_id=episode_id or str(uuid4()))
        return Result(reward=0.0)

    def step(self, action: Code, timeout_s: float | None = None, **kwargs: Any) -> Result:
        self._state.step_count += 1
        # Files rather than pipes, which a background process would hold open.
        with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            program = subprocess.Popen(
                [sys.executable, "-"],
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                cwd=Path.home(),
                start_new_session=True,
            )
            try:
                program.communicate(action.code.encode(), timeout_s or DEFAULT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                os.killpg(program.pid, signal.SIGKILL)
            status = program.wait()
            return Result(
                stdout=read_start(stdout), stderr=read_start(stderr), exit_code=status, reward=float(status == 0)
            )

    @property
    def state(self) -> State:
        return self._state


app = create_app(CodeEnvironment, Code, Result, env_name="code_env")
