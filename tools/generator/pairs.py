"""Training programs as other tools write them, which graphopt's differentiation never does."""

import json
import random


def with_a_value_saved_twice(pair: str, seed: int) -> str:
    """Gives the last reader of one saved tensor a placeholder of its own."""
    document = json.loads(pair)
    nodes = document["backward"]["nodes"]
    tensors = {node["name"]: node for node in nodes if "shape" in node.get("type", ())}
    choices = [
        (link, reader)
        for link in document.get("saved", ())
        if link["backward"] in tensors and "alias_group" not in tensors[link["backward"]]
        for reader in [n for n in nodes if {"node": link["backward"]} in n.get("args", ())][-1:]
    ]
    if choices:
        link, reader = random.Random(seed).choice(choices)
        first = tensors[link["backward"]]
        first["alias_group"] = "twice"
        nodes.insert(0, first | {"name": "twice"})
        reader["args"][reader["args"].index({"node": link["backward"]})] = {"node": "twice"}
        document["saved"].append(link | {"backward": "twice"})
    return json.dumps(document)
