// The table's functions that define an op, and those that its rules call.
#include <absl/cleanup/cleanup.h>

#include <algorithm>

#include "formats/record.h"
#include "formats/scanner.h"
#include "ops/rules.h"
#include "plugin/session.h"

namespace graphopt::host {
namespace {

// "acme::swish(...)" is the op that PyTorch calls as torch.ops.acme.swish.default.
uint32_t AddOp(Session& session, const char* text) {
  Additions& additions = In(session.additions, "a definition");
  const std::string_view schema = text;
  const size_t colons = schema.find("::"), open = schema.find('(');
  const std::string_view space = schema.substr(0, colons);
  if (open == std::string_view::npos || colons > open || !IsIdentifier(space))
    Fail("the schema '{}' does not start as 'namespace::name(' does", schema);
  const std::string_view name = schema.substr(colons + 2, open - colons - 2);
  const size_t dot = std::min(name.find('.'), name.size());
  if (!IsIdentifier(name.substr(0, dot)) ||
      (dot < name.size() && !IsIdentifier(name.substr(dot + 1))))
    Fail("the op '{}' is not named by an identifier", name);
  if (space == "aten" || space == "prims") Fail("the namespace '{}' is PyTorch's own", space);
  const std::string spelled = fmt::format("torch.ops.{}.{}{}{}", space, name,
                                          dot < name.size() ? "" : ".default", schema.substr(open));
  Op& op = At([&] { return fmt::format("the schema '{}'", schema); },
              [&]() -> Op& { return additions.table.Add(spelled); });
  const bool aliases = schema.find("Tensor(", schema.rfind("->")) != std::string_view::npos;
  if (aliases && (op.schema.parameters.empty() || !op.schema.parameters.front().is_aliased))
    Fail("the schema '{}': a result may alias only the first operand", schema);
  op.Is(Trait::kCustom).family = Family::kCustom;
  additions.schemas.emplace_back(schema);
  additions.ops.push_back(&op);
  return static_cast<uint32_t>(additions.ops.size() - 1);
}

// One of an op's rules, in the plugin's hands.
struct OpRule {
  SharedCallback callback;
  std::string who;

  Session Open(const Invocation& call) const {
    Session session(who);
    session.call = &call;
    session.scope = &call.scope();
    return session;
  }
  Arg Build(Session& session, Builder& builder) const {
    constexpr int kMaxDepth = 32;
    thread_local int depth = 0;
    const absl::Cleanup leave = [] { --depth; };
    if (++depth > kMaxDepth) throw PluginFault(fmt::format("{}: it needs itself", who));
    const Effects effects = EffectsOf(*session.call);
    Arg::List(session.call->args()).ForEachRef([&](Ref operand) {
      if (std::ranges::count(effects.writes, operand.index) == 0)
        session.read_only.push_back(operand.index);
    });
    session.scope = session.builder = &builder;
    session.Run(*callback);
    bool has_only_tensors = true;
    session.returned.ForEachLeaf([&](const Arg& leaf) { has_only_tensors &= leaf.is<Ref>(); });
    if (!has_only_tensors || session.returned.is<Ref>() == session.call->op().schema.returns_tuple)
      throw PluginFault(fmt::format("{}: it did not return what the schema says", who));
    return session.returned;
  }

