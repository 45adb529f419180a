"""Time the rungs of chapters/sgemm on CuPy arrays beside cuBLAS, and draw the plot.

python scripts/sgemm_ladder.py [--picture FILE] [--rounds N]
"""

import argparse
import runpy
from pathlib import Path

import numpy as np

from nvdsl import timing

ROOT = Path(__file__).resolve().parent.parent
SIZES = (128, 256, 512, 1024, 2048, 4096)
PEER = "cuBLAS, f32"


def rungs():
    """Each rung's function, and whether it takes B transposed, by name."""
    found = {}
    for path in sorted((ROOT / "chapters" / "sgemm").glob("[0-9]*.py")):
        name, sgemm = path.stem[1:].replace("_", " "), runpy.run_path(str(path))["sgemm"]
        if "tensor" in name:
            found[f"{name}, tf32"] = sgemm, True
            continue
        found[name] = sgemm, False
        if "coalesced" in name:
            found[f"{name}, B transposed"] = sgemm, True
    return found


def measure(functions, size, rounds):
    """TFLOP/s by name. Each result is checked first."""
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    expected = a[-8:].astype(np.float64) @ b
    inputs = timing.rotation(a, b, np.asfortranarray(b), np.empty_like(a))
    contenders = {}
    for name, (sgemm, transposed) in functions.items():

        def contender(a, b, b_transposed, c, sgemm=sgemm, transposed=transposed):
            sgemm(a, b_transposed if transposed else b, c)

        c = inputs[0][-1]
        c.data.memset(0xFF, c.nbytes)  # NaN
        contender(*inputs[0])
        error = np.linalg.norm(c[-8:].get() - expected) / np.linalg.norm(expected)
        if not error < (2e-3 if "tf32" in name else 1e-5):
            raise SystemExit(f"{name} has a relative error of {error:.2g} at {size}")
        contenders[name] = contender
    times = timing.compare(contenders, inputs, rounds=rounds)
    return {name: time.tflops(2 * size**3) for name, time in times.items()}


def draw(rates, gpu, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 5), layout="constrained")
    axes = figure.subplots()
    for name in sorted(rates[SIZES[-1]], key=rates[SIZES[-1]].get, reverse=True):
        style = {"color": "black", "linestyle": "--"} if name == PEER else {"marker": "."}
        label = f"{name}: {rates[SIZES[-1]][name]:.1f}"
        axes.loglog(SIZES, [rates[size][name] for size in SIZES], label=label, **style)
    axes.set(xlabel="M = N = K", ylabel="TFLOP/s", title=f"The SGEMM ladder on an {gpu}")
    axes.set_xticks(SIZES, map(str, SIZES))
    axes.set_xticks([], minor=True)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", title=f"TFLOP/s at {SIZES[-1]}", frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--picture", default=ROOT / "docs" / "images" / "sgemm_ladder.png")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    gpu = timing.gpu_name()
    if gpu is None or timing.cublas_gemm() is None:
        raise SystemExit("this needs a Hopper GPU, and cuBLAS: pip install 'nvdsl[bench]'")
    functions, rates = {PEER: (timing.cublas_gemm(), False), **rungs()}, {}
    for size in SIZES:
        rates[size] = measure(functions, size, options.rounds)
        print(f"{size}:", " | ".join(f"{k} {v:.2f}" for k, v in rates[size].items()), flush=True)
    draw(rates, gpu, options.picture)


if __name__ == "__main__":
    main()
