"""Psycopg 2. It connects through libpq."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(classes={"connection": Traits(opaque="connection")}, connects_natively=True)
