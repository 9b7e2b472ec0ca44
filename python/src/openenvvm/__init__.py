"""Run, fork and checkpoint OpenEnv environments as microVMs."""

from openenvvm.errors import (
    AuthError,
    BinaryNotFoundError,
    CapacityError,
    CheckpointUnfitError,
    NoSpaceError,
    NoSuchFileError,
    NotFoundError,
    OpenEnvVMError,
    PoolError,
    SessionLostError,
    StartError,
    StartTimeoutError,
    UnreachableError,
    UnsafeDownloadError,
)
from openenvvm.pool import Checkpoint, Package, Pool
from openenvvm.provider import MicroVMProvider
from openenvvm.session import ExecResult, Session

__all__ = [
    "AuthError",
    "BinaryNotFoundError",
    "CapacityError",
    "Checkpoint",
    "CheckpointUnfitError",
    "ExecResult",
    "MicroVMProvider",
    "NoSpaceError",
    "NoSuchFileError",
    "NotFoundError",
    "OpenEnvVMError",
    "Package",
    "Pool",
    "PoolError",
    "Session",
    "SessionLostError",
    "StartError",
    "StartTimeoutError",
    "UnreachableError",
    "UnsafeDownloadError",
]
