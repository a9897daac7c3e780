#include "ops/entries/attention_kernels.h"

#include <algorithm>
#include <cmath>

#include "ops/entries/attention.h"
#include "ops/entries/common/lanes.h"
#include "ops/entries/common/matmuls.h"
#include "ops/entries/common/optional_tensors.h"

namespace graphopt {
namespace {

Shape WithLast(Shape shape, const Size& last) {
  shape.back() = last;
  return shape;
}

// The operands as rows, and which of them meet. Query rows are numbered across all heads.
class Attention {
 public:
  explicit Attention(const Evaluation& call)
      : queries(Rows(call.data("query"))),
        keys(Rows(call.data("key"))),
        values(Rows(call.data("value"))),
        is_causal_(call.flag("is_causal")) {
    const Dims query = call.data("query").shape, key = call.data("key").shape;
    const auto batch = [](const Dims& shape) {
      return Dims(shape.begin(), shape.end() - std::min<ptrdiff_t>(std::ssize(shape), 3));
    };
    if (query.size() != key.size() || batch(query) != batch(key) || keys.size() != values.size() ||
        ToDims(AttentionShape(call)).size() != query.size() ||
        (query.size() > 2 && query.end()[-3] < key.end()[-3])) {
      GiveUp("the evaluator does not broadcast attention's operands");
    }
    length_ = query.end()[-2];
    span = key.end()[-2];
    group_ = query.size() > 2 ? query.end()[-3] / std::max<int64_t>(key.end()[-3], 1) : 1;
    scale = call.has("scale") ? call.number("scale") : 1 / std::sqrt(query.back());
    if (!call.has("attn_mask")) return;
    const Tensor mask = call.data("attn_mask");
    masks_ = Rows(mask.BroadcastTo(ToDims(WithLast(call.tensor("query").shape, span))));
    for (Elements& row : masks_) {
      for (double& x : row) x = mask.dtype != DType::kBool ? x : x != 0 ? 0 : kMaskedScore;
    }
  }

  static std::vector<int> LastAxis(const Tensor& tensor) {
    return {static_cast<int>(tensor.shape.size()) - 1};
  }
  static Lanes Rows(const Tensor& tensor) { return ReadLanes(tensor, LastAxis(tensor)); }

  // The first of the `span` rows of keys and values that a query row attends to.
  size_t FirstKey(size_t row) const { return row / length_ / group_ * span; }

  Elements Scores(size_t row) const {
    Elements scores(span, kMaskedScore);
    const size_t visible = is_causal_ ? std::min(span, row % length_ + 1) : span;
    for (size_t j = 0; j < visible; ++j) {
      scores[j] = Dot(queries[row], keys[FirstKey(row) + j]) * scale;
      if (!masks_.empty()) scores[j] += masks_[row][j];
    }
    return scores;
  }

  const Lanes queries, keys, values;
  size_t span;
  double scale;

 private:
  bool is_causal_;
  size_t length_, group_;
  Lanes masks_;
};

void AddScaled(Elements& sum, double factor, const Elements& term) {
  for (size_t i = 0; i < sum.size(); ++i) sum[i] += factor * term.at(i);
}

}  // namespace

void AttentionKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Attention attention(call);
  const double p = call.number("dropout_p");
  const auto count = static_cast<int64_t>(attention.queries.size() * attention.span);
  const Elements kept = p > 0 ? call.machine().DrawDropoutMask(count, p) : Elements(count, 1);
  Lanes outputs = Attention::Rows(results[0]);
  Elements totals(outputs.size());
  for (size_t row = 0; row < outputs.size(); ++row) {
    Elements scores = attention.Scores(row);
    // A row that is masked out altogether gives zeros.
    if (std::ranges::count(scores, kMaskedScore) == std::ssize(scores)) continue;
    totals[row] = LogSumExp(scores);
    Softmax(scores);
    for (size_t j = 0; j < attention.span; ++j) {
      if (kept[row * attention.span + j] == 0) continue;
      AddScaled(outputs[row], scores[j] / (1 - p), attention.values[attention.FirstKey(row) + j]);
    }
  }
  WriteLanes(results[0], Attention::LastAxis(results[0]), outputs);
  if (results.size() > 1) results[1].Write(totals);
}

void AttentionBackwardKernel(const Evaluation& call, absl::Span<Tensor> results) {
  const Attention attention(call);
  const Lanes grads = Attention::Rows(call.data("grad_out"));
  const Lanes outputs = Attention::Rows(call.data("out"));
  const Elements totals = call.data("logsumexp").Read();
  Lanes query_grads = Attention::Rows(results[0]), key_grads = Attention::Rows(results[1]);
  Lanes value_grads = Attention::Rows(results[2]);
  Elements mask_grads;
  for (size_t row = 0; row < query_grads.size(); ++row) {
    const Elements scores = attention.Scores(row);
    const double expected = Dot(grads.at(row), outputs.at(row));
    for (size_t j = 0, key = attention.FirstKey(row); j < attention.span; ++j, ++key) {
      const double weight = std::exp(scores[j] - totals.at(row));
      mask_grads.push_back(weight * (Dot(grads[row], attention.values[key]) - expected));
      const double score_grad = mask_grads.back() * attention.scale;
      AddScaled(value_grads[key], weight, grads[row]);
      AddScaled(query_grads[row], score_grad, attention.keys[key]);
      AddScaled(key_grads[key], score_grad, attention.queries[row]);
    }
  }
  WriteLanes(results[0], {3}, query_grads);
  WriteLanes(results[1], {3}, key_grads);
  WriteLanes(results[2], {3}, value_grads);
  if (results.size() > 3) WriteIfWanted(results[3], mask_grads);
}

}  // namespace graphopt
