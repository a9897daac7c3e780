"""A model's graph, weights and inputs in a folder, and the commands that take them."""

import json
import subprocess

import torch
from safetensors.torch import load_file, save_file

import build_tree
import graphopt
from support import calls


def command(*arguments, status=0):
    result = subprocess.run(
        [build_tree.COMMAND, *map(str, arguments)], capture_output=True, text=True
    )
    assert status in (None, result.returncode), result.stdout + result.stderr
    return result.stdout + result.stderr


class Files:
    def __init__(self, folder, name="model", inputs=None):
        self.folder = folder
        self.graph, self.weights = folder / f"{name}.json", folder / f"{name}.safetensors"
        self.inputs = inputs or folder / "inputs.safetensors"

    @classmethod
    def of_model(cls, folder, model, inputs, **settings):
        files = cls(folder)
        graphopt.capture(model, inputs, **settings).save(files.graph, files.weights, files.inputs)
        return files

    @classmethod
    def of_text(cls, folder, text, weights, inputs):
        files = cls(folder)
        files.graph.write_text(text)
        save_file(weights, files.weights)
        save_file(inputs, files.inputs)
        return files

    def flags(self):
        return [self.graph, "--weights", self.weights, "--inputs", self.inputs]

    def fold(self, *flags, status=0, name="out"):
        """The files that `opt` writes. They have what it printed, as `log`."""
        out = Files(self.folder, name, self.inputs)
        outputs = ["-o", out.graph, "--weights-out", out.weights]
        out.log = command("opt", *self.flags(), *outputs, *flags, status=status)
        return out

    def run(self, *flags):
        command("run", *self.flags(), "-o", self.folder / "results", *flags)
        return {name: x.clone() for name, x in load_file(self.folder / "results").items()}

    def targets(self):
        document = json.loads(self.graph.read_text())
        graphs = [document[key] for key in ("forward", "backward") if key in document] or [document]
        return [node["target"] for graph in graphs for node in calls(graph)]

    def ops(self):
        return [target.split(".")[1] for target in self.targets()]


def outside_core_aten(targets):
    def is_core(target):
        _, name, overload = target.split(".")
        return torch.Tag.core in getattr(getattr(torch.ops.aten, name), overload).tags

    numbers = ("operator.", "torch.sym_", "aten._assert_scalar")
    rest = {target for target in targets if not target.startswith(numbers)}
    return {target for target in rest if not (target.startswith("aten.") and is_core(target))}


def with_statistics(model):
    """In eval mode, and with norms that do something."""
    for module in model.modules():
        if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
            for tensor in module.state_dict().values():
                if tensor.is_floating_point():
                    tensor.uniform_(0.5, 1.5)
    return model.eval()
