"""Psycopg 3. It connects through libpq."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(classes={"BaseConnection": Traits(opaque="connection")}, connects_natively=True)
