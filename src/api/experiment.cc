#include "api/experiment.h"

#include <limits>
#include <numeric>

#include "api/logs.h"

namespace graphopt {
namespace {

// Unlike a Job, it still has its count when a later pass raises.
class RewriteCounter final : public PassObserver {
 public:
  explicit RewriteCounter(Experiment::Result& result) : result_(result) {}

  void AfterPass(const PassRun& run) override {
    const Remark* last = nullptr;
    for (const Remark& remark : run.remarks | std::views::filter(&Remark::applied)) {
      ++result_.rewrites;
      last = &remark;
    }
    if (last != nullptr) result_.last_rewrite = DescribeRemark(run.module, *last);
  }

 private:
  Experiment::Result& result_;
};

}  // namespace

Experiment::Result Experiment::Run(const Module& module,
                                   std::optional<size_t> rewrite_limit) const {
  Settings limited = settings;
  if (rewrite_limit) limited.Set("rewrite_limit", std::to_string(*rewrite_limit));
  Result result;
  RewriteCounter counter(result);
  Module optimized = module;
  try {
    RunJob(optimized, catalog, limited, {&counter});
  } catch (const Error&) {
    throw;
  } catch (const std::exception& fault) {
    result.failure = fault.what();
    result.has_raised = true;
    return result;
  }
  result.failure = oracle(module, optimized);
  return result;
}

std::optional<Culprit> Bisect(const Experiment& experiment, const Module& module) {
  Experiment::Result failing = experiment.Run(module);
  if (!failing.failure) return std::nullopt;
  // A pass that raised has not said how far it came. Runs that raise never reach the oracle.
  size_t low = 0,
         high = failing.has_raised ? std::numeric_limits<int32_t>::max() : failing.rewrites;
  while (low < high) {
    const size_t middle = std::midpoint(low, high);
    Experiment::Result result = experiment.Run(module, middle);
    if (result.failure) {
      high = middle;
      failing = std::move(result);
    } else {
      low = middle + 1;
    }
  }
  return Culprit{high, failing.rewrites == high ? failing.last_rewrite : "", *failing.failure};
}

}  // namespace graphopt
