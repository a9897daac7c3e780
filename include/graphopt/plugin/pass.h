// A pass of a plugin's own, and the rules that it is made of.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "graphopt/plugin/value.h"

namespace graphopt::plugin {
inline namespace v1 {

// What a rule says of one call. The default says nothing: the rule is not about this call.
struct Outcome {
  bool applied = false;
  std::string code;  // Which rewrite applied, or why none did. Letters, digits, `-` and `_`.
  std::string message;
};
inline Outcome Applied(std::string code, std::string message = "") {
  return {true, std::move(code), std::move(message)};
}
inline Outcome Missed(std::string code, std::string message) {
  return {false, std::move(code), std::move(message)};
}

// What a rule emits goes before the call that it was given, under that call's grad mode and
// autocast. Nothing changes unless the rule returns Applied.
//
// It may replace several calls. If one's result is used before that place, or an operand is
// computed after it, the rule is run once more, and what it emits then goes between the two.
//
// The rule answers for the mathematics. graphopt answers for storage: it copies a replacement whose
// sharing or strides would show, and declines if a write, an unknown op or a change of mode stands
// between the call and another whose arguments the rule has read.
class Rewriter : public Builder {
 public:
  using Builder::Builder;

  Value option(const std::string& name) const {
    return Value::Fetch(session(), session()(&GraphoptApi::option, name.c_str()));
  }

  // The two must be equal in value, dtype, shape and device. What nothing uses any more goes away.
  void Replace(const Value& old_value, const Value& new_value) const {
    session()(&GraphoptApi::replace, old_value.Send(session()), new_value.Send(session()));
  }
  // Replaces each of its results, and removes it even if it has effects.
  void Replace(const Call& call, const Value& results) const {
    Replace(call.results(), results.is_list() ? results : Value::List({results}));
    Remove(call);
  }
  // For a call whose results are unused or replaced.
  void Remove(const Call& call) const { session()(&GraphoptApi::remove, call.id()); }

  // After replacing: the refusal, if the rewrite would not pay and `profit` is not `always`.
  std::optional<Outcome> RefuseIfUnprofitable() const {
    const char* why = session()(&GraphoptApi::why_unprofitable);
    return why != nullptr ? std::optional(Missed("unprofitable", why)) : std::nullopt;
  }
};

struct Rule {
  std::string op;  // See Call. If empty, the rule sees every call.
  std::function<Outcome(Rewriter&, const Call&)> apply;
};

// One graph under a pass: the program's own, its backward, or a subgraph.
class Graph {
 public:
  explicit Graph(detail::Session session) : session_(session) {}

  Value option(const std::string& name) const { return Rewriter(session_).option(name); }
  // In the order in which they run.
  std::vector<Call> calls() const {
    return detail::ToCalls(session_, Value::Fetch(session_, session_(&GraphoptApi::list_calls)));
  }

  // Visits each call in order, new ones too, and tries the rules until one applies.
  void Sweep(const std::vector<Rule>& rules) const {
    std::vector<Step> steps;
    std::vector<const char*> ops;
    std::vector<GraphoptCallback> callbacks;
    steps.reserve(rules.size());
    for (const Rule& rule : rules) {
      ops.push_back(rule.op.c_str());
      callbacks.push_back(detail::Borrow(steps.emplace_back(Step{rule})));
    }
    session_(&GraphoptApi::sweep, ops.data(), callbacks.data(), rules.size());
  }

 private:
  struct Step {
    const Rule& rule;
    void operator()(detail::Session session, GraphoptCall call) const {
      Rewriter rewriter(session);
      const Outcome outcome = rule.apply(rewriter, Call(session, call));
      session(&GraphoptApi::set_outcome, outcome.applied, outcome.code.c_str(),
              outcome.message.c_str());
    }
  };

  detail::Session session_;
};

// Valid while the plugin is being defined.
class Pass {
 public:
  Pass(detail::Session session, uint32_t handle) : session_(session), handle_(handle) {}

  // Its place: beside each mention of that pass or pipeline. By default, after each `cleanup`.
  Pass& Before(const std::string& pass) { return Set(GRAPHOPT_PASS_BEFORE, pass); }
  Pass& After(const std::string& pass) { return Set(GRAPHOPT_PASS_AFTER, pass); }
  // "pre_grad" or "post_grad". By default it takes both.
  Pass& OnlyIn(const std::string& stage) { return Set(GRAPHOPT_PASS_STAGE, stage); }
  // "bit_exact", "reassociating" (the default), "resampling" or "lossy". A lossy pass is opt-in.
  Pass& Numerics(const std::string& name) { return Set(GRAPHOPT_PASS_NUMERICS, name); }
  // It runs only when it is named, or one of its options is set.
  Pass& OptIn() { return Set(GRAPHOPT_PASS_OPT_IN, Value()); }

  // The default gives the type: a bool, an integer, a float, or a string with perhaps few choices.
  Pass& Option(const std::string& name, const Value& fallback, const std::string& help,
               const Values& choices = {}) {
    session_(&GraphoptApi::add_option, handle_, name.c_str(), fallback.Send(session_), help.c_str(),
             Value::List(choices).Send(session_));
    return *this;
  }

 private:
  Pass& Set(GraphoptPassTrait trait, const Value& value) {
    session_(&GraphoptApi::set_pass_trait, handle_, trait, value.Send(session_));
    return *this;
  }

  detail::Session session_;
  uint32_t handle_;
};

}  // namespace v1
}  // namespace graphopt::plugin
