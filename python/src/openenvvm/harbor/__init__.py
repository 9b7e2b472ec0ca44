"""A backend for Harbor: `harbor run -p tasks -e openenvvm.harbor:MicroVMEnvironment`."""

from importlib.util import find_spec

if find_spec("harbor") is None:
    raise ImportError("openenvvm.harbor needs Python 3.12 and Harbor; install this package with its extra [harbor]")

from openenvvm.harbor.environment import IMPORT_PATH, MicroVMEnvironment, RuntimeRequestError

__all__ = ["IMPORT_PATH", "MicroVMEnvironment", "RuntimeRequestError"]
