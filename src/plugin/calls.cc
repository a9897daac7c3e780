// The table's functions that read calls, and make them.
#include <algorithm>

#include "ops/binding.h"
#include "plugin/session.h"

namespace graphopt::host {
namespace {

// A name without a namespace is ATen's, as in the text form.
std::string TargetNamed(const OpTable& ops, std::string_view name) {
  const std::string aten = fmt::format("aten.{}", name);
  return ops.Named(aten).empty() ? std::string(name) : aten;
}

Syntax ArgumentsOf(Session& session, GraphoptCall handle) {
  if (session.call != nullptr) {
    return {.args = {session.call->args().begin(), session.call->args().end()}};
  }
  const NodeId id = session.Node(handle);
  session.RelyOn(id);
  const Graph& graph = session.rewriter->graph();
  Syntax syntax =
      graph[id].call != nullptr ? Syntax{.args = graph[id].call->args} : *graph[id].syntax;
  const auto to_value = [&](Ref ref) { return ToArg(graph.operand(id, ref.index)); };
  for (Arg& arg : syntax.args) arg.ReplaceRefs(to_value);
  for (auto& [keyword, arg] : syntax.kwargs) arg.ReplaceRefs(to_value);
  return syntax;
}

const Op* OpOf(const Session& session, GraphoptCall handle) {
  if (session.call != nullptr) return &session.call->op();
  const NodeId id = session.Node(handle);
  const Call* call = session.rewriter->graph()[id].call;
  return call != nullptr ? call->op : nullptr;
}

GraphoptValue CallFact(Session& session, GraphoptCall handle, int fact) {
  if (fact == GRAPHOPT_CALL_ARGUMENTS)
    return session.Hold(Arg::List(ArgumentsOf(session, handle).args));
  if (fact == GRAPHOPT_CALL_TARGET && session.call != nullptr)
    return session.Hold(session.call->op().schema.target);
  const NodeId id = session.Node(handle);
  const Graph& graph = session.rewriter->graph();
  switch (fact) {
    case GRAPHOPT_CALL_TARGET:
      session.RelyOn(id);
      return session.Hold(std::string(TargetOf(graph[id])));
    case GRAPHOPT_CALL_RESULTS:
      return session.Hold(Arg::List(graph.results(id) | std::views::transform(ToArg)));
    case GRAPHOPT_CALL_IS_PURE:
      return session.Hold(EffectsOf(graph, id).is_pure());
    case GRAPHOPT_CALL_PLACE:
      return session.Hold(session.rewriter->blame().Where(id));
    default:
      Misuse("there is no fact {} of a call", fact);
  }
}

GraphoptValue ArgumentOf(Session& session, GraphoptCall handle, const char* parameter) {
  Syntax given = ArgumentsOf(session, handle);
  const Op* op = OpOf(session, handle);
  if (op != nullptr) return session.Hold(std::move(given.args[ParameterNamed(*op, parameter)]));
  const auto found = std::ranges::find(given.kwargs, parameter, &Keywords::value_type::first);
  if (found == given.kwargs.end())
    GiveUp("{} was not given the keyword {}", given.target, parameter);
  return session.Hold(found->second);
}

int IsCallOf(Session& session, GraphoptCall handle, const char* name) {
  if (session.call != nullptr) return session.call->op().name == name;
  const NodeId id = session.Node(handle);
  if (!OpPattern(session.rewriter->ops(), name).Matches(session.rewriter->graph()[id])) return 0;
  session.RelyOn(id);
  return 1;
}

// One sibling's tensor would serve all of them.
void CheckSharing(const Siblings& siblings, const Args& args) {
  for (const Parameter& parameter : siblings.op().schema.parameters) {
    siblings[parameter.name].ForEachRef([&](Ref own) {
      Arg::List(args).ForEachRef([&](Ref passed) {
        if (passed == own && !siblings.shared(parameter.name))
          GiveUp("its rule passes on '{}', which the calls do not share", parameter.name);
      });
    });
  }
}

// Passes go by what an op declares, so its rules may do no more.
Arg EmitWithinEffects(Session& session, const Call& call) {
  Builder& builder = *session.builder;
  const Effects declared = EffectsOf(*session.call);
  const Effects effects = EffectsOf({*call.op, call.args, builder, session.call->mode()});
  const auto is_read_only = [&](uint32_t ref) {
    return std::ranges::count(session.read_only, ref) > 0;
  };
  if (!declared.barrier &&
      (effects.barrier || effects.random > declared.random || effects.ordered > declared.ordered ||
       std::ranges::any_of(effects.writes, is_read_only))) {
    Misuse("it emitted {}, whose effects the op does not declare", call.op->name);
  }
  Arg results = builder.Emit(*call.op, call.args);
  if (std::ranges::any_of(effects.aliases, is_read_only))
    results.ForEachRef([&](Ref view) { session.read_only.push_back(view.index); });
  return results;
}

// The other passes expect normal forms, and after `lower` no composites.
Arg EmitCanonically(Rewriter& rewriter, NodeId root, const Call& call) {
  const bool is_lowered = rewriter.context().module().stage == Stage::kPostGrad;
  const Expansion& expansion = is_lowered ? call.op->expansion() : call.op->normal_form;
  if (!expansion) return rewriter.Emit(*call.op, call.args);
  return expansion(rewriter, {*call.op, call.args, rewriter, rewriter.graph()[root].mode});
}

GraphoptValue Emit(Session& session, const char* name, GraphoptValue arguments,
                   const char* const* keywords, size_t keyword_count) {
  Builder& builder = In(session.builder, "a rule that builds");
  const std::vector<const Op*> candidates = OpPattern(builder.ops(), name).ops;
  if (candidates.empty()) Misuse("it emitted {}, which is not in the op table", name);
  Syntax syntax{.target = TargetNamed(builder.ops(), name), .args = session.Get(arguments).items()};
  if (session.attempt != nullptr) {
    for (Arg& arg : syntax.args)
      arg.ReplaceRefs([&](Ref ref) { return ToArg(session.rewriter->Current({ref.index})); });
  }
  if (session.siblings != nullptr) CheckSharing(*session.siblings, syntax.args);
  const size_t positional = syntax.args.size() - keyword_count;
  for (size_t i = 0; i < keyword_count; ++i)
    syntax.kwargs.emplace_back(keywords[i], syntax.args.at(positional + i));
  syntax.args.resize(positional);

  std::string mismatch;
  for (const Op* op : candidates) {
    const auto spelling = std::ranges::find(
        op->spellings, CanonicalTarget(syntax.kind, syntax.target), &Spelling::target);
    Binding binding = BindArguments(*op, *spelling, syntax, builder, /*takes_tensors=*/true);
    if (!binding.args) {
      if (mismatch.empty()) mismatch = std::move(binding.mismatch);
      continue;
    }
    const Call call{op, *std::move(binding.args)};
    return session.Hold(session.attempt != nullptr
                            ? EmitCanonically(*session.rewriter, session.attempt->root, call)
                            : EmitWithinEffects(session, call));
  }
  GiveUp("no form of {} takes these arguments: {}", name, mismatch);
}

}  // namespace

OpPattern::OpPattern(const OpTable& table, std::string_view name)
    : target(name), ops(table.Named(TargetNamed(table, name))) {
  const std::string_view first = name.substr(0, name.find('.'));
  const bool is_foreign = first != name && table.Named(fmt::format("aten.{}", first)).empty();
  if (name.empty() || !ops.empty() || is_foreign) return;
  std::vector<std::string> names;
  std::ranges::transform(OpTable::BuiltIn().all(), std::back_inserter(names), &Op::name);
  const std::string hint = Suggest(name, names);
  Misuse("there is no op '{}'{}", name, hint.ends_with('?') ? hint : "");
}

bool OpPattern::Matches(const Node& node) const {
  if (node.call != nullptr) return target.empty() || std::ranges::count(ops, node.call->op) > 0;
  return target.empty() || (ops.empty() && node.syntax->target == target);
}

size_t ParameterNamed(const Op& op, std::string_view name) {
  if (const int index = op.schema.Find(name); index >= 0) return index;
  std::vector<std::string> names;
  std::ranges::transform(op.schema.parameters, std::back_inserter(names), &Parameter::name);
  Misuse("{} has no parameter '{}'{}", op.name, name, Suggest(name, names));
}

void AddCallFunctions(GraphoptApi& api) {
  api.call_fact = kEntry<CallFact>;
  api.argument_of = kEntry<ArgumentOf>;
  api.is_call_of = kEntry<IsCallOf>;
  api.emit = kEntry<Emit>;
}

}  // namespace graphopt::host
