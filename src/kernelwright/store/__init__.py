"""The run store: an append-only SQLite file of trials and finished results."""

from kernelwright.store.cache import CacheStore
from kernelwright.store.sqlite import STORE_FILE, Store

__all__ = ["STORE_FILE", "CacheStore", "Store"]
