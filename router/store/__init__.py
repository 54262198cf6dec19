"""What outlives a router: named caches, stored responses and usage.

Importing this package does not import SQLAlchemy, which takes a third of a second.
"""

from warmroute.router.store.records import HourOfUsage, NamedCache, StoredResponse, Tally
from warmroute.router.store.store import Store, StoreSettings

__all__ = ["HourOfUsage", "NamedCache", "Store", "StoreSettings", "StoredResponse", "Tally"]
