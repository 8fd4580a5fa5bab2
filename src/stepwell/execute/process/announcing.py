from stepwell.execute.process.announcements import (
    ANNOUNCEMENT,  # moved
    announce_secret_variables,  # moved
)

__all__ = ["ANNOUNCEMENT", "announce_secret_variables"]
