"""Keeps keys and secrets off the disk under `warmroute up`.

Serve gives each replica's arguments to Ray's head, which writes its state to files. So they are
encrypted, with a key that is only in the environment of that run's processes.
"""

import os
import pickle
from typing import Any

from cryptography.fernet import Fernet

_KEY_VARIABLE = "WARMROUTE_RUN_KEY"


def sealing_environment() -> dict[str, str]:
    return {_KEY_VARIABLE: Fernet.generate_key().decode()}


class Sealed:
    """A base for a replica's arguments. On a Ray cluster they are pickled as they are."""

    def __getstate__(self) -> dict[str, Any] | bytes:
        key = os.environ.get(_KEY_VARIABLE)
        return Fernet(key).encrypt(pickle.dumps(vars(self))) if key else vars(self)

    def __setstate__(self, state: dict[str, Any] | bytes) -> None:
        if isinstance(state, bytes):
            state = pickle.loads(Fernet(os.environ[_KEY_VARIABLE]).decrypt(state))
        self.__dict__.update(state)
