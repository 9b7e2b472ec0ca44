"""`openenv harbor` with one more sandbox: `python -m openenvvm.harbor.openenv rollout --sandbox openenvvm ...`."""

import sys
from importlib import import_module
from typing import Any

from openenvvm.harbor import IMPORT_PATH, MicroVMEnvironment, _versions

SANDBOX = MicroVMEnvironment.type()


def register() -> None:
    """Add the sandbox to OpenEnv in this process. OpenEnv has no hook for that, so two functions are wrapped."""
    _versions.require("openenv", "==0.10.*")
    rollout: Any = import_module("openenv.harbor.rollout")
    capabilities: Any = import_module("openenv.harbor.capabilities")
    build_stock, check_stock = rollout.build_trial_config, capabilities.check_sandbox

    def build_trial_config(*, sandbox: str, **kwargs: Any) -> Any:
        if sandbox != SANDBOX:
            return build_stock(sandbox=sandbox, **kwargs)
        config = build_stock(sandbox="docker", **kwargs)
        config.environment.type, config.environment.import_path = None, IMPORT_PATH
        return config

    def check_sandbox(name: str) -> Any:
        if name != SANDBOX:
            return check_stock(name)
        try:
            MicroVMEnvironment.preflight()
        except (SystemExit, ValueError) as error:
            return capabilities.SandboxStatus(name, False, str(error))
        return capabilities.SandboxStatus(name, True)

    rollout.build_trial_config, capabilities.check_sandbox = build_trial_config, check_sandbox
    capabilities.capabilities.__kwdefaults__["sandboxes"] += (SANDBOX,)


def main() -> None:
    try:
        register()
    except ImportError as error:
        sys.exit(str(error))
    sys.argv[1:1] = ["harbor"]
    import_module("openenv.cli.__main__").main()


if __name__ == "__main__":
    main()
