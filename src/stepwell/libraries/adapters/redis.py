"""The client of Redis. Its connections are no data."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(classes={"Redis": Traits(opaque="connection")})
