"""Has stock tool clients, sync and async, use echo_env at the same time."""

import asyncio
import sys

from openenv.core.mcp_client import MCPToolClient

from openenvvm import Pool

url = sys.argv[1]


async def play(word):
    async with MCPToolClient(base_url=url) as env:
        await env.reset()
        await env.call_tool("echo_message", message=word)
        await everyone.wait()
        assert await env.call_tool("history") == [word]
        assert (await env.state()).step_count == 1


async def main():
    global everyone
    everyone = asyncio.Barrier(3)
    await asyncio.gather(play("one"), play("two"), play("three"))


with MCPToolClient(base_url=url).sync() as first:
    first.reset()
    first.call_tool("echo_message", message="sync")
    asyncio.run(main())
    assert first.call_tool("history") == ["sync"]
print("each heard only itself")

with Pool(url).session() as parent, MCPToolClient(base_url=parent.url).sync() as env:
    env.reset()
    env.call_tool("echo_message", message="before")
    with parent.fork()[0] as child, MCPToolClient(base_url=child.url).sync() as forked:
        forked.call_tool("echo_message", message="after")
        assert forked.call_tool("history") == ["before", "after"]
        assert forked.state().step_count == 2
    assert env.call_tool("history") == ["before"]
print("a fork carried on")
