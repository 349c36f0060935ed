"""A store in the user's cache, which is begun again if it is damaged."""

import secrets
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from pydantic import ValidationError

from kernelwright.core.errors import UsageError
from kernelwright.store.sqlite import Store

P = ParamSpec("P")
T = TypeVar("T")
DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
"""The last is for a table that has gone, and stands for text that is not UTF-8."""


def _is_damage(error: Exception) -> bool:
    """And not a full disk, a lock or a later format."""
    if isinstance(cause := error.__context__, sqlite3.DatabaseError):
        return getattr(cause, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF in DAMAGE
    return isinstance(cause, ValidationError)


def _renewing(method: Callable[Concatenate[Store, P], T]) -> Callable[Concatenate[Store, P], T]:
    @wraps(method)
    def call(store: Store, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(store, *args, **kwargs)
        except UsageError as error:
            if not _is_damage(error):
                raise
        with suppress(FileNotFoundError):  # another process has moved it
            store.path.replace(store.path.with_suffix(f".{secrets.token_hex(4)}.damaged"))
        Store(store.path)
        return method(store, *args, **kwargs)

    return call


class CacheStore(Store):
    """For timings and memory. The damaged file is kept beside the new one."""

    __init__ = _renewing(Store.__init__)
    append, find = _renewing(Store.append), _renewing(Store.find)
    append_precedent, precedents = _renewing(Store.append_precedent), _renewing(Store.precedents)
    append_payoff, payoffs = _renewing(Store.append_payoff), _renewing(Store.payoffs)
