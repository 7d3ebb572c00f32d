"""Run uop and its peers in turn, and print how they compare, as Markdown tables.

    python benchmarks/compare.py                     # everything
    python benchmarks/compare.py conv softmax -r 5   # some workloads, or `main` or `shapes`

Each peer runs in processes of its own. A ratio is the time of the fastest of PyTorch eager, JAX and
NumPy divided by ours, within one round; the tables give its median and range over the rounds.
Outputs are compared whole, and a difference ends the run. Leave the machine otherwise idle.
"""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from importlib import metadata
from pathlib import Path

import numpy as np
from workloads import KERNELS, MODELS, OTHER_SHAPES

HERE = Path(__file__).parent
RIVALS, BYSTANDERS = ("torch", "jax", "numpy"), ("torch_compile", "tinygrad")
MAIN = [*MODELS, *KERNELS, "gpt2", "mnist"]
GPT2_BYTES = 4 * (124_439_808 - 1024 * 768)  # a token reads every weight but the position table
STEP_FLOPS = {  # of the products, forward and backward; causal attention counts half
    "mlp_step": 2 * 128 * (2 * 784 * 128 + 3 * 128 * 10),
    "cnn_step": 2 * 64 * (2 * 784 * 9 * 32 + 3 * 196 * 288 * 64 + 3 * 3136 * 10),
    "gpt_step": 6 * 2048 * (4 * (12 * 128 * 128 + 128 * 128) + 128 * 65),
}
# The ratios that we hold ourselves to. Each of the other shapes is held to PyTorch alone.
BARS = {"cnn_step": 3.0, "gpt_step": 1.8, "matmul_1024": 0.95, "matmul_small": 1.0, "conv": 2.2}
BARS |= {"attention": 1.8, "softmax": 1.3, "layernorm": 1.1, "gelu_chain": 1.0}
SHAPES_BAR = 0.9
Figures = dict[str, float]


