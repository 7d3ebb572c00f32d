"""How the time and memory of the `uop` verbs grow with the size of a .uir program.

    python benchmarks/uir_scaling.py

Each figure is a whole process, start-up included, with an empty compile cache. The programs are
the MNIST lab and a chain of additions, each at its usual size and at ten times that.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "mnist_uir.py"
UOP = [sys.executable, "-m", "uop_ir"]
C_TYPES = ["float", "int32_t", "float", "int32_t", "float", "int32_t"]
FILES = ["train_images.f32", "train_labels.i32", "test_images.f32", "test_labels.i32"]
MAIN = f"""#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
void kernel({", ".join(name + " *" for name in C_TYPES)});
static void *contents(const char *path) {{
  void *data = malloc(16 << 20);
  FILE *file = fopen(path, "rb");
  if (!data || !file || !fread(data, 1, 16 << 20, file)) exit(1);
  return data;
}}
int main(void) {{
  static float weights[7840];
  int32_t right = 0;
  kernel({", ".join(f'contents("data/{name}")' for name in FILES)}, weights, &right);
  printf("%d", right);
}}
"""


def measure(command, folder, output="stdout.txt"):
    """The seconds, processor seconds and peak megabytes of a command that must succeed."""
    with tempfile.TemporaryDirectory() as cache, open(folder / output, "w") as stdout:
        start = time.perf_counter()
        env = os.environ | {"UOP_CACHE": cache}
        child = subprocess.Popen(command, cwd=folder, stdout=stdout, env=env)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{' '.join(command)} exited with {child.returncode}")
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def lab(folder, steps):
    measure([sys.executable, str(EXAMPLE), ".", "--steps", str(steps)], folder)
    (folder / "main.c").write_text(MAIN)
    cc = ["cc", "-std=c11", "-O2", "-ffp-contract=off", "main.c", "kernel.c", "-o", "lab", "-lm"]
    figures = {
        "run": measure([*UOP, "run", "--print", "%right", "mnist.uir"], folder),
        "run --compiled": measure(
            [*UOP, "run", "--compiled", "--print", "%right", "mnist.uir"], folder
        ),
        "render": measure([*UOP, "render", "mnist.uir"], folder, "kernel.c"),
        "cc -O2": measure(cc, folder),
        "the rendered C": measure(["./lab"], folder),
    }
    right, size = (folder / "stdout.txt").read_text(), (folder / "kernel.c").stat().st_size
    print(f"lab, {steps} steps: {right} right, {size} bytes of C")
    return figures


def chain(folder, lines):
    with open(folder / "chain.uir", "w") as file:  # a child's peak memory starts at this process's
        file.write("%0 = const 0\n")
        file.writelines(f"%{k + 1} = add %{k} 1\n" for k in range(lines))
        file.write(f"%t = assert %{lines} {lines}\n")
    return {"run": measure([*UOP, "run", "chain.uir"], folder)}


def compare(name, workload, size):
    with tempfile.TemporaryDirectory() as folder:
        small, large = (workload(Path(folder), n) for n in (size, 10 * size))
    print(f"{name:<16}{size:>30}{10 * size:>30}  growth")
    for step in small:
        cells = ("{:8.2f} s {:7.2f} cpu {:5.0f} MB".format(*f[step]) for f in (small, large))
        print(
            f"{step:<16}{''.join(f'{c:>30}' for c in cells)}{large[step][1] / small[step][1]:7.1f}x"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=50, help="of the smaller lab program")
    parser.add_argument("--lines", type=int, default=100_000, help="of the shorter chain")
    args = parser.parse_args()
    compare("lab steps", lab, args.steps)
    compare("chain lines", chain, args.lines)
