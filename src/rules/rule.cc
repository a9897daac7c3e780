#include "rules/rule.h"

#include <fmt/ranges.h>

#include "formats/json_text.h"
#include "ir/error.h"

namespace graphopt::rules {

std::string Source::Place(size_t offset) const {
  return fmt::format("{}{}{}", name, name.empty() ? "" : ": ", DescribePlace(text, offset));
}

void Rule::Refuse(size_t at, std::string_view why) const {
  Fail("{}: rule '{}': {}", source->Place(at), name, why);
}

std::string ToString(const Arg& arg) {
  if (arg.is_none()) return "None";
  if (arg.is<bool>()) return arg.get<bool>() ? "True" : "False";
  if (arg.is<Size>()) return arg.get<Size>().ToString();
  if (arg.is<Float>()) return fmt::to_string(arg.get<Float>().value);
  if (arg.is<std::string>()) return Quote(arg.get<std::string>());
  if (arg.is<DType>()) return fmt::format("torch.{}", Name(arg.get<DType>()));
  if (arg.is<Named>()) return arg.is(Named::Kind::kEllipsis) ? "..." : arg.get<Named>().name;
  if (arg.is<Ref>()) return "_";
  std::vector<std::string> items;
  for (const Arg& item : arg.items()) items.push_back(ToString(item));
  return fmt::format("[{}]", fmt::join(items, ", "));
}

bool HasTensors(const Arg& arg) {
  bool has_tensors = false;
  arg.ForEachRef([&](Ref) { has_tensors = true; });
  return has_tensors;
}

bool IsNumber(const Arg& arg) {
  return arg.is<Float>() || (arg.is<Size>() && arg.get<Size>().is_constant());
}

}  // namespace graphopt::rules
