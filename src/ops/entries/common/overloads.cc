#include "ops/entries/common/overloads.h"

namespace graphopt {

Op& AddLike(OpTable& table, const Op& model, std::string_view schema) {
  Op& op = table.Add(schema);
  Op identity = std::exchange(op, model);
  op.schema = std::move(identity.schema);
  op.name = std::move(identity.name);
  op.overhead = std::max(op.overhead, identity.overhead);
  op.spellings = std::move(identity.spellings);
  return op;
}

Op& Alias(Op& op, std::string_view name) {
  const std::string_view target = op.schema.target;
  return op.Spelled(fmt::format("aten.{}{}", name, target.substr(target.rfind('.'))))
      .Spelled(fmt::format("aten.{}", name))
      .Spelled(fmt::format("torch.{}", name))
      .Spelled(fmt::format(".{}", name));
}

Expansion ForwardTo(const char* target) {
  return [target](Builder& builder, const Invocation& call) {
    return builder.Emit(target, Args(call.args().begin(), call.args().end()));
  };
}

Arg CastAsAutocast(Builder& builder, const Invocation& call, std::string_view name) {
  if (!call.has(name)) return {};
  return builder.Cast(call[name], AutocastDType(call.op(), call.mode(), call.tensor(name)));
}

}  // namespace graphopt
