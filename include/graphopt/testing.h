// A GoogleTest fixture for passes, on graphs in the text form. Link GTest::gmock.
//
//   struct FoldScaleTest : graphopt::PassTest {
//     FoldScaleTest() : PassTest("fold_scale") { LoadPlugin("libacme.so"); }
//   };
#pragma once

#include <gmock/gmock.h>

#include <optional>
#include <string>
#include <string_view>

#include "graphopt/check.h"

namespace graphopt {

class PassTest : public testing::Test {
 protected:
  // Unless a test sets `profit`, every legal rewrite applies.
  explicit PassTest(const std::string& passes)
      : options_{{"passes", passes}, {"profit", "always"}, {"verify_each", "true"}} {}

  Context& context() { return context_; }
  void LoadPlugin(const std::filesystem::path& library) { Succeeded(context_.LoadPlugin(library)); }
  void Set(const std::string& key, const std::string& value) { options_.emplace_back(key, value); }
  // For graphs with ops that the evaluator cannot run.
  void AllowUnchecked() { allows_unchecked_ = true; }

  // Optimizes, and expects that the evaluator finds both graphs equal, that every node has an
  // origin, that the result can be saved and loaded, and that a second run changes nothing.
  std::optional<Program> Rewrite(std::string_view graph) {
    absl::StatusOr<RewriteTrial> trial = TryRewrite(graph, options_, context_);
    if (!Succeeded(trial.status())) return std::nullopt;
    SCOPED_TRACE(trial->result.ToText());
    EXPECT_THAT(trial->verdict.differences, testing::IsEmpty());
    EXPECT_THAT(trial->flaws, testing::IsEmpty());
    if (!allows_unchecked_) {
      EXPECT_THAT(trial->verdict.unchecked, testing::IsEmpty());
      EXPECT_GT(trial->verdict.compared, 0U);
    }
    remarks_ = std::move(trial->report.remarks);
    return std::move(trial->result);
  }
  // Of the last run.
  const std::vector<Report::Remark>& remarks() const { return remarks_; }

  // Each of these calls Rewrite. Graphs are compared up to names, in their normal form.
  void ExpectRewrite(std::string_view before, std::string_view after) {
    if (const std::optional<Program> result = Rewrite(before)) {
      EXPECT_EQ(Canonical(result->ToJson()), Canonical(after));
    }
  }
  void ExpectUnchanged(std::string_view graph) { ExpectRewrite(graph, graph); }
  // Unchanged, with a remark that gives this reason.
  void ExpectMissed(std::string_view code, std::string_view graph) {
    ExpectUnchanged(graph);
    std::vector<std::string> reasons;
    for (const Report::Remark& remark : remarks_) {
      if (!remark.applied) reasons.push_back(remark.code);
    }
    EXPECT_THAT(reasons, testing::Contains(std::string(code)));
  }

 private:
  static bool Succeeded(const absl::Status& status) {
    EXPECT_TRUE(status.ok()) << status.message();
    return status.ok();
  }
  std::string Canonical(std::string_view graph) const {
    const absl::StatusOr<std::string> text = CanonicalText(graph, context_);
    return Succeeded(text.status()) ? *text : "";
  }

  Context context_;
  Options options_;
  std::vector<Report::Remark> remarks_;
  bool allows_unchecked_ = false;
};

}  // namespace graphopt
