from stepwell.runner.plan import (
    Planned,  # moved
    Verdict,  # moved
    plan,  # moved
)

__all__ = ["Planned", "Verdict", "plan"]
