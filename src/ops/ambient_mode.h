// Follows the calls that switch grad mode and autocast, for files that spell those as Dynamo does.
#pragma once

#include <optional>
#include <vector>

#include "ir/call.h"

namespace graphopt {

class AmbientMode {
 public:
  Mode Apply(Mode stated) const;
  void Follow(const Syntax& syntax);

 private:
  bool grad_ = true;
  std::vector<std::optional<DType>> autocast_;
};

}  // namespace graphopt
