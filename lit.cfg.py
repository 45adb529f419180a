"""lit runs each chapter and each file in test/ir/, and checks its output with filecheck."""

import os
import shlex
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
root = Path(__file__).resolve().parent

config.name = "nvdsl"
config.test_format = lit.formats.ShTest()
config.suffixes = [".py"]
config.test_source_root = str(root)
config.test_exec_root = str(root / "build" / "lit")

python = shlex.quote(sys.executable)
config.substitutions += [("%PYTHON", python), (r"\bFileCheck\b", "filecheck")]

# lit clears the environment. Keep what finds the packages and chooses the device.
kept = ("HOME", "PYTHON", "NVDSL_", "CUDA_", "OMP_", "OPENBLAS_")
config.environment.update({k: v for k, v in os.environ.items() if k.startswith(kept)})
for name, first in (("PATH", Path(sys.executable).parent), ("PYTHONPATH", root)):
    config.environment[name] = os.pathsep.join(filter(None, [str(first), os.environ.get(name)]))
config.environment["NVDSL_CACHE_DIR"] = str(root / "build" / "lit" / "cache")