  Results operator()(const Invocation& call) const {
    Results types;
    Session session = Open(call);
    session.types = &types;
    session.Run(*callback);
    const std::optional<size_t> count = call.op().schema.result_count;
    if (count.value_or(types.size()) != types.size()) {
      throw PluginFault(
          fmt::format("{}: it gave {} results, but the schema has {}", who, types.size(), *count));
    }
    if (count == 0U) types.assign(1, Type{.kind = Type::Kind::kNone});
    return types;
  }
  void operator()(const Evaluation& call, absl::Span<Tensor> results) const {
    Session session = Open(call);
    session.evaluation = &call;
    session.results = results;
    session.is_result_written.resize(results.size());
    session.Run(*callback);
    const bool returns_data =
        call.op().schema.result_count != 0U && EffectsOf(call).aliases.empty();
    if (returns_data && std::ranges::count(session.is_result_written, false) > 0)
      throw PluginFault(fmt::format("{}: it did not return each result", who));
  }
  Arg operator()(Builder& builder, const Invocation& call) const {
    Session session = Open(call);
    return Build(session, builder);
  }
  Arg operator()(Builder& builder, const Siblings& siblings) const {
    Session session = Open(siblings);
    session.siblings = &siblings;
    Arg batched = Build(session, builder);
    const Shape& shape = builder.tensor(batched).shape;
    if (shape.empty() || shape.front() != siblings.count()) {
      throw PluginFault(fmt::format("{}: it gave {}, which has no first axis for {} siblings", who,
                                    ToString(shape), siblings.count()));
    }
    return batched;
  }
};

void SetOpRule(Session& session, uint32_t index, int which, GraphoptCallback callback) {
  constexpr auto kNames =
      std::to_array<std::string_view>({"type rule", "kernel", "batching rule", "definition"});
  OpRule rule{Adopt(callback)};
  const Additions& additions = In(session.additions, "a definition");
  Op& op = *additions.ops.at(index);
  rule.who = fmt::format("{}, the {} of {}", additions.plugin, kNames.at(which), op.name);
  if (which == GRAPHOPT_TYPE_RULE) op.type_rule = rule;
  if (which == GRAPHOPT_KERNEL) op.kernel = rule;
  if (which == GRAPHOPT_DEFINITION) op.training_form = rule;
  if (which != GRAPHOPT_BATCH_RULE) return;
  if (op.schema.returns_tuple) Fail("{} has several results, so it cannot be batched", op.name);
  op.batch_rule = rule;
}

void SetOpTrait(Session& session, uint32_t index, int trait) {
  Op& op = *In(session.additions, "a definition").ops.at(index);
  if (trait == GRAPHOPT_OP_CHECKS_DATA) {
    op.Is(Trait::kChecksData);
  } else if (trait == GRAPHOPT_OP_TAKES_ANY_STRIDES) {
    op.Strides(StrideUse::kPropagated);
  } else {
    bool Effects::* effect =
        std::array{&Effects::random, &Effects::ordered, &Effects::barrier}.at(trait);
    op.WithEffects([effect, earlier = op.effects_rule](const Invocation& call, Effects& effects) {
      if (earlier) earlier(call, effects);
      effects.*effect = true;
    });
  }
}

void AddResultType(Session& session, const char* dtype, GraphoptValue sizes, GraphoptValue like,
                   GraphoptValue strides, GraphoptValue device) {
  Results& types = In(session.types, "a type rule");
  const Invocation& call = *session.call;
  const auto sizes_in = [&](GraphoptValue list) {
    Shape shape;
    for (const Arg& size : session.Items(list)) shape.push_back(call.scope().size(size));
    return shape;
  };
  Type type = call.Fresh(ParseDType(dtype), sizes_in(sizes));
  if (const Arg model = session.Get(like); !model.is_none()) {
    const Type& source = call.scope().tensor(model);
    if (source.shape != type.shape) Misuse("a result is like a tensor of another shape");
    const bool is_view = call.op().schema.parameters.front().is_aliased && model == call.args()[0];
    type.strides = is_view ? source.strides : PreservedStrides(source);
    type.device = source.device;
  }
  if (strides != 0) type.strides = sizes_in(strides);
  if (const Arg name = session.Get(device); !name.is_none())
    type.device = name.is<Named>() ? name.get<Named>().name : name.get<std::string>();
  CheckTensorType(type);
  types.push_back(std::move(type));
}

void SetReturned(Session& session, GraphoptValue results) {
  session.returned = session.Get(results);
}

int64_t CountSiblings(Session& session) { return In(session.siblings, "a batching rule").count(); }

int SiblingsShare(Session& session, const char* parameter) {
  const Siblings& siblings = In(session.siblings, "a batching rule");
  ParameterNamed(siblings.op(), parameter);
  return siblings.shared(parameter);
}

GraphoptValue JoinSiblings(Session& session, const char* parameter, GraphoptValue axis) {
  const Siblings& siblings = In(session.siblings, "a batching rule");
  const Type& type =
      session.scope->tensor(siblings.args()[ParameterNamed(siblings.op(), parameter)]);
  Arg concatenated =
      axis == 0 ? siblings.Stacked(parameter)
                : siblings.Concatenated(
                      parameter,
                      WrapAxis(session.scope->size(session.Get(axis)).constant(), type.rank()));
  if (siblings.op().stride_use == StrideUse::kObserved &&
      !session.scope->tensor(concatenated).is_contiguous()) {
    concatenated =
        session.builder->Emit("clone", {concatenated, Arg::MemoryFormat("contiguous_format")});
  }
  return session.Hold(concatenated);
}

void CheckCount(const Tensor& tensor, size_t count) {
  if (std::cmp_not_equal(count, CountElements(tensor.shape)))
    Misuse("it gave {} elements for a tensor of {}", count, CountElements(tensor.shape));
}

void ReadTensor(Session& session, GraphoptValue value, double* elements, size_t count) {
  const Tensor tensor = In(session.evaluation, "a kernel").data(session.Get(value));
  CheckCount(tensor, count);
  std::ranges::copy(tensor.Read(), elements);
}

void Store(const Tensor& tensor, const double* elements, size_t count) {
  CheckCount(tensor, count);
  tensor.Write({elements, elements + count});
}

void WriteTensor(Session& session, GraphoptValue handle, const double* elements, size_t count) {
  const Evaluation& call = In(session.evaluation, "a kernel");
  const Arg value = session.Get(handle);
  if (!value.is<Ref>() || std::ranges::count(EffectsOf(call).writes, value.get<Ref>().index) == 0)
    Misuse("it wrote to an operand that its schema does not mark as `Tensor(a!)`");
  Store(call.data(value), elements, count);
}

void WriteResult(Session& session, size_t index, const double* elements, size_t count) {
  In(session.evaluation, "a kernel");
  if (index >= session.results.size()) Misuse("its op has no result {}", index);
  Store(session.results[index], elements, count);
  session.is_result_written[index] = true;
}

}  // namespace

void AddOpFunctions(GraphoptApi& api) {
  api.add_op = kEntry<AddOp>;
  api.set_op_rule = kEntry<SetOpRule>;
  api.set_op_trait = kEntry<SetOpTrait>;
  api.add_result_type = kEntry<AddResultType>;
  api.set_returned = kEntry<SetReturned>;
  api.count_siblings = kEntry<CountSiblings>;
  api.siblings_share = kEntry<SiblingsShare>;
  api.join_siblings = kEntry<JoinSiblings>;
  api.read_tensor = kEntry<ReadTensor>;
  api.write_tensor = kEntry<WriteTensor>;
  api.write_result = kEntry<WriteResult>;
}

}  // namespace graphopt::host
