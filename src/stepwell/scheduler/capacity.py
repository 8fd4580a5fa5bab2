from stepwell.scheduler.dispatch import Capacity  # moved
from stepwell.scheduler.messages import Demand, Grant  # moved

__all__ = ["Capacity", "Demand", "Grant"]
