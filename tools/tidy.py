"""Runs clang-tidy on each source that has not yet passed in its present state."""

import argparse
import concurrent.futures
import functools
import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
TIDY = "clang-tidy-22"


@functools.cache
def included_by(path: Path) -> list[Path]:
    names = re.findall(r'^#include ["<](.+)[">]', path.read_text(), re.MULTILINE)
    folders = (path.parent, REPOSITORY, REPOSITORY / "src", REPOSITORY / "include")
    return [folder / name for name in names for folder in folders if (folder / name).is_file()]


def fingerprint(source: Path, command: str, setup: bytes) -> str:
    """Of all that decides the result. It is the same in every checkout."""
    files = [source, REPOSITORY / "tools/cmake/precompiled.h"]
    for path in files:
        files += [header for header in included_by(path) if header not in files]
    parts = (setup, command.replace(str(REPOSITORY), "").encode(), *map(Path.read_bytes, files))
    return hashlib.sha256(b"\0".join(parts)).hexdigest()


def check(source: Path, build: Path, stamp: Path) -> bool:
    run = subprocess.run([TIDY, "-p", build, "--quiet", source], capture_output=True, text=True)
    if run.returncode == 0:
        stamp.touch()
    else:
        print(run.stdout, run.stderr, sep="", end="", flush=True)
    return run.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="configured with clang and Ninja")
    parser.add_argument("cache", type=Path)
    build, cache = vars(parser.parse_args()).values()
    cache.mkdir(parents=True, exist_ok=True)
    entries = json.loads((build / "compile_commands.json").read_text())
    setup = subprocess.check_output([TIDY, "--version"]) + (REPOSITORY / ".clang-tidy").read_bytes()
    stamps = {
        source: cache / fingerprint(source, entry["command"], setup)
        for entry in entries
        if (source := Path(entry["file"])).suffix == ".cc" and source.is_relative_to(REPOSITORY)
    }
    unchecked = [source for source, stamp in stamps.items() if not stamp.exists()]
    print(f"clang-tidy: {len(unchecked)} of {len(stamps)} files have changed", flush=True)
    if unchecked:
        commands = " ".join(entry["command"] for entry in entries)
        headers = set(re.findall(r"-o (\S+\.pch)", commands))
        subprocess.run(["ninja", "-C", build, "--quiet", *headers], check=True)
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda source: check(source, build, stamps[source]), unchecked))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
