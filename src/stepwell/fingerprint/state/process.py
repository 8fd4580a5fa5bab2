from stepwell.fingerprint.state.settings import (
    DATABASES,  # moved
    FOLDER,  # moved
    NAMED,  # moved
    VARIABLES,  # moved
)
from stepwell.fingerprint.state.settings import ProcessSettings as Settings  # moved

__all__ = ["DATABASES", "FOLDER", "NAMED", "VARIABLES", "Settings"]
