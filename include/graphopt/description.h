// A program as plain data, for a host to fill in or to read. The fields are those of
// docs/format.md.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace graphopt {

struct Argument {
  enum class Kind : uint8_t {
    kNone,
    kEllipsis,
    kBool,  // These two are in `integer`.
    kInt,
    kFloat,   // In `number`.
    kString,  // These are in `text`.
    kNode,
    kSize,  // An expression, such as "2*n".
    kDType,
    kDevice,
    kLayout,
    kMemoryFormat,
    kList,  // These are in `items`.
    kTuple,
    kSlice,
    kDict,  // Keys and values alternate.
    kComplex,
  };

  Argument() = default;
  template <std::integral Int>
  Argument(Int value)
      : kind(std::same_as<Int, bool> ? Kind::kBool : Kind::kInt),
        integer(static_cast<int64_t>(value)) {}
  Argument(std::floating_point auto value) : kind(Kind::kFloat), number(value) {}
  Argument(Kind of, std::string value) : kind(of), text(std::move(value)) {}
  static Argument Node(std::string name) { return {Kind::kNode, std::move(name)}; }
  static Argument Size(std::string expression) { return {Kind::kSize, std::move(expression)}; }
  static Argument List(std::vector<Argument> items, Kind kind = Kind::kList) {
    Argument list(kind, "");
    list.items = std::move(items);
    return list;
  }

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  double number = 0;
  std::string text{};
  std::vector<Argument> items{};
};

struct ValueType {
  enum class Kind : uint8_t { kUnknown, kNone, kTensor, kInt, kFloat, kBool };

  Kind kind = Kind::kTensor;
  std::string dtype = "float32";
  std::vector<Argument> shape{};    // Integers, and size expressions.
  std::vector<Argument> strides{};  // These three are inferred, or take their defaults, if empty.
  std::string device{};
  std::optional<bool> requires_grad{};
  Argument value{};  // Of an int, if it is known.
};

struct SourceLine {
  std::string file{};
  int64_t line = 0;
  std::string code{};
  std::string module{};
};

// What a call does besides reading its operands and returning fresh results.
struct EffectsDescription {
  std::vector<std::string> writes{};   // The operands that it changes in place.
  std::vector<std::string> aliases{};  // The operands whose storage its results may share.
  bool random = false;
  bool ordered = false;
};

struct NodeDescription {
  std::string name{};
  std::string op = "call_function";  // Or another of FX's, such as "placeholder" and "output".
  std::string target{};
  std::vector<Argument> args{};
  std::vector<std::pair<std::string, Argument>> kwargs{};
  std::vector<ValueType> types{};  // Only a placeholder needs one.
  bool returns_tuple = false;      // Its results are then picked with "operator.getitem".
  std::optional<std::vector<Argument>> value{};  // Of a constant.
  bool grad = true;
  std::string autocast{};
  std::string alias_group{};
  std::string role = "input";
  SourceLine location{};

  // Provenance, which is only for reading: the nodes of the program as it was built or loaded that
  // this one descends from, and the last rewrite on the way, as "pass:rule".
  std::vector<std::string> sources{};
  std::string made_by{};

  // Of a pack of weights: the inputs whose elements it holds, one after another.
  std::vector<std::string> members{};

  std::optional<EffectsDescription> effects{};  // As declared, for an op that graphopt lacks.
  // Only for reading: the effects that passes go by. A barrier, which may do anything, has none.
  std::optional<EffectsDescription> known_effects{};
  std::string meta{};  // JSON, or empty.
};

// A "get_attr" names it by its target.
struct SubgraphDescription {
  std::string name{};
  std::vector<NodeDescription> nodes{};
  std::vector<SubgraphDescription> subgraphs{};
};

struct SymbolDescription {
  std::string name{};
  int64_t min = 0;
  std::optional<int64_t> max{}, example{};
};

struct ProgramDescription {
  std::vector<NodeDescription> nodes{};  // In order, ending with the output.
  std::string stage = "pre_grad";
  std::vector<SymbolDescription> symbols{};

  // Of a training program, whose `nodes` are the forward: the forward's and the backward's name for
  // each saved value, and for each result the placeholder of its gradient, or an empty name.
  std::vector<NodeDescription> backward{};
  std::vector<std::pair<std::string, std::string>> saved{};
  std::vector<std::string> tangents{};

  std::vector<SubgraphDescription> subgraphs{}, backward_subgraphs{};
  std::string numerics = "bit_exact";
  std::string meta{};  // JSON, or empty.
};

}  // namespace graphopt
