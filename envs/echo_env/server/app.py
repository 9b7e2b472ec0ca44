"""An environment of tools that hand a message back."""

from typing import Any
from uuid import uuid4

from fastmcp import FastMCP
from openenv.core.env_server import create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from openenv.core.env_server.types import Action, Observation, State


class EchoEnvironment(MCPEnvironment):
    def __init__(self) -> None:
        self._heard: list[str] = []
        self._episode_id = str(uuid4())
        tools = FastMCP("echo_env")

        @tools.tool
        def echo_message(message: str) -> str:
            """Return the message as it is."""
            self._heard.append(message)
            return message

        @tools.tool
        def history() -> list[str]:
            """Return every message of this episode."""
            return self._heard

        super().__init__(tools)

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Observation:
        self._heard = []
        self._episode_id = episode_id or str(uuid4())
        return Observation(done=False, reward=0.0)

    def _step_impl(self, action: Action, timeout_s: float | None = None, **kwargs: Any) -> Observation:
        raise ValueError("this environment takes list_tools and call_tool actions only")

    @property
    def state(self) -> State:
        return State(episode_id=self._episode_id, step_count=len(self._heard))


app = create_app(EchoEnvironment, CallToolAction, CallToolObservation, env_name="echo_env")
