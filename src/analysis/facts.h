// One graph's analyses, each computed when it is first asked for.
#pragma once

#include <optional>

#include "analysis/constants.h"
#include "analysis/gradient_paths.h"
#include "analysis/storage.h"
#include "analysis/verify.h"
#include "analysis/visible_strides.h"

namespace graphopt {

class Facts {
 public:
  Facts(const Graph& graph, bool is_subgraph) : graph_(graph), is_subgraph_(is_subgraph) {}
  Facts(const Facts&) = delete;
  Facts& operator=(const Facts&) = delete;

  Storage& storage() { return storage_ ? *storage_ : storage_.emplace(graph_, is_subgraph_); }
  VisibleStrides& visible_strides() {
    return visible_strides_ ? *visible_strides_ : visible_strides_.emplace(graph_, storage());
  }
  GradientPaths& gradient_paths() {
    return gradient_paths_ ? *gradient_paths_ : gradient_paths_.emplace(graph_);
  }
  Constants& constants() {
    return constants_ ? *constants_ : constants_.emplace(graph_, storage());
  }
  const InputSymbols& input_symbols() {
    return input_symbols_ ? *input_symbols_ : input_symbols_.emplace(graph_);
  }

  // Updates keep the facts sound, but only ever make them more careful. Starting afresh after a
  // pass that changed the graph makes them sharp again.
  void Clear() {
    visible_strides_.reset();
    constants_.reset();
    storage_.reset();
    gradient_paths_.reset();
    input_symbols_.reset();
  }

  void OnStage(NodeId node) {
    if (storage_) storage_->OnInsert(node);
    if (constants_) constants_->OnInsert(node);
  }
  void OnReplace(ValueId old_value, ValueId new_value) {
    if (storage_) storage_->OnReplace(old_value, new_value);
    if (visible_strides_) visible_strides_->OnReplace(old_value, new_value);
    if (gradient_paths_) gradient_paths_->OnReplace(old_value, new_value);
  }
  // For each new node from last to first, after the replacements.
  void OnCommit(NodeId node) {
    if (visible_strides_) visible_strides_->OnInsert(node);
    if (gradient_paths_) gradient_paths_->OnInsert(node);
  }

 private:
  const Graph& graph_;
  bool is_subgraph_;
  std::optional<Storage> storage_;
  std::optional<VisibleStrides> visible_strides_;
  std::optional<GradientPaths> gradient_paths_;
  std::optional<Constants> constants_;
  std::optional<InputSymbols> input_symbols_;
};

}  // namespace graphopt
