"""Why a database cannot be used. The messages hold neither content nor a password."""


class StoreDown(Exception):
    """It may work again later."""


class StoreRefused(StoreDown):
    """It will not work until someone changes it."""
