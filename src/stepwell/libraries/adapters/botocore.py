"""botocore, on which boto3 stands. Its clients are no data."""

from ..interface import Adapter, Traits

ADAPTER = Adapter(
    classes={"BaseClient": Traits(opaque="connection")},
    secret_patterns=(r"\.boto",),
    only_stamps=True,
)
