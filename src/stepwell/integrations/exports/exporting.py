from stepwell.integrations.exports.platform import submit_export as submit  # moved
from stepwell.integrations.exports.platform import write_export as write  # moved

__all__ = ["submit", "write"]
