"""Host functions written in MLIR, to test the runtime apart from the language."""

from nvdsl.call.calls import run_on_gpu
from nvdsl.core import dtypes
from nvdsl.core.program import Kernel, Program
from nvdsl.runtime import devices
from nvdsl.runtime.build import Build, PlannedCall
from nvdsl.runtime.host.routine import as_launch
from nvdsl.runtime.host.signature import Signature
from nvdsl.runtime.host.steps import read_host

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
    """A call of `func.func @host(parameters) { body }`, in which `launch` runs `kernel`."""
    text, arguments = MODULE.format(parameters=parameters, body=body), arguments_of(*values)
    bits = 64 if any(each.needs_wide_index for each in arguments) else 32
    build = Build(b"", bits, False, [each.name for each in arguments])
    build.lowered = Program("host", text, {"module": kernel}, bits), read_host(text)
    build.functions = lambda device: {"source": device.cuda.CUfunction(0xF0)}  # which is no kernel
    return PlannedCall(arguments, build)


def launches_of(call):
    routine = call.build.routine
    steps, _ = routine.evaluate(None, routine.lowered.sites, *call.numbers())
    return [as_launch(site, *values) for site, values in steps]


def run(parameters, body, *values, kernel=None):
    """Plan and run on the chosen device. On a GPU, the result runs it again."""
    call = plan_of(parameters, body, *values, kernel=kernel)
    call.check_arrays()
    device = devices.choose(devices.holder(call.arrays), to_run=True)
    if device is None:
        return call.simulate()
    run_on_gpu(device, call)
    return lambda: run_on_gpu(device, call)
