"""Host functions written in MLIR, to test the runtime apart from the language."""

from nvdsl.call.calls import run_on_gpu
from nvdsl.core import dtypes
from nvdsl.core.program import Kernel, Program
from nvdsl.runtime import devices
from nvdsl.runtime.executor import check_arrays, execute
from nvdsl.runtime.host.planner import make_plan
from nvdsl.runtime.host.signature import Signature
from nvdsl.runtime.host.steps import read_host
from nvdsl.runtime.libraries.adapters import Array
from nvdsl.runtime.queues import SimulatorQueue

MODULE = """
module attributes {{gpu.container_module}} {{
  gpu.binary @module [#gpu.object<#nvvm.target, "">]
  func.func @host({parameters}) {{
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    {body}
    return
  }}
}}
"""


def kernel_of(*parameters, **fields):
    defaults = {"index_bits": 32, "block": None, "cluster": (1, 1, 1), "shared_bytes": 0}
    return Kernel("f", "source", parameters, **defaults | fields)


def launch(arguments, grid="%c1", block="%c1"):
    return (
        f"gpu.launch_func @module::@f blocks in ({grid}, %c1, %c1) "
        f"threads in ({block}, %c1, %c1) args({arguments})"
    )


def arguments_of(*values):
    return Signature(lambda *args: None, False, dtypes.index).read(values)[0]


def plan_of(parameters, body, *values, kernel=None):
    """The plan of `func.func @host(parameters) { body }`, in which `launch` runs `kernel`."""
    text = MODULE.format(parameters=parameters, body=body)
    program = Program("host", text, {"module": kernel}, 32)
    return make_plan(program, read_host(text), arguments_of(*values))


def run(parameters, body, *values, kernel=None):
    """Plan and run on the chosen device. A GPU is given a function handle that is no kernel."""
    plan = plan_of(parameters, body, *values, kernel=kernel)
    passed = [each for each in arguments_of(*values) if isinstance(each.value, Array)]
    arrays, names = [each.value for each in passed], [each.name for each in passed]
    check_arrays(plan, arrays, names)
    device = devices.choose(devices.holder(passed), to_run=True)
    if device is None:
        return execute(plan, arrays, names, SimulatorQueue())
    return run_on_gpu(device, plan, {"source": device.cuda.CUfunction(0xF0)}, passed)
