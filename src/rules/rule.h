// A rewrite rule as data: docs/rules.md.
//
// Its variables and the calls of its conditions, pattern and replacement are one list of steps. A
// step's arguments refer to earlier steps. It has no types: each use supplies its own.
#pragma once

#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <vector>

#include "ir/module.h"

namespace graphopt::rules {

using StepId = uint32_t;

struct Source {
  std::string name;  // A path, or empty.
  std::string text;

  // "fuse.rules: line 3, column 7"
  std::string Place(size_t offset) const;
  bool operator==(const Source&) const = default;
};

// What a variable stands for.
enum class Sort : uint8_t {
  kUnstated,
  kTensor,
  kNumber,
  kInteger,
  kAxis,  // Never negative, as in a normalized graph.
  kAxes,
  kSizes,
  kFlag,
  kDType,
};

// One item of a shape in a signature: `8`, `n`, `_`, `*batch` or `...`.
struct Extent {
  bool is_run = false;  // Of any number of axes.
  std::optional<int64_t> size;
  std::optional<StepId> symbol;
};

// One way in which a step may appear in a graph: a tree of ops over its operands, without the views
// and casts between them. It finds candidates, and proves nothing.
struct Form {
  const Op* op = nullptr;  // Null for a leaf.
  std::vector<Form> operands;
  std::optional<float> constant;  // A number that the call must have.
  StepId step = 0;                // Of a leaf.
  bool is_list = false;           // A leaf that stands for any number of operands.

  bool operator==(const Form&) const = default;
};

struct Step {
  enum class Kind : uint8_t {
    kVariable,
    kSymbol,  // A size, or a run of them, that a variable's shape names.
    kCall,
    kItem,  // Each item of the list that is its argument.
    kList,  // Its argument for all items, as a list.
  };
  // What a call of the pattern gives.
  enum class Yield : uint8_t { kLiteral, kOp, kOneResult };

  Kind kind = Kind::kCall;
  size_t offset = 0;
  std::string text;          // As it is written.
  bool is_repeated = false;  // It has a value for each item. A rule's lists have one length.

  Syntax syntax;  // Its Refs are steps.
  Yield yield = Yield::kLiteral;
  std::vector<Form> forms;

  Sort sort = Sort::kUnstated;
  std::vector<DType> dtypes;
  std::optional<std::vector<Extent>> shape;

  template <class Visit>
  void ForEachOperand(const Visit& visit) const {
    const auto each = [&](Ref ref) { visit(StepId{ref.index}); };
    for (const Arg& arg : syntax.args) arg.ForEachRef(each);
    for (const auto& [keyword, arg] : syntax.kwargs) arg.ForEachRef(each);
  }
};

// A run of steps, and what it returns.
struct Block {
  StepId begin = 0, end = 0;
  std::vector<StepId> results;

  auto steps() const { return std::views::iota(begin, end); }
};

struct Rule {
  std::shared_ptr<const Source> source;
  size_t offset = 0;
  std::string name;

  Numerics numerics = Numerics::kReassociating;
  bool is_trusted = false;  // It may fire where it cannot be evaluated.
  bool assumes_finite = false;
  bool asks_profit = false;

  std::vector<Step> steps;
  Block signature, conditions, pattern, replacement;  // The first returns the variables.
  std::vector<double> literals;                       // Numbers at which it may change behaviour.

  const Step& operator[](StepId id) const { return steps[id]; }
  // Throws Invalid, naming the place and the rule.
  [[noreturn]] void Refuse(size_t at, std::string_view why) const;
};

// As a rule spells it, with `_` for each tensor.
std::string ToString(const Arg& arg);
bool HasTensors(const Arg& arg);
// Whether it is a float, or an integer without symbols.
bool IsNumber(const Arg& arg);

}  // namespace graphopt::rules
