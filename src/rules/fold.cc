#include "rules/fold.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "ops/op_table.h"
#include "rules/rule.h"

namespace graphopt::rules {
namespace {

constexpr std::string_view kOperator = "operator.";
constexpr size_t kMaxJoinedItems = 1024;

bool IsScalar(const Arg& arg) { return arg.is<Size>() || arg.is<Float>() || arg.is<bool>(); }

bool Decide(Truth truth, const Arg& a, const Arg& b) {
  if (truth == Truth::kUnknown)
    GiveUp("it is not known how {} and {} compare", ToString(a), ToString(b));
  return truth == Truth::kYes;
}

bool AreEqual(const Arg& a, const Arg& b) {
  if (a.is<Size>() && b.is<Size>()) return Decide(ProveEqual(a.get<Size>(), b.get<Size>()), a, b);
  if (IsScalar(a) && IsScalar(b)) return ToNumber(a) == ToNumber(b);
  if (a.is_sequence() && b.is_sequence()) return std::ranges::equal(a.items(), b.items(), AreEqual);
  return a == b;
}

bool IsBelow(const Arg& a, const Arg& b, bool or_equal) {
  if (a.is<Size>() && b.is<Size>())
    return Decide(ProveLessEqual(a.get<Size>() + (or_equal ? 0 : 1), b.get<Size>()), a, b);
  return or_equal ? ToNumber(a) <= ToNumber(b) : ToNumber(a) < ToNumber(b);
}

Arg Real(double value) {
  if (std::isnan(value)) GiveUp("the result is not a number");
  return value;
}

std::optional<Arg> Arithmetic(std::string_view name, const Arg& a, const Arg& b) {
  if ((name == "truediv" || name == "floordiv" || name == "mod") && AreEqual(b, 0))
    GiveUp("it divides by zero");
  if (a.is<Size>() && b.is<Size>()) {
    const Size &left = a.get<Size>(), &right = b.get<Size>();
    if (name == "add") return left + right;
    if (name == "sub") return left - right;
    if (name == "mul") return left * right;
    if (name == "floordiv") return FloorDiv(left, right);
    if (name == "mod") return Mod(left, right);
    if (name == "pow" && right.constant() >= 0 && right.constant() < 64)
      return Product(Shape(right.constant(), left));
  }
  const double x = ToNumber(a), y = ToNumber(b);
  if (name == "add") return Real(x + y);
  if (name == "sub") return Real(x - y);
  if (name == "mul") return Real(x * y);
  if (name == "truediv") return Real(x / y);
  if (name == "floordiv") return Real(std::floor(x / y));
  if (name == "mod") return Real(x - y * std::floor(x / y));
  if (name == "pow") return Real(std::pow(x, y));
  return std::nullopt;
}

Arg Subscript(const Args& items, const Arg& key) {
  const int64_t count = std::ssize(items);
  const auto position = [&](const Arg& index) {
    if (!index.is<Size>()) Fail("a list's index must be an integer, not {}", ToString(index));
    const int64_t at = index.get<Size>().constant();
    return at < 0 ? at + count : at;
  };
  if (!key.is(Compound::Kind::kSlice)) {
    const int64_t at = position(key);
    if (at < 0 || at >= count) Fail("index {} is out of range for {} items", ToString(key), count);
    return items[at];
  }
  const Args& bounds = key.items();
  if (!bounds[2].is_none()) Fail("a slice of a list takes no step");
  const auto bound = [&](const Arg& index, int64_t otherwise) {
    return index.is_none() ? otherwise : std::clamp<int64_t>(position(index), 0, count);
  };
  const int64_t start = bound(bounds[0], 0), stop = std::max(start, bound(bounds[1], count));
  return Arg::List(absl::MakeSpan(items).subspan(start, stop - start));
}

std::optional<Arg> Binary(std::string_view name, const Arg& a, const Arg& b) {
  if (name == "getitem" && a.is_sequence()) return Subscript(a.items(), b);
  if (name == "add" && a.is_sequence() && b.is_sequence()) {
    Args items = a.items();
    items.insert(items.end(), b.items().begin(), b.items().end());
    if (items.size() > kMaxJoinedItems) GiveUp("the list has over {} items", kMaxJoinedItems);
    return Arg::List(items);
  }
  if (HasTensors(a) || HasTensors(b)) return std::nullopt;
  if (name == "eq" || name == "ne") return AreEqual(a, b) == (name == "eq");
  if (!IsScalar(a) || !IsScalar(b)) return std::nullopt;
  if (name == "lt" || name == "le") return IsBelow(a, b, name == "le");
  if (name == "gt" || name == "ge") return IsBelow(b, a, name == "ge");
  return Arithmetic(name, a, b);
}

std::optional<Arg> Attribute(const Arg& owner, std::string_view name, const Scope* scope) {
  if (owner.is_sequence() && (name == "values" || name == "indices"))
    return Subscript(owner.items(), name == "values" ? 0 : 1);
  if (!owner.is<Ref>()) return std::nullopt;
  const Type& type = scope->tensor(owner);
  if (name == "shape" || name == "size") return Arg::List(type.shape);
  if (name == "ndim" || name == "dim") return type.rank();
  if (name == "numel") return type.numel();
  if (name == "dtype") return type.dtype;
  if (name == "device") return Named{Named::Kind::kDevice, type.device};
  return std::nullopt;
}

}  // namespace

bool MayFold(const Syntax& syntax) {
  constexpr auto kTargets =
      std::to_array<std::string_view>({"builtins.getattr", "builtins.len", "math.sqrt", "math.log",
                                       "math.exp", ".size", ".dim", ".numel"});
  const std::string target = CanonicalTarget(syntax.kind, syntax.target);
  return target.starts_with(kOperator) || std::ranges::count(kTargets, target) > 0;
}

std::optional<Arg> Fold(const Syntax& syntax, const Scope* scope) {
  if (syntax.args.empty() || !MayFold(syntax)) return std::nullopt;
  const std::string target = CanonicalTarget(syntax.kind, syntax.target);
  const Arg& first = syntax.args.front();
  const Arg* second = syntax.args.size() > 1  ? &syntax.args[1]
                      : syntax.kwargs.empty() ? nullptr
                                              : &syntax.kwargs.front().second;
  if (syntax.args.size() + syntax.kwargs.size() > 2) return std::nullopt;
  if (second == nullptr) {
    if (target.starts_with('.')) return Attribute(first, target.substr(1), scope);
    if (target == "builtins.len" && first.is_sequence()) return first.items().size();
    if (!IsScalar(first)) return std::nullopt;
    if (target == "operator.neg") return Arithmetic("mul", first, -1);
    if (target == "math.sqrt") return Real(std::sqrt(ToNumber(first)));
    if (target == "math.log") return Real(std::log(ToNumber(first)));
    if (target == "math.exp") return Real(std::exp(ToNumber(first)));
    return std::nullopt;
  }
  if (target.starts_with(kOperator)) return Binary(target.substr(kOperator.size()), first, *second);
  if (target == ".size" && first.is<Ref>())
    return Subscript(Attribute(first, "shape", scope)->items(), *second);
  if (target == "builtins.getattr" && second->is<std::string>())
    return Attribute(first, second->get<std::string>(), scope);
  return std::nullopt;
}

}  // namespace graphopt::rules
