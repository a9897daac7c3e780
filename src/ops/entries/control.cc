// Calls that compute nothing: switches of PyTorch's global state, and assertions.
#include "ops/entries/common/movement.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

Op& AddStatement(OpTable& table, std::string_view schema) {
  return AddMovement(table, schema, {}).Typed(NoResult, StrideUse::kIgnored).Evaluated(KeepZeros);
}

void AssertScalar(const Evaluation& call, absl::Span<Tensor> /*results*/) {
  if (!call.flag("self")) Fail("{}", call.text("assert_msg"));
}

}  // namespace

void AddControlOps(OpTable& table) {
  // Each node carries the mode that it runs under, so these have nothing left to do but stay put.
  AddStatement(table, "torch._C._set_grad_enabled(bool mode) -> ()").Barrier();
  AddStatement(table,
               "torch.amp.autocast_mode._enter_autocast(Any device_type, Any dtype=None, "
               "Any enabled=True, Any cache_enabled=None) -> Any")
      .Typed([](const Invocation&) { return Results(1); }, StrideUse::kIgnored)
      .Barrier();
  AddStatement(table, "torch.amp.autocast_mode._exit_autocast(Any mode) -> ()").Barrier();

  AddStatement(table, "torch._C._log_api_usage_once(str event) -> ()");
  AddStatement(table, "aten._assert_scalar(Scalar self, str assert_msg) -> ()")
      .Evaluated(AssertScalar)
      .Ordered();
  // It restates what its operand's type says.
  AddStatement(table,
               "aten._assert_tensor_metadata(Tensor a, SymInt[]? size=None, SymInt[]? stride=None, "
               "ScalarType? dtype=None, *, Device? device=None, Layout? layout=None) -> ()")
      .Strides(StrideUse::kObserved);
}

}  // namespace graphopt
