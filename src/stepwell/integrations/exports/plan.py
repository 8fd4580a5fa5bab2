from stepwell.integrations.exports.platform import (
    Platform,  # moved
    Submitted,  # moved
)

__all__ = ["Platform", "Submitted"]
