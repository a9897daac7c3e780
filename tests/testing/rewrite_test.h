// The fixture for tests of passes. Graphs are written in the text form.
#pragma once

#include <gmock/gmock.h>

#include <string>
#include <string_view>
#include <vector>

#include "pass/pipeline.h"

namespace graphopt {

Module Parse(std::string_view text);
// The message with which `text`, in either form, is refused.
std::string ErrorOf(std::string_view text);
// The value with this name.
ValueId ValueNamed(const Graph& graph, std::string_view name);
// The short name of each call's op, or else its target.
std::vector<std::string> OpsOf(const Graph& graph);

class RewriteTest : public testing::Test {
 protected:
  // Unless a test sets `profit`, every legal rewrite applies.
  explicit RewriteTest(const std::string& passes)
      : assignments_{{"passes", passes}, {"profit", "always"}, {"verify_each", "true"}} {}

  void Set(const std::string& key, const std::string& value) {
    assignments_.emplace_back(key, value);
  }

  // Optimizes, and expects that the evaluator finds both graphs equal, that every node has an
  // origin, that the result can be saved and loaded, and that a second run changes nothing.
  Module Optimize(std::string_view text);
  const std::deque<Remark>& remarks() const { return result_.remarks; }
  // For graphs with unknown ops, which the evaluator cannot run.
  void AllowUnchecked() { allows_unchecked_ = true; }

  // Each of these calls Optimize. Graphs are compared up to names, in their normal form.
  void ExpectRewrite(std::string_view before, std::string_view after);
  void ExpectOps(std::string_view before, const std::vector<std::string>& ops);
  void ExpectUnchanged(std::string_view text);
  // Unchanged, with a remark that gives this reason.
  void ExpectMissed(std::string_view code, std::string_view text);

 private:
  Assignments assignments_;
  PipelineResult result_;
  bool allows_unchecked_ = false;
};

}  // namespace graphopt
