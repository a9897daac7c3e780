// einsum of one or two tensors. It lowers to the calls that eager PyTorch makes, whose order of
// axes shows in the result's strides. With more tensors that order depends on a path optimizer.
#include <algorithm>
#include <cctype>
#include <string>

#include "ops/entries/common/lanes.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// One character for each axis. The axes of an ellipsis get characters below all letters, which
// ascend to kLastUnnamed.
using Labels = std::string;
constexpr char kLastUnnamed = 'A' - 1;
constexpr std::string_view kEllipsis = "...";

bool Has(std::string_view labels, char label) { return labels.find(label) != Labels::npos; }

Labels Filter(Labels labels, const std::function<bool(char)>& keep) {
  std::erase_if(labels, std::not_fn(keep));
  return labels;
}

struct Term {
  Arg tensor;
  Labels labels;
};

Labels ParseLabels(std::string_view text, int unnamed) {
  Labels labels(text);
  const size_t ellipsis = labels.find(kEllipsis);
  if (ellipsis != Labels::npos) labels.erase(ellipsis, kEllipsis.size());
  if (!std::ranges::all_of(labels, [](unsigned char c) { return std::isalpha(c) != 0; })) {
    Fail("the subscripts '{}' are not letters with at most one ellipsis", text);
  }
  if (unnamed >= kLastUnnamed) GiveUp("the ellipsis covers too many axes");
  for (int back = 0; ellipsis != Labels::npos && back < unnamed; ++back) {
    labels.insert(ellipsis, 1, static_cast<char>(kLastUnnamed - back));
  }
  return labels;
}

class Contraction {
 public:
  Contraction(Builder& builder, const Invocation& call) : builder_(builder) {
    std::string equation(call.text("equation"));
    std::erase(equation, ' ');
    const size_t arrow = equation.find("->");
    ParseInputs(std::string_view(equation).substr(0, arrow), call["tensors"].items());

    Labels all;
    for (const Term& term : terms_) all += term.labels;
    std::ranges::sort(all);
    const Labels once = Filter(all, [&](char c) { return std::ranges::count(all, c) == 1; });
    all.erase(std::ranges::unique(all).begin(), all.end());
    const Labels unnamed = Filter(all, [](char c) { return c <= kLastUnnamed; });
    output_ = arrow == std::string::npos
                  ? Filter(all, [&](char c) { return Has(unnamed, c) || Has(once, c); })
                  : ParseLabels(equation.substr(arrow + 2), static_cast<int>(unnamed.size()));
    for (const char label : output_) {
      if (!Has(all, label) || std::ranges::count(output_, label) > 1) {
        Fail("the output's subscript '{}' is repeated, or in no input", label);
      }
    }
    summed_ = Filter(all, [&](char c) { return !Has(output_, c); });
  }

  Arg Emit() {
    if (terms_.size() == 1) return Arrange(SumOver(terms_[0], summed_), Singly(output_));
    Term a = terms_[0], b = terms_[1];
    a = SumOver(a, Filter(summed_, [&](char c) { return Spans(a, c) && !Spans(b, c); }));
    b = SumOver(b, Filter(summed_, [&](char c) { return Spans(b, c) && !Spans(a, c); }));
    const Labels depth = Filter(summed_, [&](char c) { return Spans(a, c); });
    if (depth.empty()) {
      const Arg product = builder_.Emit("mul.Tensor", {Align(a).tensor, Align(b).tensor});
      return Arrange({product, output_ + summed_}, Singly(output_));
    }
    const Labels batch = Filter(output_, [&](char c) { return Spans(a, c) && Spans(b, c); });
    Labels rows = Filter(output_, [&](char c) { return Spans(a, c) && !Spans(b, c); });
    const Labels order = output_ + summed_;
    Labels columns = Filter(order, [&](char c) { return !Spans(a, c); });
    // Where swapping the factors spares a transpose of the result, PyTorch swaps them.
    if (!rows.empty() && !columns.empty() &&
        order.find(columns.back()) < order.find(rows.front())) {
      std::swap(a, b);
      std::swap(rows, columns);
    }
    // The summed axes stay until the last view, which decides the strides of all axes of length
    // one.
    Term product = {.labels = batch + rows + depth + columns};
    Shape shape;
    for (const char c : product.labels)
      shape.push_back(Has(depth, c) ? 1 : SizeOf(Spans(a, c) ? a : b, c));
    product.tensor = builder_.Reshape(builder_.Emit("bmm", {Arrange(a, {batch, rows, depth}),
                                                            Arrange(b, {batch, depth, columns})}),
                                      shape);
    return Arrange(Align(product), Singly(output_));
  }

