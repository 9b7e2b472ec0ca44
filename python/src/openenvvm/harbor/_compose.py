"""What a compose file asks of each start. `openenvvm convert` reads the rest, and leaves out the host's values."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from harbor.environments.base import ServiceOperationsUnsupportedError

REFERENCE = re.compile(r"\$(?:\$|(?P<bare>\w+)|\{(?P<name>\w+)(?:(?P<operator>:?[-?])(?P<text>[^}]*))?\})")


@dataclass(frozen=True)
class Service:
    offline: bool = False
    env: dict[str, str] = field(default_factory=dict)


def read(path: Path, host: Mapping[str, str]) -> Service:
    if not path.exists():
        return Service()
    services = (yaml.safe_load(path.read_bytes()) or {}).get("services") or {}
    if others := sorted(services.keys() - {"main"}):
        raise ServiceOperationsUnsupportedError(
            f"{path} has services beside main ({', '.join(others)}), and a microVM runs only one. "
            "Start them from main's ENTRYPOINT, or use Docker for this task."
        )
    main = services.get("main") or {}
    variables = main.get("environment") or {}
    if isinstance(variables, list):
        variables = {name: value if equals else None for name, equals, value in (v.partition("=") for v in variables)}
    env = {name: host[name] for name, value in variables.items() if value is None and name in host}
    env |= {name: interpolate(value, host) for name, value in variables.items() if "$" in str(value)}
    return Service(main.get("network_mode") == "none", env)


def interpolate(text: str, host: Mapping[str, str]) -> str:
    def value_of(match: re.Match[str]) -> str:
        name, operator = match["bare"] or match["name"], match["operator"] or ""
        if name is None:
            return "$"
        if host.get(name) or name in host and not operator.startswith(":"):
            return host[name]
        if operator.endswith("?"):
            raise ValueError(f"the task's compose file needs the variable {name}; set it. {match['text']}")
        return match["text"] or ""

    return REFERENCE.sub(value_of, text)
