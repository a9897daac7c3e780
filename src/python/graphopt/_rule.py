"""`rule`: writes two Python functions down as a rule in the text form."""

import hashlib
import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_origin

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.proxy import GraphAppendingTracer, TraceError

from graphopt._arguments import constant_name
from graphopt._options import Rule, parse_options
from graphopt._targets import target_name

_TAKING_LISTS = (iter, torch.cat, torch.concat, torch.stack, torch.hstack, torch.vstack)
_SORTS: dict[Any, str] = {float: "float", int: "int", bool: "bool", torch.dtype: "dtype"}
_SORTS |= {"torch.dtype": "dtype", "torch.Tensor": "", "Tensor": "", torch.Tensor: ""}


def rule(
    pattern: Callable[..., Any],
    replacement: Callable[..., Any],
    *,
    name: str | None = None,
    types: Mapping[str, str | type] | None = None,
    where: str | None = None,
    numerics: Literal["bit_exact", "reassociating", "lossy"] = "reassociating",
    finite: bool = False,
    if_profitable: bool = False,
    trusted: bool = False,
) -> Rule:
    """Makes a rule for the option `rules`, and checks it.

    Both functions take the rule's variables, and are called once, with placeholders. One that they
    iterate over or concatenate is a list of any length. A parameter with a default keeps it.

    Args:
        types: For some variables, such as `{"w": "f32[n]", "eps": float}`. Annotations serve too.
        where: Conditions, such as `"x.shape[-1] % 8 == 0"`.

    Raises:
        ValueError: The rule is wrong, cannot be checked, or cannot be written down.
    """
    parameters = [
        each
        for each in inspect.signature(pattern).parameters.values()
        if each.default is each.empty and each.kind != each.VAR_KEYWORD
    ]
    stated = {each.name: each.annotation for each in parameters if each.annotation != each.empty}
    if unknown := set(types or ()) - {each.name for each in parameters}:
        raise ValueError(f"types names {sorted(unknown)}, which the pattern does not take")
    stated |= types or {}
    before, after = _Writer(pattern, parameters), _Writer(replacement, parameters)
    lists = before.list_names() | after.list_names()
    variables = ", ".join(
        _declare(each.name, stated.get(each.name, ""), each.name in lists) for each in parameters
    )
    flags = {numerics: numerics != "reassociating", "finite": finite, "trusted": trusted}
    flags["if_profitable"] = if_profitable
    head = f"({variables})" + "".join(f" @{flag}" for flag, is_set in flags.items() if is_set)
    rest = f"{head}{f' where {where}' if where else ''} {before.body()} -> {after.body()}\n"
    name = name or f"{after.last_op()}_{hashlib.sha256(rest.encode()).hexdigest()[:6]}"
    if not name.isidentifier():
        raise ValueError(f"a rule's name must be an identifier, got {name!r}")
    made = Rule(name, f"rule {name}{rest}")
    try:
        parse_options({"rules": made})
    except ValueError as error:
        raise ValueError(f"{error}\n\nThe rule is:\n{made}") from None
    return made


def _declare(name: str, stated: Any, is_list: bool) -> str:
    is_generic = get_origin(stated) is not None or stated is list  # As in `list[Tensor]`.
    written = "" if is_list and is_generic else _SORTS.get(stated, stated)
    if not isinstance(written, str):
        raise ValueError(f"'{name}': expected float, int, bool or text, got {stated!r}")
    return "*" * is_list + name + (written and ": " + written.strip("'\""))


class _Tracer(GraphAppendingTracer):
    def iter(self, obj: Proxy) -> Iterator[Any]:
        """One item stands for all."""
        yield self.create_proxy("call_function", iter, (obj,), {})

    def create_arg(self, a: Any) -> Any:
        if isinstance(a, torch.Tensor):
            raise TraceError("a rule holds no tensor of its own; make it a parameter")
        return super().create_arg(a)


