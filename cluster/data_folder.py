"""What `warmroute up` keeps from one run to the next."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from platformdirs import user_data_path

from warmroute.cluster.errors import UserError

MIN_SECRET_CHARACTERS = 16


def default_store() -> Path:
    return _folder() / "store.db"


def kept_secret() -> str:
    """The secret behind the tenants' salts, made on first use."""
    path = _folder() / "secret"
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Linked into place whole, so that fleets starting together agree on one.
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                with suppress(FileExistsError):
                    os.link(draft.name, path)
        secret = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise UserError(
            f"cannot keep a secret in {path}: {error.strerror}. Give one with the key `secret`."
        ) from None
    if len(secret) < MIN_SECRET_CHARACTERS:
        raise UserError(f"the secret in {path} is too short. Delete the file to get a new one.")
    return secret


def _folder() -> Path:
    return user_data_path("warmroute").absolute()
