"""Connects many stock clients to a pool at once, and has each play tictactoe_env or connect4 to its end."""

import asyncio
import collections
import random
import sys
import time

from openenv.core.generic_client import GenericEnvClient

from openenvvm import Pool

url, count = sys.argv[1], int(sys.argv[2])


def move(seen):
    if "legal_actions" in seen:
        return {"column": random.choice(seen["legal_actions"])}
    return {"cell": random.choice(seen["legal_moves"])}


async def start():
    env = GenericEnvClient(base_url=url)
    try:
        await env.connect()
        return env, await env.reset()
    except Exception:
        await env.close()
        raise


async def finish(env, result):
    async with env:
        while not result.done:
            result = await env.step(move(result.observation))


async def main():
    began = time.monotonic()
    started = await asyncio.gather(*(start() for _ in range(count)), return_exceptions=True)
    games = [game for game in started if isinstance(game, tuple)]
    await asyncio.sleep(1)  # for the pool to measure its memory
    status = await Pool(url).astatus()
    print(f"{len(games)} reset after {time.monotonic() - began:.1f} s, and {status['sessions']} are connected")
    print(
        f"{status['memory_bytes'] / status['vms'] / 2**20:.0f} MiB for each VM, with room for {status['max_sessions']}"
    )
    ended = await asyncio.gather(*(finish(*game) for game in games), return_exceptions=True)
    errors = collections.Counter(repr(error) for error in started + ended if isinstance(error, Exception))
    print(f"{ended.count(None)} of {count} finished after {time.monotonic() - began:.1f} s; errors: {dict(errors)}")


asyncio.run(main())