class _Writer:
    """Traces one side. What depends on a list's items is written inside a comprehension."""

    def __init__(self, function: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
        self._graph = Graph()
        tracer = _Tracer(self._graph)
        self._names: dict[Node, str] = {}
        self._loops: dict[Node, list[Node]] = {}  # The items that each value depends on.
        self._lists: dict[Node, str] = {}
        args, kwargs = [], {}
        for parameter in parameters:
            node = self._graph.placeholder(parameter.name)
            self._names[node] = parameter.name
            if parameter.kind == parameter.VAR_POSITIONAL:
                self._lists[node] = parameter.name
                args.append(Proxy(node, tracer))
            elif parameter.kind == parameter.KEYWORD_ONLY:
                kwargs[parameter.name] = Proxy(node, tracer)
            else:
                args.append(Proxy(node, tracer))
        try:
            results = function(*args, **kwargs)
            self._results = tracer.create_arg(results if isinstance(results, tuple) else (results,))
        except (TraceError, TypeError, RuntimeError) as error:
            raise ValueError(f"cannot trace {function!r} as a rule: {error}") from error
        self._taken = set(self._names.values())

    def list_names(self) -> set[str]:
        """The parameters that it takes as `*args`, iterates over, or concatenates."""
        users = (node for node in self._graph.nodes if node.target in _TAKING_LISTS and node.args)
        lists = [*self._lists, *(node.args[0] for node in users)]
        return {str(x.target) for x in lists if isinstance(x, Node) and x.op == "placeholder"}

    def last_op(self) -> str:
        return next(reversed(self._graph.nodes)).name.strip("_").partition("_default")[0]

    def body(self) -> str:
        lines = []
        for node in self._graph.nodes:
            if node.target is iter:
                self._lists[node] = self._spell(node.args[0])
            if node in self._lists:
                self._loops[node], self._names[node] = [node], self._fresh_name("item")
            elif node.op != "placeholder":
                self._loops[node] = self._loops_of((node.args, tuple(node.kwargs.values())))
                call = self._names[node] = self._spell_call(node)
                if not self._loops[node]:
                    self._names[node] = self._fresh_name(node.name)
                    lines.append(f"{self._names[node]} = {call}")
        assert isinstance(self._results, tuple)
        lines.append("return " + ", ".join(map(self._spell, self._results)))
        return "{\n" + "".join(f"  {line}\n" for line in lines) + "}"

    def _fresh_name(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def _is_comprehension(self, value: Any) -> bool:
        is_single = isinstance(value, list | tuple) and len(value) == 1
        return is_single and isinstance(value[0], Node) and bool(self._loops.get(value[0]))

    def _loops_of(self, arguments: Sequence[Sequence[Any]]) -> list[Node]:
        found: dict[Node, None] = {}

        def visit(value: Any) -> None:
            if isinstance(value, Node):
                found.update(dict.fromkeys(self._loops.get(value, ())))
            elif isinstance(value, list | tuple) and not self._is_comprehension(value):
                for item in value:
                    visit(item)

        for group in arguments:
            for argument in group:
                visit(argument)
        return list(found)

    def _spell_call(self, node: Node) -> str:
        args = list(map(self._spell, node.args))
        rest = [f"{key}={self._spell(value)}" for key, value in node.kwargs.items()]
        if node.op == "call_method":
            return f"{args[0]}.{node.target}({', '.join(args[1:] + rest)})"
        target = target_name(node.target)
        if target is None:
            raise ValueError(f"a rule calls PyTorch's ops and custom ops, and not {node.target}")
        if target == "operator.getitem":
            key = node.args[1]
            keys = key if isinstance(key, tuple) else (key,)
            return f"{args[0]}[{', '.join(map(self._spell, keys))}]"
        return f"{target}({', '.join(args + rest)})"

    def _spell(self, value: Any) -> str:
        match value:
            case Node():
                return self._names[value]
            case list() | tuple() if self._is_comprehension(value):
                loops = self._loops[value[0]]
                names, lists = (", ".join(map(of.get, loops)) for of in (self._names, self._lists))  # type: ignore[arg-type]
                return f"[{self._names[value[0]]} for {names} in zip({lists})]"
            case list() | tuple():
                if any(self._loops.get(each) for each in value if isinstance(each, Node)):
                    raise ValueError("a list of any length cannot have further items beside it")
                return f"[{', '.join(map(self._spell, value))}]"
            case slice():
                bounds = (value.start, value.stop, value.step)
                return ":".join("" if each is None else self._spell(each) for each in bounds)
            case str():
                return json.dumps(value)
            case float() if math.isnan(value):
                return "nan"
            case None | bool() | int() | float():
                return repr(value)
            case torch.dtype():
                return str(value)
            case torch.device():
                return f"device({json.dumps(str(value))})"
            case torch.memory_format() | torch.layout():
                return f'{type(value).__name__}("{constant_name(value)}")'
        if value is Ellipsis:
            return "..."
        raise ValueError(f"a rule cannot hold {value!r}")
