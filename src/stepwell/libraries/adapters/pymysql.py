"""PyMySQL. Its connections are no data."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(classes={"Connection": Traits(opaque="connection")})
