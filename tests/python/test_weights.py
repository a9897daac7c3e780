"""Files of weights and inputs: what they may hold, and what is refused."""

import json
import struct

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import graphopt
from tensor_files import Files, command

LAYER = """graph(w: f32[2, 3] @parameter @target("fc.weight"),
                 b: f32[2] @parameter @target("fc.bias"), x: f32[n, 3]) {
             y = linear(x, w, b)  return y }"""


@pytest.fixture
def layer(tmp_path):
    weights = {"fc.weight": torch.randn(2, 3), "fc.bias": torch.randn(2)}
    return Files.of_text(tmp_path, LAYER, weights, {"x": torch.randn(4, 3)})


def with_header(change):
    def damage(data):
        (length,) = struct.unpack_from("<Q", data)
        header = json.loads(data[8 : 8 + length])
        change(header)
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text + data[8 + length :]

    return damage


def with_entry(**fields):
    return with_header(lambda header: header["fc.weight"].update(fields))


def renamed(name):
    return with_header(lambda header: header.update({name: header.pop("fc.bias")}))


EMPTY = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
DAMAGES = {
    "missing weight 'fc.bias'; extra tensor 'fc.bais'": renamed("fc.bais"),
    "'x': in the graph that is an input": with_header(lambda header: header.update(x=EMPTY)),
    "extra tensor 'more'": with_header(lambda header: header.update(more=EMPTY)),
    "'fc.weight': wrong shape: it is float32[3, 2], but the graph takes float32[2, 3]": with_entry(
        shape=[3, 2]
    ),
    "'fc.weight': wrong dtype: it is int32[2, 3]": with_entry(dtype="I32"),
    "'fc.weight': unknown dtype 'F33'": with_entry(dtype="F33"),
    "'fc.weight': f32[2, 4] takes 32 bytes, but its offsets span 24": with_entry(shape=[2, 4]),
    "'fc.weight': the shape [4611686018427387904, 4] is too large": with_entry(shape=[2**62, 4]),
    "'fc.weight': a size is negative": with_entry(shape=[-2, -3]),
    "'fc.weight': its offsets 8 to 4000 lie past the end": with_entry(data_offsets=[8, 4000]),
    "'fc.weight': the offsets 32 to 8 are no range": with_entry(data_offsets=[32, 8]),
    "'fc.bias' and 'fc.weight' overlap": with_entry(data_offsets=[4, 28]),
    "'fc.weight': its offsets 8 to 32 lie past the end of the file": lambda data: data[:-1],
    "its last 2 bytes belong to no tensor": lambda data: data + b"\r\n",
    "the file ends after 32 of them, at the tensor 'fc.bias'": lambda data: data[:40],
    "over the limit of 100000000": lambda data: struct.pack("<Q", 2**63) + data[8:],
    "0 bytes, which are too few": lambda data: b"",
    "its header: ": lambda data: data.replace(b":", b";"),
    "from torch.save": lambda data: b"PK\x03\x04" + bytes(60),
    "Git LFS pointer": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
}


@pytest.mark.parametrize("message", DAMAGES)
def test_a_bad_file_is_named_and_nothing_is_written(layer, message):
    layer.weights.write_bytes(DAMAGES[message](layer.weights.read_bytes()))
    before = set(layer.folder.iterdir())
    for log in (
        layer.fold(status=2).log,
        command("run", *layer.flags(), "-o", layer.folder / "r", status=2),
    ):
        assert message in log
        assert str(layer.weights) in log
    with pytest.raises(ValueError, match="safetensors") as raised:
        graphopt.load(layer.graph, weights=layer.weights)
    assert message in str(raised.value)
    assert set(layer.folder.iterdir()) == before


def test_extra_weights_may_be_allowed(layer):
    expected = layer.run()
    save_file({**load_file(layer.weights), "head": torch.ones(1)}, layer.folder / "more")
    layer.weights = layer.folder / "more"
    assert_close(layer.run("--allow-extra-weights"), expected)


def test_unaligned_and_sharded_files_give_the_same(layer):
    expected, tensors = layer.run(), {k: v.clone() for k, v in load_file(layer.weights).items()}
    unaligned = with_header(lambda header: header.update(__metadata__={"a": "bc"}))(
        layer.weights.read_bytes()
    )
    assert struct.unpack_from("<Q", unaligned)[0] % 4
    layer.weights.write_bytes(unaligned)
    assert_close(layer.run(), expected)
    assert_close(graphopt.load(layer.graph, layer.weights).example_inputs[1], tensors["fc.bias"])
    for name, tensor in tensors.items():
        save_file({name: tensor}, layer.folder / name)
    layer.weights = layer.folder / "model.safetensors.index.json"
    layer.weights.write_text(json.dumps({"weight_map": {name: name for name in tensors}}))
    assert_close(layer.run(), expected)


