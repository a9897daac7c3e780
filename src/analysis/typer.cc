#include "analysis/typer.h"

#include <algorithm>

#include "ir/limits.h"
#include "ir/long_sizes.h"

namespace graphopt {
namespace {

class TypeList final : public Scope {
 public:
  explicit TypeList(const Types& types) : types_(types) {}
  const Type& type(Ref ref) const override { return *types_[ref.index]; }

 private:
  const Types& types_;
};

// A file could not state such a type, and PyTorch could not make such a tensor.
const Type& WithinLimits(const Type& type, size_t operands) {
  if (type.rank() > kMaxRank) Fail("the rank {} is over the limit of {}", type.rank(), kMaxRank);
  const auto check_terms = [&](const Size& size) {
    if (CountTerms(size) > kMaxInferredTerms + operands)
      GiveUp("a size of its result has over {} terms", kMaxInferredTerms);
  };
  std::ranges::for_each(type.shape, check_terms);
  std::ranges::for_each(type.strides, check_terms);
  if (type.value) check_terms(*type.value);
  if (SymbolicLength(type) > kMaxInferredLength)
    GiveUp("its result's sizes have over {} characters", kMaxInferredLength);
  type.numel();  // These two throw if they overflow.
  ContiguousStrides(type.shape);
  return type;
}

// A graph in which nothing repeats would only fill the tables, and slow each lookup.
template <class Table>
Table& WithRoom(Table& table) {
  constexpr size_t kMaxEntries = 1 << 14;
  if (table.size() >= kMaxEntries) table.clear();
  return table;
}

}  // namespace

const Call* Typer::Bind(const Syntax* syntax, const Types& operands) {
  auto key = std::pair(syntax, operands);
  if (const auto known = bindings_.find(key); known != bindings_.end()) return known->second;
  std::optional<Call> call = ops_.Bind(*syntax, TypeList(operands));
  return WithRoom(bindings_)[std::move(key)] = call ? pool_.Intern(*std::move(call)) : nullptr;
}

Effects Typer::EffectsOf(const Call* call, const Types& operands) const {
  return graphopt::EffectsOf({*call->op, call->args, TypeList(operands), {}});
}

const Typing& Typer::Infer(const Call* call, Mode mode, const Types& operands) {
  auto key = std::tuple(call, mode, operands);
  if (const auto known = typings_.find(key); known != typings_.end()) return known->second;
  Typing typing;
  try {
    const TypeList scope(operands);
    const Type* last = nullptr;  // The parts of a split are mostly alike.
    Results results;
    typing.conditions = RecordConditions(
        [&] { results = InferResults(ops_, Invocation(*call->op, call->args, scope, mode)); });
    for (const Type& result : results) {
      if (last == nullptr || result != *last)
        last = pool_.Intern(WithinLimits(result, operands.size()));
      typing.results.push_back(last);
    }
  } catch (const Undecided& reason) {
    typing = {.undecided = reason.what()};
  }
  return WithRoom(typings_)[std::move(key)] = std::move(typing);
}

}  // namespace graphopt
