// Finds the few rules that may match at a node, whatever the number of rules.
//
// It is a trie over one path down each pattern: ops, and the constants that they have.
#pragma once

#include <absl/container/flat_hash_map.h>

#include <deque>
#include <vector>

#include "ir/graph.h"
#include "rules/rule.h"

namespace graphopt::rules {

// A rule, and which of its results is the last in the graph.
struct Entry {
  uint32_t rule, result;
  auto operator<=>(const Entry&) const = default;
};

class Index {
 public:
  void Add(const Rule& rule, uint32_t number);
  // In the order of the rules.
  void Find(const Graph& graph, NodeId node, std::vector<Entry>& found) const;

 private:
  struct Branch {
    std::vector<Entry> entries;
    absl::flat_hash_map<const Op*, Branch*> by_operand;
    absl::flat_hash_map<float, Branch*> by_constant;
  };
  struct Path {
    const Rule& rule;
    Entry entry;
    int steps = 0;
    size_t alternatives = 1;  // The forms of its steps multiply.
  };

  void AddStep(Branch& branch, StepId id, Path path);
  void AddForm(Branch& branch, const Form& form, Path path);
  void VisitValue(const Branch& branch, const Graph& graph, ValueId value,
                  std::vector<Entry>& found) const;
  void VisitNode(const Branch& branch, const Graph& graph, NodeId node,
                 std::vector<Entry>& found) const;

  std::deque<Branch> branches_{1};  // The root's own entries are patterns of views and casts alone.
};

}  // namespace graphopt::rules
