"""Installs a tuning table's matmul settings in Inductor."""

import functools
import json
import warnings
from collections.abc import Callable
from typing import Any

import torch

from graphopt._logs import log
from graphopt._options import Options
from graphopt._torch import inductor_config
from graphopt._torch.inductor import LookupTableChoices, V


def with_matmul_settings(compile_graph: Callable[..., Any], options: Options) -> Callable[..., Any]:
    """Wraps each graph's compilation, since a backward's comes after the backend has returned."""

    @functools.wraps(compile_graph)
    def compile_with_settings(*args: Any, **kwargs: Any) -> Any:
        with V.set_choices_handler(TableChoices(options)):
            return compile_graph(*args, **kwargs)

    return compile_with_settings


class TableChoices(LookupTableChoices):
    """Fills the lookup table as Inductor asks, since its keys hold strides that Inductor picks."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._files = options.read_files()
        self._table: dict[str, list[dict[str, Any]]] = {}

    def _get_lookup_table(self) -> dict[str, list[dict[str, Any]]]:
        return super()._get_lookup_table() | self._table

    def lookup_template_configs(
        self, kernel_inputs: Any, op_name: str, template_uids: list[str], *args: Any, **kwargs: Any
    ) -> dict[str, list[dict[str, Any]]]:
        key = self.make_lookup_key(kernel_inputs, op_name)
        if key is None:
            warnings.warn(
                "the tuning table's matmul settings are unused on "
                f"{kernel_inputs.device().type}: Inductor looks them up only on a GPU",
                stacklevel=1,
            )
        elif op_name in ("mm", "addmm", "bmm", "scaled_mm"):
            entries = self._fit(kernel_inputs, op_name)
            _warn_of_unused(entries, template_uids, key)
            self._table = {key: entries} if entries else {}
        return super().lookup_template_configs(
            kernel_inputs, op_name, template_uids, *args, **kwargs
        )

    def _fit(self, inputs: Any, op: str) -> list[dict[str, Any]]:
        batch = inputs.shapes_hinted()[0][0] if op == "bmm" else 0
        m, n, k = inputs.mnk_hinted()
        text, reports = self._files.fit(
            op,
            str(inputs.mat1mat2()[0].get_dtype()),
            (int(batch), int(m), int(n), int(k)),
            torch.float8_e8m0fnu in inputs.dtypes(),
            not getattr(inputs.mnk_symbolic()[2], "free_symbols", None),
        )
        for report, is_notable in reports:
            if is_notable:
                warnings.warn(report, stacklevel=1)
            else:
                log.info("%s", report)
        return json.loads(text)


def _warn_of_unused(entries: list[dict[str, Any]], offered: list[str], key: str) -> None:
    """Inductor passes over an entry in silence if it does not offer the template."""
    is_tuning = inductor_config.max_autotune or inductor_config.max_autotune_gemm
    if is_tuning and key.endswith("+addmm") and not any("triton::" in uid for uid in offered):
        return  # It asks for addmm's other kernels apart from Triton's.
    for template in sorted({entry["template_id"] for entry in entries} - set(offered)):
        reason = "does not offer it here" if is_tuning else "needs the option max_autotune for it"
        warnings.warn(
            f"{key}: the setting for {template} is unused: Inductor {reason}", stacklevel=1
        )
