"""This module has moved."""

from typing import Any

from stepwell.jobs import submission


def InputUploader(session: Any, is_at_hand: Any) -> submission.InputUploader:  # moved
    return submission.InputUploader(session.kit.present, is_at_hand)
