// One module's run on seeded inputs, reduced to what its caller could observe.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "eval/inputs.h"
#include "eval/jitter.h"
#include "eval/machine.h"
#include "eval/sizes.h"
#include "eval/value.h"
#include "ir/module.h"

namespace graphopt {

struct Observation {
  enum class Kind : uint8_t { kInput, kWrittenInput, kOutput, kGradient };
  Kind kind;
  std::string name;  // "output 0", "input 'x'", "the gradient of input 'x'"
  Value value;
};

struct Execution {
  Args structure;                         // Of what the forward returns.
  std::vector<Observation> observations;  // The inputs as they were left, then what was returned.
  std::map<double, int64_t> dropout_draws;
  std::vector<std::shared_ptr<const Gap>> lasting_gaps;
  bool has_gaps = false;

  // The first gap of this kind, or null.
  const Gap* Find(Gap::Kind kind) const;
};

struct ExecutionSetup {
  const OpTable& ops;
  const Module& reference;  // The inputs are made for it, and handed over by position.
  SizeBinding sizes;
  uint64_t seed;
  Dropouts dropouts;
  const RealInputs& real;
  Jitter* jitter = nullptr;
};

// `module` has the reference's number of shared inputs, and a tangent wherever that has one.
Execution Execute(const ExecutionSetup& setup, const Module& module);

}  // namespace graphopt
