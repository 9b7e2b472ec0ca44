"""Play one episode of an example environment with the stock openenv client."""

import json
import random
import sys
import urllib.request

from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient


def play_tools(url: str) -> None:
    with MCPToolClient(base_url=url).sync() as env:
        env.reset()
        print("tools:", ", ".join(tool.name for tool in env.list_tools()))
        print("echo_message:", env.call_tool("echo_message", message="Hello from a microVM"))
        print("history:", env.call_tool("history"))


def play_board(url: str) -> None:
    with GenericEnvClient(base_url=url).sync() as env:
        result = env.reset()
        while not result.done:
            result = env.step({"cell": random.choice(result.observation["legal_moves"])})
            print("board:", result.observation["board"])
        print("reward:", result.reward)


def play_code(url: str) -> None:
    with GenericEnvClient(base_url=url).sync() as env:
        env.reset()
        result = env.step({"code": "print(6 * 7)"})
        print("stdout:", result.observation["stdout"].strip())
        print("reward:", result.reward)


def main(url: str) -> None:
    # The request waits while a first run boots the server.
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/schema") as response:
        fields = json.load(response)["action"]["properties"]
    (play_board if "cell" in fields else play_code if "code" in fields else play_tools)(url)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000")
