// Whether tensors are those that a graph was made for, since its rewrites count on their types.
#include "eval/binding.h"
#include "formats/json_text.h"
#include "formats/scanner.h"

namespace graphopt {
namespace {

Type TypeOf(const StoredTensor& tensor) {
  return Type::Tensor(tensor.dtype, Shape(tensor.shape.begin(), tensor.shape.end()));
}

void Learn(const Type& declared, const StoredTensor& tensor, SizeBinding& sizes) {
  if (declared.is_tensor()) {
    if (!std::ranges::all_of(declared.shape, &Size::is_constant))
      sizes.Learn(declared, TypeOf(tensor));
    return;
  }
  const Category wanted = declared.kind == Type::Kind::kInt     ? Category::kInteger
                          : declared.kind == Type::Kind::kFloat ? Category::kFloat
                                                                : Category::kBool;
  if (declared.kind < Type::Kind::kTensor || !tensor.shape.empty() ||
      CategoryOf(tensor.dtype) != wanted)
    Fail("it is {}, but the graph takes {}", ToString(TypeOf(tensor)), ToString(declared));
  if (declared.value) sizes.Learn(declared, Type::Int(static_cast<int64_t>(tensor[0])));
}

// Nothing if no tensor decides it.
std::optional<int64_t> TryResolve(const Size& size, const SizeBinding& sizes) {
  try {
    return sizes.Resolve(size);
  } catch (const Undecided&) {
    return std::nullopt;
  }
}

void CheckFits(const Type& declared, const StoredTensor& tensor, const SizeBinding& sizes) {
  const auto fits = [&](const Size& size, int64_t given) {
    const Symbol* symbol = size.symbol();
    if (symbol != nullptr && given < symbol->min)
      Fail("it makes {} = {}, but the graph needs at least {}", size, given, symbol->min);
    if (symbol != nullptr && given > symbol->max.value_or(given))
      Fail("it makes {} = {}, but the graph takes at most {}", size, given, *symbol->max);
    return TryResolve(size, sizes).value_or(given) == given;
  };
  if (declared.value && !fits(*declared.value, static_cast<int64_t>(tensor[0])))
    Fail("it is {}, but the graph takes {}", tensor[0], sizes.Resolve(*declared.value));
  if (!declared.is_tensor() ||
      (declared.dtype == tensor.dtype && std::ranges::equal(declared.shape, tensor.shape, fits)))
    return;
  const bool is_static = std::ranges::all_of(declared.shape, &Size::is_constant);
  const bool dtypes_differ = declared.dtype != tensor.dtype;
  Fail("wrong {}: it is {}{}, but the graph takes {}{}{}", dtypes_differ ? "dtype" : "shape",
       Name(tensor.dtype), ToString(TypeOf(tensor).shape), Name(declared.dtype),
       ToString(declared.shape),
       is_static || sizes.ToString().empty() ? "" : " with " + sizes.ToString());
}

// False only for a comparison of two sizes that fails, such as "(n % 2) == 0".
bool MayHold(std::string_view guard, const Module& module, const SizeBinding& sizes) {
  const size_t begin = guard.find_first_of("=!<>"), end = guard.find_first_not_of("=!<>", begin);
  if (end == guard.npos) return true;
  try {
    const int64_t a = sizes.Resolve(ParseSize(guard.substr(0, begin), module.symbols));
    const int64_t b = sizes.Resolve(ParseSize(guard.substr(end), module.symbols));
    const std::string_view sign = guard.substr(begin, end - begin);
    if (sign == "!=") return a != b;
    return sign.find(a == b ? '=' : a < b ? '<' : '>') != sign.npos;
  } catch (const Error&) {
    return true;
  }
}

void CheckGuards(const Module& module, const SizeBinding& sizes) {
  if (module.symbols.empty() || module.meta.find("\"guards\"") == std::string::npos) return;
  const JsonTape meta = ParseJson(module.meta);
  const std::optional<Json> guards = Json(meta, 0).Find("guards");
  if (!guards || guards->kind() != Json::Kind::kArray) return;
  for (const Json guard : guards->items()) {
    if (guard.kind() != Json::Kind::kString || MayHold(guard.string(), module, sizes)) continue;
    Fail("the graph holds only for sizes where {}, but {}", guard.string(), sizes.ToString());
  }
}

}  // namespace

void FitSizes(const Module& module, const StoredTensors& bound, SizeBinding& sizes) {
  const auto visit = [&](const Graph& graph, NodeId id, const auto& step) {
    const Node& node = graph[id];
    const auto found = node.kind() > NodeKind::kGetAttr ? bound.end() : bound.find(node.label.name);
    if (found == bound.end()) return;
    const auto place = [&] {
      return fmt::format("the tensor '{}'", IsWeight(graph, id) ? KeyOf(node) : found->first);
    };
    At(place, [&] { step(graph.type(graph.result(id)), found->second, sizes); });
  };
  for (const NodeId id : module.graph.nodes()) visit(module.graph, id, Learn);
  for (const NodeId id : module.graph.nodes()) visit(module.graph, id, CheckFits);
  for (const NodeId id : module.backward ? module.backward->tangents : std::vector<NodeId>()) {
    if (id) visit(module.backward->graph, id, CheckFits);
  }
  CheckGuards(module, sizes);
}

}  // namespace graphopt
