"""Makes a session through one pod, and uses it only through another."""

import sys

from openenv.core.generic_client import GenericEnvClient
from openenv.core.mcp_client import MCPToolClient

from openenvvm import Pool, _http

near, far = Pool(sys.argv[1]), Pool(sys.argv[2])

with far._session({"id": near.session().id}) as parent:
    with MCPToolClient(base_url=parent.url).sync() as tools:
        tools.reset()
        assert [tool.name for tool in tools.list_tools()] == ["note"]
        tools.call_tool("note", text="before")
    for child in parent.fork(2):
        with child, GenericEnvClient(base_url=child.url).sync() as env:
            assert env.step({}).observation["note"] == "before"
    print(_http.request("GET", f"{far._base}/_vm/s/{parent.id}/self", token=far._token)["env"])
assert near.status()["sessions"] == far.status()["sessions"] == 0
print("tools and forks work")
