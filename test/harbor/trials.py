"""Prints, as JSON, the seconds that each call of a trial takes on each backend. BenchmarkHarbor runs it."""

import asyncio
import collections
import json
import os
import sys
import tempfile
import time
import uuid
from pathlib import Path

from harbor.environments.factory import EnvironmentFactory
from harbor.models.task.task import Task
from harbor.models.trial.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths
from jobs import SMALL, write_task

from openenvvm.harbor import IMPORT_PATH


async def trial(task, config, folder):
    environment = EnvironmentFactory.create_environment_from_config(
        config=config,
        environment_dir=task.paths.environment_dir,
        environment_name=task.short_name,
        session_id=uuid.uuid4().hex,
        trial_paths=TrialPaths(trial_dir=Path(tempfile.mkdtemp(dir=folder))),
        task_env_config=task.config.environment,
    )
    marks = [time.perf_counter()]
    try:
        await environment.start(force_build=False)
        marks.append(time.perf_counter())
        await environment.upload_dir(task.paths.tests_dir, "/tests")
        marks.append(time.perf_counter())
        assert (await environment.exec("ls /tests")).stdout == "test.sh\n"
        marks.append(time.perf_counter())
    finally:
        await environment.stop(delete=True)
    marks.append(time.perf_counter())
    calls = {call: marks[i + 1] - marks[i] for i, call in enumerate(("start", "upload", "exec", "stop"))}
    return {**calls, "all": marks[-1] - marks[0]}


async def main(folder, count):
    image = os.environ.get("OPENENVVM_TEST_BASE_IMAGE", "python:3.11-slim-bookworm")
    files = {"environment/Dockerfile": f"FROM {image}\nWORKDIR /app\n"}
    task = Task(task_dir=write_task(folder / "task", SMALL, files=files))
    # Neither container needs a bridge. With no grace, Docker does not wait 10 s for a command that ignores SIGTERM.
    (folder / "stock.yaml").write_text("services: {main: {network_mode: none}}")
    (folder / "hasty.yaml").write_text("services: {main: {network_mode: none, stop_grace_period: 0s}}")
    backends = {
        "vm": EnvironmentConfig(import_path=IMPORT_PATH),
        "docker": EnvironmentConfig(type="docker", extra_docker_compose=[folder / "stock.yaml"]),
        "hasty": EnvironmentConfig(type="docker", extra_docker_compose=[folder / "hasty.yaml"]),
    }
    rows = collections.defaultdict(list)
    for index in range(count + 1):
        for name, config in backends.items():
            for call, seconds in (await trial(task, config, folder)).items():
                rows[f"{name}-{call}" if index > 0 else f"first-{name}-{call}"].append(seconds)
    print(json.dumps({row: times for row, times in rows.items() if "first" not in row or row.endswith("all")}))


with tempfile.TemporaryDirectory() as temporary:
    asyncio.run(main(Path(temporary), int(sys.argv[1])))
