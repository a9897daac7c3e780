// What a graph's `meta` says, under "weights", of the model's state: docs/weights.md.
#pragma once

#include <optional>

#include "formats/json_text.h"
#include "formats/stored_tensor.h"
#include "ir/module.h"

namespace graphopt {

class WeightNotes {
 public:
  explicit WeightNotes(const Module& module);
  WeightNotes(const WeightNotes&) = delete;
  WeightNotes& operator=(const WeightNotes&) = delete;

  // Every name of the weight, `key` first.
  std::vector<std::string> NamesOf(const std::string& key) const;
  // The model's tensors that the graph does not read.
  const std::vector<std::string>& unused() const { return unused_; }
  // Whether the model itself skips a checkpoint's tensor of this name.
  bool Ignores(const std::string& name) const;
  // For a buffer that is no part of the model's state_dict.
  std::optional<StoredTensor> DefaultOf(std::string_view key, const Type& type) const;

 private:
  void Read(Json notes);

  JsonTape meta_;
  std::vector<std::vector<std::string>> ties_;
  std::map<std::string, size_t> tie_of_;
  std::vector<std::string> unused_, ignored_;
  std::map<std::string_view, Json> defaults_;
};

}  // namespace graphopt
