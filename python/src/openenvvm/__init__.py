"""Run, fork and checkpoint OpenEnv environments as microVMs."""

from openenvvm.errors import (
    AuthError,
    BinaryNotFoundError,
    CapacityError,
    CheckpointUnfitError,
    NoSpaceError,
    NotFoundError,
    OpenEnvVMError,
    PoolError,
    SessionLostError,
    StartError,
    StartTimeoutError,
    UnreachableError,
)
from openenvvm.pool import Checkpoint, Pool, Session
from openenvvm.provider import MicroVMProvider

__all__ = [
    "AuthError",
    "BinaryNotFoundError",
    "CapacityError",
    "Checkpoint",
    "CheckpointUnfitError",
    "MicroVMProvider",
    "NoSpaceError",
    "NotFoundError",
    "OpenEnvVMError",
    "Pool",
    "PoolError",
    "Session",
    "SessionLostError",
    "StartError",
    "StartTimeoutError",
    "UnreachableError",
]
