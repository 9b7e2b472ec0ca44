"""Network policies. test/harbor_test.go runs this in a world of its own, which has public.test and other.test."""

import contextlib

import jobs
import pytest
from jobs import SMALL, write_task

REACHED = """$(for host in public.test other.test; do
  (exec 3<>/dev/tcp/$host/80 && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && grep -q reached <&3) && printf "$host "
done)"""
NONE, PUBLIC = "network_mode = 'no-network'\n", "network_mode = 'public'\n"
LISTED = "network_mode = 'allowlist'\nallowed_hosts = ['public.test']\n"


@pytest.mark.parametrize("running", [False, True])
def test_each_phase_has_its_own_policy(tmp_path, running):
    cases = {
        "widens": (f"[verifier]\n{PUBLIC}{SMALL}{NONE}", "", "public.test other.test "),
        "narrows": (f"[agent]\n{LISTED}[verifier]\n{NONE}{SMALL}", "public.test ", ""),
    }
    for name, (config, by_agent, by_verifier) in cases.items():
        passes = f'[ "$(cat /tmp/reached)" = "{by_agent}" ] && [ "{REACHED}" = "{by_verifier}" ]'
        write_task(tmp_path / "tasks" / name, config, f'echo "{REACHED}" >/tmp/reached', passes)
    with jobs.pool_of(tmp_path / "tasks") if running else contextlib.nullcontext() as pool:
        env = {"OPENENVVM_URL": pool.url} if running else {}
        assert jobs.run(tmp_path / "tasks", tmp_path / "jobs", env=env) == {"widens": 1, "narrows": 1}