@pytest.mark.parametrize(
    "flaw", ["no folder", "a folder", "the old weights", "the graph", "the inputs"]
)
def test_graph_and_weights_are_written_together_or_not_at_all(layer, flaw):
    graph, weights = layer.folder / "out.json", layer.folder / "out.safetensors"
    for path in graph, weights:
        path.write_text("old")
    graph, weights = {
        "no folder": (layer.folder / "none/out.json", weights),
        "a folder": (graph, layer.folder),
        "the old weights": (graph, layer.weights),
        "the graph": (graph, graph),
        "the inputs": (graph, layer.inputs),
    }[flaw]
    before = {path: path.read_bytes() for path in layer.folder.iterdir()}
    command("opt", *layer.flags(), "-o", graph, "--weights-out", weights, status=2)
    assert {path: path.read_bytes() for path in layer.folder.iterdir()} == before


def test_graph_and_weights_may_both_replace_their_own(layer):
    expected = layer.run()
    assert layer.fold(name="model").ops() == ["addmm"]
    assert_close(layer.run(), expected)
    assert len(list(layer.folder.iterdir())) == 4


@pytest.mark.parametrize(
    "dtype",
    "bool uint8 int8 int16 int long float8_e4m3fn float8_e5m2 half bfloat16 float double".split(),
)
def test_each_dtype_keeps_its_values(tmp_path, dtype):
    kind = getattr(torch, dtype)
    codes = torch.arange(2**16).to(torch.uint16 if kind.itemsize == 2 else torch.uint8)
    x = (
        codes.view(kind)
        if kind.itemsize <= 2 and kind != torch.bool
        else (torch.randn(9) * 99).to(kind)
    )
    text = f"""graph(x: {str(kind)[6:]}[{len(x)}]) {{
      y = flip(x, [0])  z = _to_copy(x, dtype=torch.float64)  return y, z }}"""
    results = Files.of_text(tmp_path, text, {}, {"x": x}).run()
    assert results["0"].dtype == kind
    for actual in results["0"].double().flip(0), results["1"]:
        assert_close(actual, x.double(), rtol=0, atol=0, equal_nan=True)


def test_python_saves_by_state_dict_names_and_loads_again(tmp_path):
    model = (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
        .to(memory_format=torch.channels_last)
        .eval()
    )
    x = torch.randn(2, 3, 5, 5)
    files = Files.of_model(tmp_path, model, (x,))
    state = {name: x for name, x in model.state_dict().items() if x.is_floating_point()}
    assert_close(load_file(files.weights), state)
    assert_close(load_file(files.inputs), {"input": x})
    before = files.weights.read_bytes()
    loaded = graphopt.load(files.graph, weights=files.weights)
    assert_close(loaded.to_fx()(x), (model(x),))
    whole = graphopt.optimize(graphopt.load(files.graph, files.weights, files.inputs))
    assert_close(whole.to_fx()(*whole.example_inputs), (model(x),))
    loaded.example_inputs[-1].detach().zero_()
    assert files.weights.read_bytes() == before
    with pytest.raises(ValueError, match="missing input 'input'"):
        loaded.save(tmp_path / "again.json", inputs=tmp_path / "again")
    with pytest.raises(ValueError, match="overwrite"):
        loaded.save(tmp_path / "again.json", weights=tmp_path / "again.json")
    assert not list(tmp_path.glob("again*"))


class Logits(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids):
        return self.net(ids).logits


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_hugging_face_checkpoint_works_as_it_is(tmp_path, is_wrapped):
    """It has one name for its tied table, and lacks the buffers that hold the positions."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=4096, num_hidden_layers=1, **sizes)
    model, ids = transformers.BertForMaskedLM(config).eval(), torch.randint(4096, (2, 5))
    model.save_pretrained(tmp_path / "hub")
    files = Files.of_model(tmp_path, Logits(model) if is_wrapped else model, (ids,))
    own, files.weights = files.weights, tmp_path / "hub/model.safetensors"
    assert len(load_file(own)) == len(load_file(files.weights))
    folded = files.fold("--check")
    assert_close(folded.run()["0"], model(ids).logits)
    assert folded.weights.stat().st_size < 1.1 * files.weights.stat().st_size

    untied = {name: x.clone() for name, x in model.state_dict().items()}
    untied["cls.predictions.decoder.weight"] += 1
    save_file(untied, files.weights)
    assert "differ, but in the graph they are one tied weight" in files.fold(status=2).log


def test_weights_that_overlap_are_loaded_only_if_nothing_writes_them(tmp_path):
    def files_of(body):
        text = f"""graph(a: f32[2] @buffer @alias_group("s"), b: f32[2] @buffer @alias_group("s"),
                         x: f32[2]) {{ {body}  y = mul(x, b)  return y }}"""
        return Files.of_text(tmp_path, text, {"a": torch.ones(2), "b": torch.ones(2)}, {})

    files = files_of("u = add(a, x)")
    graphopt.load(files.graph, files.weights)
    files = files_of("u = add_(a, x)")
    graphopt.load(files.graph)
    with pytest.raises(ValueError, match="'a' and 'b' share storage that the graph writes"):
        graphopt.load(files.graph, files.weights)
