#include "eval/value.h"

namespace graphopt {

Value Value::Of(Arg literal) {
  Type type;
  if (literal.is<Size>()) type = Type::Int(literal.get<Size>());
  if (literal.is<Float>()) type.kind = Type::Kind::kFloat;
  if (literal.is<bool>()) type.kind = Type::Kind::kBool;
  if (literal.is_none()) type.kind = Type::Kind::kNone;
  return {.type = std::move(type), .literal = std::move(literal)};
}

Value Value::Unknown(std::string reason) {
  return {.gap = std::make_shared<Gap>(Gap{.reason = std::move(reason)})};
}

}  // namespace graphopt
