"""Builds and runs `small_matmuls.cc`. It needs Debian's libxsmm-dev."""

import subprocess
import tempfile
from pathlib import Path

from build_tree import REPOSITORY


def main() -> None:
    sources = [Path(__file__).with_suffix(".cc"), REPOSITORY / "src/kernels/tiles/kernels.cc"]
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-falign-loops=64", f"-I{REPOSITORY}/src"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "small_matmuls")
        libraries = ["-lxsmm", "-lxsmmnoblas", "-lhwy"]
        subprocess.run(["c++", *flags, *sources, *libraries, "-o", program], check=True)
        subprocess.run([program], check=True)


if __name__ == "__main__":
    main()
