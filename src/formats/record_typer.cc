#include "formats/record_typer.h"

#include <absl/container/flat_hash_set.h>

#include <algorithm>
#include <utility>

#include "formats/whole_numbers.h"

namespace graphopt {
namespace {

bool Contradict(const Type& a, const Type& b) {
  return a.kind != b.kind || a.dtype != b.dtype || !MayBeEqual(a.shape, b.shape);
}

// Passes trust the effects that a plugin declares, so those must cover the file's.
void CheckDeclaredEffects(const Effects& stated, const Effects& known) {
  const auto covers = [](const auto& all, const auto& some) {
    const absl::flat_hash_set<uint32_t> covered(all.begin(), all.end());
    return std::ranges::all_of(some, [&](uint32_t each) { return covered.contains(each); });
  };
  if (known.barrier ||
      (covers(known.writes, stated.writes) && covers(known.aliases, stated.aliases) &&
       known.random >= stated.random && known.ordered >= stated.ordered)) {
    return;
  }
  Fail("the graph states effects that the op's plugin does not declare");
}

}  // namespace

Types RecordTyper::StatedTypes(const NodeRecord& record) {
  Types types;
  for (const StatedType& stated : record.types) types.push_back(stated.type);
  if (types.empty() && !record.is_tuple) types.push_back(pool_.Intern(Type()));
  return types;
}

Types RecordTyper::TypeCall(const NodeRecord& record, const Types& operands, Node& node) {
  try {
    return TypeByRule(record, operands, node);
  } catch (const Invalid&) {
    if (!is_traced_) throw;
    node.call = nullptr;
    return TypeAsStated(record, node);
  }
}

Types RecordTyper::TypeAsStated(const NodeRecord& record, Node& node) {
  node.has_recorded_types = true;
  node.returns_tuple = record.is_tuple;
  return StatedTypes(record);
}

Types RecordTyper::TypeByRule(const NodeRecord& record, const Types& operands, Node& node) {
  node.call = typer_.Bind(node.syntax, operands);
  if (node.call != nullptr && !is_traced_)
    node.syntax = WithIntegers(node.syntax, node.call, operands, typer_, pool_);
  if (node.call != nullptr && node.call->op->is(Trait::kCustom) && node.syntax->effects)
    CheckDeclaredEffects(*node.syntax->effects, typer_.EffectsOf(node.call, operands));
  const Typing* typing =
      node.call != nullptr ? &typer_.Infer(node.call, node.mode, operands) : nullptr;
  if (typing == nullptr || !typing->undecided.empty()) return TypeAsStated(record, node);
  node.returns_tuple = node.call->op->schema.returns_tuple;
  Types types = typing->results;
  // `x.shape` and `x.T` are one op, which returns a tuple only sometimes.
  node.returns_tuple |= types.size() != 1;
  if (record.types.empty() && !record.is_tuple) return types;
  if (record.types.size() != types.size()) {
    if (!record.is_tuple && record.types[0].type->kind == Type::Kind::kUnknown) return types;
    Fail("it has {} results, but the file gives {} types", types.size(), record.types.size());
  }
  node.returns_tuple |= record.is_tuple;
  for (size_t i = 0; i < types.size(); ++i) {
    // What a fused attention keeps for its backward differs between releases and vendors.
    const bool is_own_state = i > 0 && node.call->op->is(Trait::kAttention) &&
                              Contradict(*record.types[i].type, *types[i]);
    types[i] =
        is_own_state ? record.types[i].type : Reconcile(record.types[i], types[i], node.mode);
  }
  node.has_recorded_types = types != typing->results;
  return types;
}

const Type* RecordTyper::Reconcile(const StatedType& stated, const Type* inferred, Mode mode) {
  if (stated.type == inferred || stated.type->kind == Type::Kind::kUnknown) return inferred;
  if (inferred->kind == Type::Kind::kUnknown) return stated.type;
  Type type = *stated.type;
  // Autocast's lists differ by device and by release, so there the file's dtype counts.
  const DType dtype = std::exchange(type.dtype, mode.autocast ? inferred->dtype : type.dtype);
  if (Contradict(type, *inferred)) {
    Fail("the file says {}, but it gives {}", ToString(*stated.type), ToString(*inferred));
  }
  type.dtype = dtype;
  if (!stated.has_strides) type.strides = inferred->strides;
  if (!stated.has_device) type.device = inferred->device;
  if (!stated.has_requires_grad) type.requires_grad = inferred->requires_grad;
  if (!type.value) type.value = inferred->value;
  const bool agree = SameButForStrides(type, *inferred) && SameStrides(type, *inferred);
  return agree ? inferred : pool_.Intern(type);
}

}  // namespace graphopt
