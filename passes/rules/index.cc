#include "passes/rules/index.h"

#include <algorithm>

#include "passes/rules/graph_terms.h"

namespace graphopt::rules {
namespace {

constexpr int kMaxSteps = 6;
constexpr size_t kMaxAlternatives = 64;

// The step whose forms say how this one appears.
StepId OwnerOf(const Rule& rule, StepId id) {
  while (rule[id].kind == Step::Kind::kList || rule[id].yield == Step::Yield::kOneResult) {
    const Ref* inner = rule[id].syntax.args.front().get_if<Ref>();
    if (inner == nullptr) break;
    id = inner->index;
  }
  return id;
}

// How much the best path through a form tells.
int Worth(const Rule& rule, const Form& form, int depth) {
  if (depth == 0) return 0;
  if (form.op == nullptr) {
    const std::vector<Form>& forms = rule[OwnerOf(rule, form.step)].forms;
    return forms.empty() ? 0 : Worth(rule, forms.front(), depth - 1);
  }
  int best = 0;
  for (const Form& operand : form.operands) best = std::max(best, Worth(rule, operand, depth - 1));
  return best + (form.constant ? 3 : 1);
}

}  // namespace

void Index::Add(const Rule& rule, uint32_t number) {
  for (uint32_t result = 0; result < rule.pattern.results.size(); ++result)
    AddStep(branches_.front(), rule.pattern.results[result], {rule, {number, result}});
}

void Index::AddStep(Branch& branch, StepId id, Path path) {
  const std::vector<Form>& forms = path.rule[OwnerOf(path.rule, id)].forms;
  const bool is_long = ++path.steps > kMaxSteps || path.alternatives > kMaxAlternatives;
  if (forms.empty() || is_long) return branch.entries.push_back(path.entry);
  path.alternatives *= forms.size();
  for (const Form& form : forms) AddForm(branch, form, path);
}

void Index::AddForm(Branch& branch, const Form& form, Path path) {
  if (form.op == nullptr) return AddStep(branch, form.step, path);
  const auto follow = [&](auto& edges, auto key) {
    Branch*& next = edges[key];
    return next != nullptr ? next : next = &branches_.emplace_back();
  };
  Branch* here = follow(branch.by_operand, form.op);
  if (form.constant) here = follow(here->by_constant, *form.constant);
  if (form.operands.empty()) return here->entries.push_back(path.entry);
  const auto worth = [&](const Form& operand) {
    return Worth(path.rule, operand, 2 * (kMaxSteps - path.steps));
  };
  AddForm(*here, *std::ranges::max_element(form.operands, {}, worth), path);
}

void Index::Find(const Graph& graph, NodeId node, std::vector<Entry>& found) const {
  found.clear();
  const Branch& root = branches_.front();
  if (graph.num_results(node) == 0) return;
  if (!root.entries.empty() && IsTransparent(graph, node)) found = root.entries;
  VisitValue(root, graph, graph.result(node), found);
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
}

void Index::VisitValue(const Branch& branch, const Graph& graph, ValueId value,
                       std::vector<Entry>& found) const {
  for (const ValueId source : SourcesOf(graph, value)) {
    const NodeId node = graph.producer(source);
    if (graph[node].call == nullptr) return;
    const auto next = branch.by_operand.find(graph[node].call->op);
    if (next != branch.by_operand.end()) VisitNode(*next->second, graph, node, found);
  }
}

void Index::VisitNode(const Branch& branch, const Graph& graph, NodeId node,
                      std::vector<Entry>& found) const {
  found.insert(found.end(), branch.entries.begin(), branch.entries.end());
  for (size_t i = 0; !branch.by_constant.empty() && i < graph[node].call->args.size(); ++i) {
    const Arg& arg = graph[node].call->args[i];
    if (!IsNumber(arg)) continue;
    const auto next = branch.by_constant.find(static_cast<float>(ToNumber(arg)));
    if (next != branch.by_constant.end()) VisitNode(*next->second, graph, node, found);
  }
  if (branch.by_operand.empty()) return;
  for (const ValueId operand : graph.operands(node)) VisitValue(branch, graph, operand, found);
}

}  // namespace graphopt::rules
