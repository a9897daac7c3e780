#include "rules/example.h"

#include <algorithm>
#include <map>
#include <set>

namespace graphopt::rules {
namespace {

constexpr double kMaxSiteElements = 1 << 22;
constexpr size_t kMaxShrunkSizes = 32;

// A size that the rule mentions stays, since it may matter. Sizes that differ go on differing.
Example Shrunk(const OpTable& ops, Example example) {
  const std::vector<double>& literals = example.bindings.rule().literals;
  std::vector<int64_t> sizes = example.Sizes();
  sizes.resize(std::min(sizes.size(), kMaxShrunkSizes));
  for (const int64_t size : sizes) {
    if (size > 4 && std::ranges::count(literals, static_cast<double>(size)) > 0 && size <= 256)
      continue;
    const std::vector<int64_t> taken = example.Sizes();
    int64_t least = 2;
    while (std::ranges::count(taken, least) > 0) ++least;
    for (const int64_t smaller : {least, int64_t{8}, int64_t{16}, int64_t{64}}) {
      if (smaller >= size) break;
      Example candidate = example.Resized(size, smaller);
      if (!Accepts(ops, candidate)) continue;
      example = std::move(candidate);
      break;
    }
  }
  return example;
}

// A dense tensor keeps its order of axes, and any other gets gaps. A kernel may mind either.
Shape StridesLike(const Type& type, const Shape& shape) {
  Shape strides = ContiguousStrides(shape);
  if (type.is_contiguous()) return strides;
  if (const std::optional<std::vector<int>> order = DenseOrder(type))
    return StridesInOrder(shape, *order);
  for (Size& stride : strides) stride *= 2;
  return strides;
}

std::string NameOfItem(const Step& variable, size_t item) {
  return variable.is_repeated ? fmt::format("{}[{}]", variable.text, item) : variable.text;
}

}  // namespace

double Example::CountElements() const {
  double count = 0;
  for (const Type& type : tensors) count += type.bytes() / ByteWidth(type.dtype);
  return count;
}

std::vector<int64_t> Example::Sizes() const {
  std::set<int64_t, std::greater<>> sizes;
  for (const Type& type : tensors) {
    for (const Size& size : type.shape) sizes.insert(size.constant());
  }
  return {sizes.begin(), sizes.end()};
}

Example Example::Resized(const std::function<Size(const Size&)>& change) const {
  Example resized = *this;
  for (Type& type : resized.tensors) {
    const Type before = type;
    std::ranges::transform(type.shape, type.shape.begin(), change);
    type.strides = StridesLike(before, type.shape);
  }
  for (const StepId id : bindings.rule().signature.results) {
    const Sort sort = bindings.rule()[id].sort;
    for (size_t item = 0; item < bindings.CountOf(id); ++item) {
      Arg value = bindings.Get(id, item);
      value.ForEachLeaf([&](Arg& leaf) {
        if (leaf.is<Size>() && (sort == Sort::kSizes || sort == Sort::kInteger || !IsNumber(leaf)))
          leaf = change(leaf.get<Size>());
      });
      resized.bindings.Set(id, item, std::move(value));
    }
  }
  return resized;
}

Example Example::Resized(int64_t from, int64_t to) const {
  return Resized([&](const Size& size) { return size == from ? to : size; });
}

std::string Example::NameOf(size_t tensor) const {
  for (const StepId id : bindings.rule().signature.results) {
    for (size_t item = 0; item < bindings.CountOf(id); ++item) {
      if (bindings.Get(id, item) == Arg(Ref{static_cast<uint32_t>(tensor)}))
        return NameOfItem(bindings.rule()[id], item);
    }
  }
  throw std::logic_error("an example has a tensor that is no variable's");
}

std::vector<std::string> Example::Describe(const std::function<std::string(size_t)>& suffix) const {
  std::vector<std::string> lines;
  for (const StepId id : bindings.rule().signature.results) {
    const Step& variable = bindings.rule()[id];
    for (size_t item = 0; item < bindings.CountOf(id); ++item) {
      const std::string name = NameOfItem(variable, item);
      const Arg& value = bindings.Get(id, item);
      if (!value.is<Ref>()) {
        lines.push_back(fmt::format("{} = {}", name, ToString(value)));
        continue;
      }
      const size_t tensor = value.get<Ref>().index;
      lines.push_back(fmt::format("{}: {}{}{}", name, ShortName(tensors[tensor].dtype),
                                  graphopt::ToString(tensors[tensor].shape),
                                  suffix ? suffix(tensor) : ""));
    }
  }
  return lines;
}

TypedPattern::TypedPattern(const OpTable& ops, const Example& example)
    : Builder(ops),
      bindings(example.bindings),
      refused_at(bindings.rule().pattern.begin),
      mode_(example.mode),
      types_(example.tensors.begin(), example.tensors.end()) {
  try {
    Compute();
  } catch (const Error& error) {
    refusal = error.what();
  }
}

void TypedPattern::Compute() {
  refusal = bindings.BindSymbols(*this);
  if (refusal) return;
  for (; refused_at < bindings.rule().pattern.end; ++refused_at)
    bindings.ComputeStep(refused_at, *this);
  refusal = bindings.CheckConditions(*this);
}

Arg TypedPattern::Emit(const Op& op, Args args) {
  Args results;
  for (Type& type : InferResults(ops(), {op, args, *this, mode_})) {
    results.emplace_back(Ref{static_cast<uint32_t>(types_.size())});
    types_.push_back(std::move(type));
  }
  return op.schema.returns_tuple ? Arg::List(results) : results.front();
}

Example SiteOf(const Bindings& bindings, const Scope& scope, Mode mode) {
  Example site(bindings.rule());
  site.mode = mode;
  site.bindings.length = bindings.length;
  for (const StepId id : bindings.rule().signature.results) {
    for (size_t item = 0; item < bindings.CountOf(id); ++item) {
      Arg value = bindings.Get(id, item);
      value.ReplaceRefs([&](Ref ref) {
        site.tensors.push_back(scope.type(ref));
        return Ref{static_cast<uint32_t>(site.tensors.size() - 1)};
      });
      site.bindings.Set(id, item, std::move(value));
    }
  }
  return site;
}

std::vector<Example> ExamplesLike(const OpTable& ops, const Example& site) {
  std::vector<Example> examples;
  for (const std::optional<int64_t> least : {std::optional<int64_t>(), {1}, {0}}) {
    bool is_new = !least;
    std::map<std::string, int64_t> chosen;
    const auto value_of = [&](const Symbol& symbol) {
      if (least && symbol.min <= *least) {
        is_new = true;
        return *least;
      }
      const int64_t usual = std::max(symbol.example.value_or(2 + std::ssize(chosen)), symbol.min);
      return chosen.emplace(symbol.name, std::min(usual, symbol.max.value_or(usual))).first->second;
    };
    const Example example = site.Resized([&](const Size& size) {
      const std::optional<int64_t> value = size.Evaluate(value_of);
      if (!value) GiveUp("the size {} has no example", size);
      return *value;
    });
    if (!is_new) continue;
    if (const TypedPattern typed(ops, example); typed.refusal) {
      if (!least) GiveUp("{}", *typed.refusal);
      continue;
    }
    if (examples.emplace_back(Shrunk(ops, example)).CountElements() > kMaxSiteElements)
      GiveUp("it has no example of under {} elements", kMaxSiteElements);
  }
  return examples;
}

}  // namespace graphopt::rules
