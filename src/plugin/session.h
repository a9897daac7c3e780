// The host's side of one visit to a plugin, which the functions of the C table work on.
//
// They throw as the rest of the library does. The table keeps the exception in the session, and Run
// throws it again once the plugin has returned. Misuse is a std::logic_error.
#pragma once

#include <deque>
#include <exception>
#include <memory>
#include <string>

#include "graphopt/plugin/abi.h"
#include "pipeline/pipeline.h"
#include "rewrite/rewriter.h"

struct GraphoptSession {};

namespace graphopt::host {

// What a plugin adds, while it is being defined.
struct Additions {
  std::string plugin;  // "plugin 'acme' (libacme.so)"
  OpTable& table;
  std::vector<Op*> ops;
  std::vector<std::string> schemas;  // As they were given.
  std::deque<Pass> passes;
};

// One attempt of a rule.
struct RuleAttempt {
  NodeId root;
  Outcome outcome;
};

struct Session : GraphoptSession {
  // `who` opens the message if the plugin goes wrong.
  explicit Session(std::string_view name) : who(name) {}

  void Run(const GraphoptCallback& callback, GraphoptCall subject = 0);

  GraphoptValue Hold(Arg value);
  Arg Get(GraphoptValue handle) const;
  // As they were when the list was made.
  const Args& Items(GraphoptValue list) const;
  const char* HoldText(std::string_view text);
  // The call's node, which must still be in the graph.
  NodeId Node(GraphoptCall handle) const;
  // Notes that the running rule, if any, relies on what that call does.
  void RelyOn(NodeId node) const;

  std::string_view who;
  std::exception_ptr failure;

  // Which of these are set depends on what the visit is for.
  Additions* additions = nullptr;
  const Scope* scope = nullptr;
  Builder* builder = nullptr;

  const Invocation* call = nullptr;
  const Siblings* siblings = nullptr;
  const Evaluation* evaluation = nullptr;
  absl::Span<Tensor> results;
  std::vector<bool> is_result_written;
  Results* types = nullptr;
  std::vector<uint32_t> read_only;  // The operands that an op does not write, and their views.
  Arg returned;

  Rewriter* rewriter = nullptr;
  RuleAttempt* attempt = nullptr;

 private:
  std::deque<Arg> values_ = {Arg()};
};

template <class... Parts>
[[noreturn]] void Misuse(fmt::format_string<Parts...> format, Parts&&... parts) {
  throw std::logic_error(fmt::format(format, std::forward<Parts>(parts)...));
}

// `part` of a session, which only `what` has.
template <class Part>
Part& In(Part* part, std::string_view what) {
  if (part == nullptr) Misuse("it did what only {} may do", what);
  return *part;
}

// A callback that is released with its last copy.
using SharedCallback = std::shared_ptr<const GraphoptCallback>;
SharedCallback Adopt(const GraphoptCallback& callback);

// An op as a plugin names it. A name that can only be a typo is misuse.
struct OpPattern {
  OpPattern(const OpTable& table, std::string_view name);
  bool Matches(const Node& node) const;

  std::string_view target;
  std::vector<const Op*> ops;  // None for an op that the table does not know.
};

size_t ParameterNamed(const Op& op, std::string_view name);

// Each file that implements a part of the table fills that part in.
void AddValueFunctions(GraphoptApi& api);
void AddCallFunctions(GraphoptApi& api);
void AddOpFunctions(GraphoptApi& api);
void AddPassFunctions(GraphoptApi& api);
void AddRuleFunctions(GraphoptApi& api);

// The table's form of `Function(Session&, ...)`.
template <auto Function>
constexpr auto kEntry = nullptr;
template <class Result, class... Arguments, Result (*Function)(Session&, Arguments...)>
constexpr auto kEntry<Function> = +[](GraphoptSession* handle, Arguments... arguments) -> Result {
  auto& session = *static_cast<Session*>(handle);
  try {
    return Function(session, arguments...);
  } catch (...) {
    if (!session.failure) session.failure = std::current_exception();
    return Result();
  }
};

}  // namespace graphopt::host
