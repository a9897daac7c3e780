#include "eval/sizes.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "ir/error.h"

namespace graphopt {
namespace {

// Small, yet with room for a few slices, and divisible by two and by three.
constexpr int64_t kSmallSize = 6;

std::map<std::string, Symbol> InputSymbols(const Graph& graph) {
  std::map<std::string, Symbol> symbols;
  const Size::Binding collect = [&](const Symbol& symbol) {
    symbols.emplace(symbol.name, symbol);
    return std::max<int64_t>(symbol.min, 1);
  };
  for (const NodeId id : graph.nodes()) {
    if (graph[id].kind() > NodeKind::kGetAttr || graph.num_results(id) == 0) continue;
    const Type& type = graph.type(graph.result(id));
    Shape sizes = type.shape;
    sizes.insert(sizes.end(), type.strides.begin(), type.strides.end());
    sizes.push_back(type.value.value_or(0));
    for (const Size& size : sizes) {
      try {
        size.Evaluate(collect);
      } catch (const Invalid&) {  // It divides by zero here, but its symbols have been seen.
      }
    }
  }
  return symbols;
}

int64_t Legal(const Symbol& symbol, int64_t size) {
  return std::max(symbol.min, std::min(size, symbol.max.value_or(size)));
}

}  // namespace

std::vector<SizeBinding> SizeBinding::Candidates(const Graph& graph) {
  const std::map<std::string, Symbol> symbols = InputSymbols(graph);
  std::vector<SizeBinding> candidates;
  // A step of one changes each remainder, and doubling keeps what divides.
  for (const auto& [factor, step] : {std::pair{1, 0}, {1, 1}, {2, 0}, {1, -1}}) {
    SizeBinding binding;
    for (const auto& [name, symbol] : symbols) {
      const Size first = Legal(symbol, symbol.example.value_or(kSmallSize));
      const bool can_vary = SurelyLessEqual(Max(first, first * -1), INT32_MAX);
      binding.values_[name] = Legal(symbol, (can_vary ? first * factor + step : first).constant());
    }
    if (std::ranges::count(candidates, binding.values_, &SizeBinding::values_) == 0) {
      candidates.push_back(std::move(binding));
    }
  }
  return candidates;
}

void SizeBinding::Learn(const Type& declared, const Type& concrete) {
  const auto learn = [&](const Size& size, const Size& value) {
    if (const Symbol* symbol = size.symbol()) values_[symbol->name] = value.constant();
  };
  if (declared.value && concrete.value) learn(*declared.value, *concrete.value);
  if (declared.rank() != concrete.rank()) return;
  for (int axis = 0; axis < declared.rank(); ++axis) {
    learn(declared.shape[axis], concrete.shape[axis]);
  }
}

int64_t SizeBinding::Resolve(const Size& size) const {
  if (size.is_constant()) return size.constant();
  const std::optional<int64_t> value = size.Evaluate([&](const Symbol& symbol) {
    const auto found = values_.find(symbol.name);
    return found == values_.end() ? std::nullopt : std::optional(found->second);
  });
  if (!value) GiveUp("the size {} has no known value", size);
  return *value;
}

Type SizeBinding::Resolve(Type type) const {
  for (Shape* sizes : {&type.shape, &type.strides}) {
    for (Size& size : *sizes) {
      size = Resolve(size);
      if (size.constant() < 0) Fail("a size or stride is {}", size);
    }
  }
  if (type.value) type.value = Resolve(*type.value);
  return type;
}

Arg SizeBinding::Resolve(Arg arg) const {
  arg.ForEachLeaf([&](Arg& leaf) {
    if (const Size* size = leaf.get_if<Size>()) leaf = Resolve(*size);
  });
  return arg;
}

std::string SizeBinding::ToString() const {
  std::vector<std::string> parts;
  for (const auto& [name, value] : values_) parts.push_back(fmt::format("{} = {}", name, value));
  return fmt::to_string(fmt::join(parts, ", "));
}

}  // namespace graphopt
