from stepwell.runner.mirrors import (
    Mirror,  # moved
    check_mirrors,  # moved
    mirror_finished,  # moved
)

__all__ = ["Mirror", "check_mirrors", "mirror_finished"]
