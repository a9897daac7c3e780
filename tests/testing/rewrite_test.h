// The installed fixture for passes, with a view of the insides.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "graphopt/testing.h"
#include "pipeline/pipeline.h"

namespace graphopt {

Module Parse(std::string_view text);
// The message with which `text`, in either form, is refused.
std::string ErrorOf(std::string_view text);
// The value with this name.
ValueId ValueNamed(const Graph& graph, std::string_view name);
// The short name of each call's op, or else its target.
std::vector<std::string> OpsOf(const Graph& graph);

class RewriteTest : public PassTest {
 protected:
  using PassTest::PassTest;

  // These call Rewrite.
  Module Optimize(std::string_view text);
  void ExpectOps(std::string_view before, const std::vector<std::string>& ops);
};

}  // namespace graphopt
