// A region's body: a graph whose one symbolic size is the number of rows, compiled for the runtime.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "ir/module.h"
#include "ops/invocation.h"
#include "runtime/execute.h"
#include "runtime/stash.h"

namespace graphopt::tiles {

using Flags = std::vector<bool>;  // One for each operand, or for each result.
using TensorViews = absl::Span<const TensorView>;

// Repeats a graph's calls on a builder, and returns its results.
Args Replay(const Graph& graph, Builder& builder, const Args& operands);

// What a tensor must be like.
struct Signature {
  explicit Signature(const Type& type);

  DType dtype;
  TensorView::Element element;
  View row;      // Dense, with an extent of one for the rows.
  int row_axis;  // Or -1.
};

// The backward for some operands, from the gradients of some results.
struct Adjoint {
  Schedule schedule;
  Flags is_reached, is_saved;  // By operand. Saved are those that autograd would save.
  Flags is_given, takes_gradient, is_result_saved;
  Flags is_read, is_read_as_saved;  // The operands that the schedule needs, in each role.
};

// A forward that leaves a stash.
struct Training {
  Stash stash;
  Schedule forward;
  std::shared_ptr<const Adjoint> whole;  // From the gradients of all the results.
};

// Threads may share it. A tensor that does not fit the body is Invalid.
class Body {
 public:
  // Undecided for a graph that the runtime cannot run.
  explicit Body(Module module);
  explicit Body(std::string_view text);

  const Module& module() const { return module_; }
  const std::vector<Type>& operands() const { return operands_; }
  const std::vector<Type>& results() const { return results_; }
  const Schedule& forward() const { return forward_; }
  const std::vector<Signature>& operand_signatures() const { return operand_signatures_; }

  const Training& Train(const Flags& is_wanted) const;
  // Without a stash, the backward computes the whole forward again.
  std::shared_ptr<const Adjoint> Differentiate(const Flags& is_wanted, const Flags& is_given,
                                               bool has_stash) const;

  int64_t CountRows(TensorViews operands) const;
  void Forward(TensorViews operands, TensorViews results, const Executor& executor) const {
    Forward(forward_, {operands, {}, results}, executor);
  }
  void Forward(const Schedule& schedule, const Tensors& tensors, const Executor& executor) const;
  // The operands may be float32 whatever their types, and only those that it reads need data.
  void Backward(const Adjoint& adjoint, const Tensors& tensors, int64_t rows,
                const Executor& executor) const;

 private:
  Module module_;
  std::vector<Type> operands_, results_;
  std::vector<Signature> operand_signatures_, result_signatures_;
  Schedule forward_;
  mutable std::mutex mutex_;
  mutable std::map<Flags, Training> trainings_;
  mutable std::map<std::tuple<Flags, Flags, bool>, std::shared_ptr<const Adjoint>> adjoints_;
};

// Those of the tensors that the runtime reads and writes.
std::optional<TensorView::Element> ElementOf(DType dtype);

}  // namespace graphopt::tiles
