"""The memory planner: decides how a run's learner, samplers, teacher and critic share its GPUs.

It reads configs and tokenizers, and never weights, so it runs on any machine and before any large download.
"""

from rnowflow.runtime.planning.gpus import Gpus
from rnowflow.runtime.planning.plan import Plan
from rnowflow.runtime.planning.planner import Planner
from rnowflow.runtime.planning.workload import measure_rows

__all__ = ["Gpus", "Plan", "Planner", "measure_rows"]
