"""PyTorch's private names. No other module imports one, which the linter checks."""

import operator

from graphopt._torch.releases import refusing_other_releases

# Private members of public classes, which are used where they are.
_MEMBERS = """
    Tensor.__dlpack_c_exchange_api__ Tensor._cdata Tensor._is_zerotensor Tensor._use_count
    Tensor._backward_hooks Tensor._post_accumulate_grad_hooks Tensor._version UntypedStorage._cdata
    autograd.forward_ad._current_level autograd.function.BackwardCFunction._input_metadata
    autograd.function.BackwardCFunction._sequence_nr autograd.Variable._execution_engine
    export.ExportedProgram._update fx.experimental.symbolic_shapes.ShapeEnv._check_frozen
    nn.Module._call_impl nn.Module._compiled_call_impl nn.Module._replicate_for_data_parallel
""".split()

with refusing_other_releases():
    import torch
    from torch import (
        _C as bindings,
        _foreach_copy_ as foreach_copy_,
        _lazy_clone as lazy_clone,
        _TorchCompileInductorWrapper as TorchCompileInductorWrapper,
    )
    from torch._C import (  # type: ignore[attr-defined]
        _are_functorch_transforms_active as are_functorch_transforms_active,
        _AutoDispatchBelowADInplaceOrView as AutoDispatchBelowADInplaceOrView,
        _current_graph_task_id as current_graph_task_id,
        _data_address as data_address,
        _DisableAutocast as DisableAutocast,
        _get_tracing_state as get_tracing_state,
        _has_storage as has_storage,
        _is_any_autocast_enabled as is_any_autocast_enabled,
        _is_cow_tensor as is_cow_tensor,
        _is_fwd_grad_enabled as is_forward_ad_enabled,
        _len_torch_dispatch_stack as len_torch_dispatch_stack,
        _len_torch_function_stack as len_torch_function_stack,
        _log_api_usage_once as log_api_usage_once,
        _set_grad_enabled as switch_grad_mode,
        _storage_id as storage_id,
        _storage_Use_Count as storage_use_count,
        _VariableFunctions as VariableFunctions,
        parse_schema,
    )
    from torch._C._autograd import (
        _get_current_graph_task_keep_graph as keeps_current_graph,
        _top_saved_tensors_default_hooks as top_saved_tensors_hooks,
    )
    from torch._C._dynamo.guards import (  # type: ignore[attr-defined]
        TensorGuards,
        _empty_strided_cpu as empty_strided_cpu,
    )
    from torch._C._functorch import is_functorch_wrapped_tensor
    from torch._decomp import get_decompositions
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo import (
        OptimizedModule as CompiledModule,
        config as dynamo_config,
        source as sources,
        utils as dynamo_utils,
    )
    from torch._dynamo.backends.common import aot_autograd
    from torch._dynamo.backends.debugging import boxed_nop
    from torch._dynamo.convert_frame import BackendInput, CaptureOutput, fullgraph_capture
    from torch._dynamo.exc import TorchDynamoException
    from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
    from torch._dynamo.source import RandomValueSource, TensorProperty, TensorPropertySource
    from torch._dynamo.utils import dynamo_timed, get_metrics_context
    from torch._dynamo.variables.builder import GraphArg
    from torch._dynamo.variables.torch_function import (
        torch_function_mode_stack_state_mgr as modes_for_dynamo,
    )
    from torch._functorch import config as functorch_config
    from torch._functorch._aot_autograd.descriptors import (
        PlainAOTInput,
        PlainAOTOutput,
        TangentAOTInput,
    )
    from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
    from torch._functorch.partitioners import min_cut_rematerialization_partition
    from torch._guards import CompileContext, TracingContext, tracing
    from torch._higher_order_ops.effects import _get_effect as get_effect
    from torch._higher_order_ops.wrap import (
        tag_activation_checkpoint,
        wrap,
        wrap_with_autocast,
        wrap_with_set_grad_enabled,
    )
    from torch._inductor import config as inductor_config, custom_graph_pass
    from torch._inductor.custom_graph_pass import CustomGraphPass, CustomPartitionerFn
    from torch._logging import trace_structured
    from torch._logging._internal import trace_log
    from torch._ops import (
        HigherOrderOperator,
        OpOverload,
        OpOverloadPacket,
        _higher_order_ops as higher_order_ops,
        _OpNamespace as OpNamespace,
    )
    from torch._subclasses import FakeTensor, FakeTensorMode
    from torch._subclasses.fake_tensor import disable_fake_tensor_cache
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.amp.autocast_mode import (
        _enter_autocast as enter_autocast,
        _exit_autocast as exit_autocast,
    )
    from torch.autograd.grad_mode import (
        _enter_inference_mode as enter_inference_mode,
        _exit_inference_mode as exit_inference_mode,
    )
    from torch.fx._lazy_graph_module import _LazyGraphModule as LazyGraphModule
    from torch.fx.experimental import _config as shape_config
    from torch.fx.passes.shape_prop import _extract_tensor_metadata as extract_tensor_metadata
    from torch.nn.attention import _backend_from_string as backend_from_string
    from torch.nn.modules.module import _has_any_global_hook as has_any_global_hook
    from torch.overrides import _get_current_function_mode_stack as get_current_function_mode_stack
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import (
        TorchDispatchMode,
        _disable_current_modes as disable_current_modes,
        is_traceable_wrapper_subclass,
    )
    from torch.utils._pytree import (
        SERIALIZED_TYPE_TO_PYTHON_TYPE,
        MappingKey,
        keystr,
        register_pytree_node,
        tree_all_only,
        tree_any_only,
        tree_flatten_with_path,
        tree_leaves,
        tree_map_only,
    )
    from torch.utils._sympy.functions import FloorDiv, Max, Min, Mod, PythonMod

    operator.attrgetter(*_MEMBERS)(torch)
