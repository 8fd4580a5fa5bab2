"""PyMongo. Its connections are no data."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(classes={"MongoClient": Traits(opaque="connection")})
