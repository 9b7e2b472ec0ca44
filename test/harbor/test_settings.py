"""What is decided before any VM starts."""

import asyncio

import pytest
from harbor.environments.base import SandboxBuildFailedError
from jobs import BASE, SMALL, write_task

from openenvvm.harbor import MicroVMEnvironment, _compose, _options, _versions


@pytest.mark.parametrize(
    ("config", "files", "settings", "named"),
    [
        (SMALL + "gpus = 1", {}, {}, "GPU"),
        (SMALL + "os = 'windows'", {"tests/test.bat": ""}, {}, "Windows"),
        (SMALL + "network_mode = 'allowlist'\nallowed_hosts = ['2001:db8::1']", {}, {}, "IPv6"),
        (SMALL + "cpus = 0.5", {}, {"cpu_enforcement_policy": "limit"}, "whole CPUs"),
        (SMALL, {}, {"kwargs": {"args": "[--verbose]"}}, "JSON list"),
        (SMALL, {}, {"kwargs": {"url": "packages"}}, "running pool"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(environment_of, tmp_path, config, files, settings, named):
    with pytest.raises((ValueError, RuntimeError), match=named):
        environment_of(write_task(tmp_path / "task", config, files=files), **settings)


def test_a_build_that_fails_says_why(environment_of, tmp_path):
    files = {"environment/Dockerfile": BASE + "RUN echo no such thing && false"}
    environment = environment_of(write_task(tmp_path / "task", files=files))
    with pytest.raises(SandboxBuildFailedError, match="no such thing"):
        asyncio.run(environment.start(force_build=False))
    asyncio.run(environment.stop(delete=True))


def test_a_job_is_refused_before_its_first_trial(monkeypatch):
    with pytest.raises(ValueError, match="no option 'arg'"):
        MicroVMEnvironment.preflight({"arg": []})
    monkeypatch.setenv("OPENENVVM_BINARY", "/no/such/openenvvm")
    with pytest.raises(SystemExit, match="was not found"):
        MicroVMEnvironment.preflight()


def test_arguments_come_before_variables(monkeypatch):
    monkeypatch.setenv("OPENENVVM_ARGS", "-v 'a b:/c'")
    assert _options.parse({}).args == ("-v", "a b:/c")
    assert _options.parse({"args": ["-n", 2]}).args == ("-n", "2")


def test_a_compose_file_takes_the_hosts_values(tmp_path):
    path = tmp_path / "compose.yaml"
    variables = "[KEY, ABSENT, 'A=$KEY$$x', 'B=${EMPTY:-b}${EMPTY-c}${ABSENT-d}', PLAIN=1]"
    path.write_text(f"\ufeffservices:\r\n  main: {{network_mode: none, environment: {variables}}}", encoding="utf-8")
    assert _compose.read(path, {"KEY": "k", "EMPTY": ""}) == _compose.Service(True, {"KEY": "k", "A": "k$x", "B": "bd"})
    with pytest.raises(ValueError, match="needs the variable KEY"):
        _compose.interpolate("${KEY:?}", {})


def test_an_adapter_names_the_versions_that_it_fits():
    _versions.require("pytest", ">=1")
    with pytest.raises(ImportError, match=r'this is \d.* pip install "pytest<1"'):
        _versions.require("pytest", "<1")
    with pytest.raises(ImportError, match="not installed"):
        _versions.require("no-such-package", ">=1")
