"""A CPU simulator of a Hopper GPU, which checks every kernel that it runs.

`decode` turns a kernel into steps, one for each op, with the handlers in `ops/`. The `scheduler`
runs them over `strand`s of threads. `clocks` say what each warp is ordered after, `shadow`s say
who last touched each byte, and `reports` explain what went wrong.
"""

from nvdsl.sim.device import Simulator, count_bank_conflicts

__all__ = ["Simulator", "count_bank_conflicts"]
