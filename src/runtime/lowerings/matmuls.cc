// Every matmul is a sum of products over labelled axes, as in einsum, and so are its gradients.
#include <algorithm>
#include <string>

#include "runtime/lowerings/lowering.h"

namespace graphopt::tiles {
namespace {

struct Labelled {
  Arg tensor;
  std::string labels;
};

// The view with an axis for each of `all`.
View Spread(const View& view, std::string_view labels, std::string_view all) {
  View spread{view.buffer, view.offset, Extents(all.size(), 1), Extents(all.size(), 0)};
  for (int axis = 0; axis < view.rank(); ++axis) {
    spread.extents[all.find(labels[axis])] = view.extents[axis];
    spread.strides[all.find(labels[axis])] = view.strides[axis];
  }
  return spread;
}

// Eager PyTorch folds a batch by copying it where it must, and then saves only the copy.
View ReadAgain(TileBuilder& builder, const Arg& tensor) {
  const View& view = builder.ViewOf(tensor);
  const bool may_be_copied = view.rank() > 2 && !view.is_dense() && !builder.steps.IsShared(view);
  return may_be_copied ? view : builder.Read(tensor);
}

Views Contract(const Site& s, const Labelled& a, const Labelled& b, const std::string& labels,
               const Arg& bias = {}) {
  TileBuilder& builder = s.builder;
  std::string all = labels;
  for (const char label : a.labels) {
    if (all.find(label) == std::string::npos) all += label;
  }
  const std::optional<int> row_axis = RowAxis(s.results[0]);
  for (const Labelled* operand : {&a, &b}) {
    const std::optional<int> own = RowAxis(builder.tensor(operand->tensor));
    if (own && operand->labels[*own] != labels[*row_axis]) GiveUp("it mixes the rows");
  }
  const View result = s.steps.NewTile(s.extents());
  const View addend = bias.is_none()
                          ? Steps::Zero()
                          : Spread(builder.ViewOf(bias).BroadcastTo(result.extents), labels, all);
  s.steps.SumProducts({Spread(result, labels, all)},
                      Spread(builder.ViewOf(a.tensor), a.labels, all),
                      Spread(builder.ViewOf(b.tensor), b.labels, all), addend);

  builder.OnGradient(result, [=, &builder](const View& gradient) {
    builder.AddGradient(bias, gradient);
    for (const auto& [own, other] : {std::pair(&b, &a), {&a, &b}}) {
      if (!builder.TakesGradient(own->tensor)) continue;
      const auto [view, adds] = builder.GradientOf(builder.ViewOf(own->tensor));
      builder.steps.SumProducts({Spread(view, own->labels, all), adds},
                                Spread(gradient, labels, all),
                                Spread(ReadAgain(builder, other->tensor), other->labels, all));
    }
  });
  return {result};
}

// Those of the last `count` axes of a batch.
std::string BatchLabels(int count) {
  constexpr std::string_view kLabels = "ABCDEFGHIJKL";
  if (count > std::ssize(kLabels)) GiveUp("it has too many axes");
  return std::string(kLabels.substr(kLabels.size() - std::max(count, 0)));
}

Views Matmul(const Site& s) {
  const MatmulForm& form = *s.op().matmul;
  const int left = s.tensor(form.left).rank(), right = s.tensor(form.right).rank();
  const std::string m = left > 1 ? "m" : "", n = right > 1 ? "n" : "";
  return Contract(
      s, {s[form.left], BatchLabels(left - 2) + m + "k"},
      {s[form.right], form.transposes_right ? n + "k" : BatchLabels(right - 2) + "k" + n},
      BatchLabels(std::max(left, right) - 2) + m + n, s.has("bias") ? s["bias"] : Arg());
}

Views Einsum(const Site& s) {
  std::string equation(s.text("equation"));
  std::erase(equation, ' ');
  const size_t comma = equation.find(','), arrow = equation.find("->");
  const Args& tensors = s["tensors"].items();
  if (tensors.size() != 2 || arrow == std::string::npos || equation.find('.') != std::string::npos)
    GiveUp("the runtime takes an einsum of two operands, with `->` and without `...`");
  const Labelled a{tensors[0], equation.substr(0, comma)};
  const Labelled b{tensors[1], equation.substr(comma + 1, arrow - comma - 1)};
  const std::string labels = equation.substr(arrow + 2);
  for (const char label : a.labels + b.labels) {
    if (std::ranges::count(a.labels, label) > 1 || std::ranges::count(b.labels, label) > 1 ||
        std::ranges::count(equation, label) == 1)
      GiveUp("it takes a diagonal, or sums one operand alone");
  }
  return Contract(s, a, b, labels);
}

}  // namespace

void AddMatmulLowerings(Lowerings& lowerings) {
  for (const char* name : {"linear", "matmul", "mm", "bmm"}) lowerings[name] = {Matmul};
  lowerings["einsum"] = {Einsum};
}

}  // namespace graphopt::tiles
