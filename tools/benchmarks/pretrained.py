"""Takes two pretrained models through capture, `opt` with weights, `run` and `export`."""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.utils._pytree import tree_leaves

import build_tree
import graphopt

Example = tuple[torch.nn.Module, dict[str, Tensor]]


def sentence_encoder(name: str) -> Example:
    sentences = ["The weights are mapped, and folded one tensor at a time.", "A shorter one."]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(sentences, padding=True, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name), dict(tokens)


def image_classifier(name: str) -> Example:
    return timm.create_model(f"hf_hub:{name}", pretrained=True), {"x": torch.randn(1, 3, 224, 224)}


MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", sentence_encoder),
    "resnet18": ("timm/resnet18.a1_in1k", image_classifier),
}


def measure(*arguments: Any) -> tuple[float, int]:
    """The command's seconds and peak bytes. A child of this process would inherit its peak."""
    start = time.perf_counter()
    command = ["/usr/bin/time", "--format=%M", str(build_tree.COMMAND), *map(str, arguments)]
    printed = subprocess.run(command, capture_output=True, text=True)
    if printed.returncode != 0:
        raise RuntimeError(printed.stderr)
    return time.perf_counter() - start, 1024 * int(printed.stderr.split()[-1])


def largest_error(actual: Any, expected: Any) -> float:
    pairs = zip(tree_leaves(actual), tree_leaves(expected), strict=True)
    return max(float((a - b).detach().abs().max()) for a, b in pairs)


def try_model(key: str, folder: Path, checks: bool) -> None:
    name, build = MODELS[key]
    model, inputs = build(name)
    expected = model.eval()(**inputs)
    checkpoint = Path(hf_hub_download(name, "model.safetensors"))  # As the hub has it.
    graph, given, out, weights, results = (folder / f"{key}{i}" for i in range(5))
    graphopt.capture(model, inputs).save(graph, inputs=given)

    opt = ["opt", graph, "-o", out, "--weights", checkpoint, "--weights-out", weights]
    seconds, peak = measure(*opt)
    norms = sum(
        "batch_norm" in node.get("target", "") for node in json.loads(out.read_text())["nodes"]
    )
    share = peak / checkpoint.stat().st_size
    print(f"{key} opt: {seconds:.1f} s, {share:.2f}x the weights in memory, {norms} batch norms")
    if checks:
        print(f"{key} opt --check: {measure(*opt, '--check', '--inputs', given)[0]:.1f} s")
    seconds, _ = measure("run", out, "--weights", weights, "--inputs", given, "-o", results)
    error = largest_error([tensor for _, tensor in sorted(load_file(results).items())], expected)
    print(f"{key} run: {seconds:.1f} s, largest error {error:.1e}")
    exported = graphopt.load(out, weights).to_exported()
    print(f"{key} export: largest error {largest_error(exported.module()(**inputs), expected):.1e}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--check", action="store_true", help="also time `opt --check`")
    options = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for key in options.models:
            try_model(key, Path(folder), options.check)


if __name__ == "__main__":
    main()
