// A module as people read it: one flat list of the nodes of all its graphs.
#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "ir/module.h"

namespace graphopt {

struct Item {
  // A pick is the `getitem` of one result. An unknown call is one that the op table lacks.
  enum class Kind : uint8_t { kInput, kWeight, kCall, kUnknownCall, kPick, kOutput };
  static constexpr std::array<std::string_view, 6> kKindNames = {
      "input", "weight", "call", "unknown_call", "pick", "output"};
  // What most of a call's time goes to.
  enum class Bound : uint8_t { kOverhead, kMemory, kArithmetic };
  static constexpr std::array<std::string_view, 3> kBoundNames = {"overhead", "memory",
                                                                  "arithmetic"};

  std::string graph;  // "graph", "forward" or "backward", then a "/name" for each subgraph.
  std::string name;
  Kind kind;
  std::string op, type;
  std::string text;                // As in the text form, without the type.
  std::vector<uint32_t> operands;  // Earlier items.
  OriginId origin;
  // A node without a line, such as a weight, borrows that of its first user, or of an operand.
  LocationId location;
  bool borrows_location = false;
  std::string target;  // Of a weight, if it is known: its name in the model.
  double seconds = 0;  // Of a call, if it was priced.
  Bound bound = Bound::kOverhead;

  bool is_call() const { return kind == Kind::kCall || kind == Kind::kUnknownCall; }
};

using Listing = std::vector<Item>;

Listing ListNodes(const Module& module, const Backend* pricer = nullptr);

}  // namespace graphopt
