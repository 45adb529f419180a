"""A CPU simulator of a Hopper GPU, which checks every kernel that it runs.

`machine/` decodes a kernel into steps, one for each op, with the handlers in `ops/`, and runs them
over strands of threads. Each step tells the model in `memory/` what it does, through `access`, and
`reports` explain what the model finds.
"""

from nvdsl.sim.device import Simulator, count_bank_conflicts
from nvdsl.sim.memory.overlap import Stream

__all__ = ["Simulator", "Stream", "count_bank_conflicts"]