 private:
  void ParseInputs(std::string_view text, const Args& tensors) {
    if (std::ranges::count(text, ',') + 1 != std::ssize(tensors)) {
      Fail("the equation does not have {} inputs", tensors.size());
    }
    if (tensors.size() > 2) GiveUp("the order of the contractions is chosen at run time");
    for (const Arg& tensor : tensors) {
      const std::string_view subscripts = text.substr(0, text.find(','));
      text.remove_prefix(std::min(text.size(), subscripts.size() + 1));
      const Type& type = builder_.tensor(tensor);
      const int named = static_cast<int>(ParseLabels(subscripts, 0).size());
      const Term term = {tensor, ParseLabels(subscripts, type.rank() - named)};
      if (std::ssize(term.labels) != type.rank()) {
        Fail("the subscripts '{}' do not fit {}", subscripts, ToString(type.shape));
      }
      for (const char c : term.labels) {
        if (std::ranges::count(term.labels, c) > 1) GiveUp("it takes a diagonal");
        if (terms_.empty() || !Spans(terms_[0], c) || !Spans(term, c)) continue;
        const Size first = SizeOf(terms_[0], c), second = SizeOf(term, c);
        if (first == second) continue;
        if (!first.is_constant() || !second.is_constant()) GiveUp("a symbolic size may broadcast");
        Fail("the sizes {} and {} share a subscript", first, second);
      }
      terms_.push_back(term);
    }
  }

  // An axis that a term lacks is as good as one of length one.
  Size SizeOf(const Term& term, char label) const {
    if (!Has(term.labels, label)) return 1;
    return builder_.tensor(term.tensor).shape[term.labels.find(label)];
  }
  bool Spans(const Term& term, char label) const { return SizeOf(term, label) != 1; }

  // The term with an axis for each label of the output, and then for each that is summed.
  Term Align(Term term) {
    const Labels all = output_ + summed_;
    std::vector<int> order;
    for (const char label : all) {
      if (!Has(term.labels, label)) {
        term.tensor = builder_.Emit("unsqueeze", {term.tensor, term.labels.size()});
        term.labels += label;
      }
      order.push_back(static_cast<int>(term.labels.find(label)));
    }
    return {builder_.Permute(term.tensor, order), all};
  }

  Term SumOver(const Term& term, const Labels& labels) {
    if (labels.empty()) return term;
    const Term aligned = Align(term);
    std::vector<size_t> axes;
    for (const char label : labels) axes.push_back(aligned.labels.find(label));
    return {builder_.Emit("sum.dim_IntList", {aligned.tensor, Arg::List(axes), true}),
            aligned.labels};
  }

  static std::vector<Labels> Singly(const Labels& labels) {
    std::vector<Labels> groups;
    for (const char label : labels) groups.emplace_back(1, label);
    return groups;
  }

  // The term with one axis for each group of labels. Those in no group must have length one.
  Arg Arrange(const Term& term, const std::vector<Labels>& groups) {
    Labels wanted;
    Shape shape;
    for (const Labels& group : groups) {
      wanted += group;
      shape.push_back(1);
      for (const char label : group) shape.back() *= SizeOf(term, label);
    }
    std::vector<int> order = AxisRange(0, static_cast<int>(term.labels.size()));
    std::ranges::stable_sort(order, {}, [&](int axis) { return wanted.find(term.labels[axis]); });
    return builder_.Reshape(builder_.Permute(term.tensor, order), shape);
  }

  Builder& builder_;
  std::vector<Term> terms_;
  Labels output_, summed_;
};

// The siblings get a subscript of their own, which a shared operand goes without.
Arg BatchEinsum(Builder& builder, const Siblings& siblings) {
  std::string_view text = siblings.text("equation");
  if (text.find("->") == std::string_view::npos) GiveUp("its output is implicit");
  char label = 'A';
  while (Has(text, label)) ++label;
  if (label > 'Z') GiveUp("no subscript is free");
  const Args lists = siblings.Each("tensors");
  Args operands = lists.front().items();
  std::string equation;
  for (size_t i = 0; i < operands.size(); ++i) {
    Args each;
    for (const Arg& list : lists) each.push_back(list.items()[i]);
    if (std::ranges::count(each, each.front()) < std::ssize(each)) {
      operands[i] = siblings.Stack(each, 0);
      equation += label;
    }
    const size_t end = text.find_first_of(",>") + 1;
    equation += text.substr(0, end);
    text.remove_prefix(end);
  }
  equation.append(1, label).append(text);
  return builder.Emit("einsum", {equation, Arg::List(operands)});
}

}  // namespace

void AddEinsumOps(OpTable& table) {
  table.Add("aten.einsum(str equation, Tensor[] tensors, *, int[]? path=None) -> Tensor")
      .LoweredAs([](Builder& builder, const Invocation& call) {
        return Contraction(builder, call).Emit();
      })
      .WithEffects([](const Invocation& call, Effects& effects) {
        const Args& tensors = call["tensors"].items();
        // Without a product the result may be a view.
        if (tensors.size() == 1) effects.aliases.push_back(tensors.front().get<Ref>().index);
      })
      .Batched(Family::kMatmul, BatchEinsum)
      .Is(Trait::kAccumulates)
      .Strides(StrideUse::kPropagated)
      .UnderAutocast(Autocast::kLowerOnGpu)
      .ToleratesRounding({"tensors"});
}

}  // namespace graphopt