class Runner:
    """Runs measurements, with a compile cache of its own that starts empty."""

    def __init__(self, folder: Path, args: argparse.Namespace) -> None:
        self.folder, self.args = folder, args
        self.results: dict[tuple[str, str], list[Figures]] = defaultdict(list)
        self.cache = folder
        self.standing: dict[str, subprocess.Popen[str]] = {}

    def empty_cache(self) -> None:
        self.cache = Path(tempfile.mkdtemp(dir=self.folder))

    def execute(self, *command: str | Path) -> tuple[str, Figures]:
        """A command's output, its wall time and its peak memory."""
        env = os.environ | {"UOP_CACHE": str(self.cache)}
        with tempfile.TemporaryFile("w+") as errors:
            start = time.perf_counter()
            child = subprocess.Popen(
                [sys.executable, *command],
                env=env,
                text=True,
                stdout=subprocess.PIPE,
                stderr=errors,
            )
            output = child.stdout.read()
            _, status, usage = os.wait4(child.pid, 0)
            child.returncode, seconds = status, time.perf_counter() - start
            if status:
                errors.seek(0)
                raise SystemExit(f"{' '.join(map(str, command))} failed:\n{errors.read()}")
        return output, {"wall_ms": seconds * 1e3, "peak_mb": usage.ru_maxrss / 1024}

    def ask(self, peer: str, workload: str, path: Path) -> Figures:
        """Measure in the peer's standing process, to save importing it for each of many shapes."""
        if peer not in self.standing:
            flags = (f"--seconds={self.args.seconds / 3}", f"--output={path}")
            command, pipe = (
                [sys.executable, HERE / "measure.py", peer, "-", *flags],
                subprocess.PIPE,
            )
            env = os.environ | {"UOP_CACHE": str(self.folder)}
            self.standing[peer] = subprocess.Popen(
                command, env=env, text=True, stdin=pipe, stdout=pipe
            )
        time.sleep(0.15)  # for the last peer's threads to stop spinning
        print(workload, file=self.standing[peer].stdin, flush=True)
        return json.loads(self.standing[peer].stdout.readline() or sys.exit(f"{peer} failed"))

    def measure(self, peer: str, workload: str, label: str | None = None) -> np.ndarray:
        path = self.folder / "output.npy"
        flags = (f"--seconds={self.args.seconds}", f"--output={path}")
        if workload in OTHER_SHAPES:
            figures = self.ask(peer, workload, path)
        else:
            output, process = self.execute(HERE / "measure.py", peer, workload, *flags)
            figures = {"ms": process["wall_ms"]} | process | json.loads(output.splitlines()[-1])
        self.results[workload, label or peer].append(figures)
        print(f"{workload} {label or peer}: {figures['ms']:.4g} ms", file=sys.stderr)
        return np.load(path)

    def round(self, workload: str, first: bool) -> None:
        self.empty_cache()
        ours = self.measure("uop", workload)
        if workload == "mnist":
            self.measure("uop", workload, "uop_warm")
            _, process = self.execute("-m", "uop_ir", "train", "--data", "mnist", "--json")
            self.results[workload, "uop_train"].append(process)
        for peer in self.peers(workload, first):
            theirs = self.measure(peer, workload)
            tolerance = {"gpt2": 0, "mnist": 5e-3}.get(workload, 1e-3) * np.sqrt(np.mean(ours**2.0))
            if ours.shape != theirs.shape or not (abs(ours - theirs) <= tolerance).all():
                raise SystemExit(f"{workload}: uop and {peer} disagree")

    def peers(self, workload: str, first: bool) -> list[str]:
        if workload in ("gpt2", "mnist"):
            return ["transformers" if workload == "gpt2" else "torch"]
        peers = [p for p in RIVALS if p != "numpy" or workload not in ("cnn_step", "gpt_step")]
        if first and workload in MAIN and self.args.bystanders:  # they take minutes to compile
            peers += BYSTANDERS
        return ["uop_plain"] * (workload == "mlp_step") + peers

    def median(self, workload: str, peer: str, key: str = "ms") -> float:
        rounds = self.results.get((workload, peer))
        return statistics.median(figures[key] for figures in rounds) if rounds else math.nan

    def ratios(self, workload: str, ours: str, rivals: list[str], key: str) -> list[float]:
        theirs = [self.results[workload, p] for p in rivals if (workload, p) in self.results]
        rounds = zip(self.results[workload, ours], *theirs, strict=True)
        return [min(r[key] for r in others) / mine[key] for mine, *others in rounds]

    def ratio(self, workload: str, ours: str, rivals: list[str], key: str = "ms") -> str:
        ratios = self.ratios(workload, ours, rivals, key)
        return f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"

    def verdict(self, workload: str) -> str:
        is_shape = workload in OTHER_SHAPES
        if (bar := SHAPES_BAR if is_shape else BARS.get(workload)) is None:
            return ""
        ratios = self.ratios(workload, "uop", ["torch"] if is_shape else [*RIVALS], "ms")
        return f"{bar}, {'met' if statistics.median(ratios) >= bar else 'missed'}"


def machine_peaks(folder: Path) -> tuple[float, float]:
    """GFLOP/s and GB/s."""
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    program = folder / "peak"
    subprocess.run([os.getenv("CC", "cc"), *flags, HERE / "peak.c", "-o", program], check=True)
    runs = [subprocess.check_output([program]).split() for _ in range(3)]
    return max(float(run[0]) for run in runs), max(float(run[1]) for run in runs)


def share_of_peak(workload: str, ms: float, gflops: float, gbytes: float) -> str:
    """Our share of the peak that bounds a main workload."""
    shapes = KERNELS.get(workload, (None, []))[1]
    if workload in ("gpt2", "softmax", "layernorm", "gelu_chain"):
        moved = GPT2_BYTES if workload == "gpt2" else 8 * math.prod(shapes[0])
        return f"{moved / ms / 1e6 / gbytes:.0%} of GB/s"
    if workload in STEP_FLOPS:
        flops = STEP_FLOPS[workload]
    elif workload == "conv":
        flops = 2 * math.prod(shapes[0]) * math.prod(shapes[1]) // shapes[1][1]
    else:
        flops = 2 * math.prod(shapes[0]) * shapes[1][-2 if workload == "attention" else -1]
    return f"{flops / ms / 1e6 / gflops:.0%} of FLOP/s"


def print_table(header: list[str], rows: list[list[str | float]]) -> None:
    def cell(value: str | float) -> str:
        return value if isinstance(value, str) else "" if math.isnan(value) else f"{value:.4g}"

    for row in [header, ["---"] * len(header), *rows] if rows else []:
        print("| " + " | ".join(map(cell, row)) + " |")
    print()


def report(runner: Runner, workloads: list[str], peaks: tuple[float, float]) -> None:
    median, ratio = runner.median, runner.ratio
    main, shapes, others = [], [], []
    for name in workloads:
        for ours in ["uop", "uop_plain"] if name == "mlp_step" else ["uop"]:
            row = [
                name + " without jit" * (ours != "uop"),
                ratio(name, ours, [*RIVALS, "transformers"]),
                runner.verdict(name),
            ]
            row += [median(name, peer) for peer in (ours, *RIVALS)]
            if name in OTHER_SHAPES:
                sizes = ", ".join(
                    "x".join(map(str, s)) for s in dict.fromkeys(OTHER_SHAPES[name][1][:2])
                )
                shapes.append([*row, sizes])
            elif name not in ("gpt2", "mnist"):
                share = share_of_peak(name, median(name, ours), *peaks)
                main.append([*row, *(median(name, peer) for peer in BYSTANDERS), share])

    def compare(label: str, name: str, ours: str, peer: str, key: str = "ms") -> None:
        if name in workloads:
            figures = [median(name, ours, key), f"{median(name, peer, key):.4g} ({peer})"]
            others.append([label, ratio(name, ours, [peer], key), *figures])

    if "gpt2" in workloads:
        share = share_of_peak("gpt2", median("gpt2", "uop"), *peaks)
        compare(f"GPT-2, ms a token ({share})", "gpt2", "uop", "transformers")
    compare("the mnist process, empty cache, ms", "mnist", "uop", "torch")
    compare("the mnist process, warm cache, ms", "mnist", "uop_warm", "torch")
    compare("peak memory of `uop train --data mnist`, MB", "mnist", "uop_train", "torch", "peak_mb")
    compare("peak memory of gpt_step, MB", "gpt_step", "uop", "torch", "peak_mb")
    times = ["uop, ms", *RIVALS]
    print_table(["workload", "ratio", "bar", *times, *BYSTANDERS, "share of peak"], main)
    print_table(["measure", "ratio", "uop", "peer"], others)
    print_table(["workload", "ratio", "bar, to PyTorch", *times, "shapes"], shapes)


def main() -> None:
    groups = {"main": MAIN, "shapes": list(OTHER_SHAPES)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", default=list(groups), metavar="WORKLOAD")
    parser.add_argument("-r", "--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each measurement")
    parser.add_argument(
        "--no-bystanders",
        dest="bystanders",
        action="store_false",
        help="skip torch.compile and tinygrad",
    )
    args = parser.parse_args()
    workloads = [name for given in args.workloads for name in groups.get(given, [given])]
    if unknown := set(workloads) - {*MAIN, *OTHER_SHAPES}:
        parser.error(f"no workload {unknown.pop()}; there are {', '.join([*MAIN, *OTHER_SHAPES])}")
    if "mnist" in workloads and not Path(os.getenv("UOP_DATA_MIRROR") or "/nowhere").is_dir():
        parser.error("the workload mnist needs UOP_DATA_MIRROR to name a folder with the archives")

    with tempfile.TemporaryDirectory() as folder:
        runner, peaks = Runner(Path(folder), args), machine_peaks(Path(folder))
        for number in range(args.rounds):
            for workload in workloads:
                runner.round(workload, first=number == 0)
        for process in runner.standing.values():
            process.communicate()
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in RIVALS)
    print(f"{platform.machine()}, 2 threads, peak {peaks[0]:.0f} GFLOP/s and {peaks[1]:.0f} GB/s.")
    print(f"Python {platform.python_version()}, {versions}; {args.rounds} rounds.\n")
    report(runner, workloads, peaks)


if __name__ == "__main__":
    main()
