// The table's functions that define a pass, and those that its body calls.
#include <algorithm>

#include "formats/scanner.h"
#include "plugin/session.h"

namespace graphopt::host {
namespace {

void RunOnEachGraph(const GraphoptCallback& body, PassContext& context) {
  const std::string who = context.pass().Describe();
  for (Unit& unit : context.units()) {
    Rewriter rewriter(context, unit);
    Session session(who);
    session.scope = session.rewriter = &rewriter;
    try {
      session.Run(body);
    } catch (const Error& error) {
      context.Warn(fmt::format("{} gave up on a graph: {}", who, error.what()));
    }
  }
}

uint32_t AddPass(Session& session, const char* name, const char* summary, GraphoptCallback body) {
  const SharedCallback shared = Adopt(body);
  Additions& additions = In(session.additions, "a definition");
  additions.passes.push_back(
      {.name = name,
       .summary = summary,
       .numerics = Numerics::kReassociating,
       .run = [shared](PassContext& context) { RunOnEachGraph(*shared, context); },
       .is_users = true,
       .needs_normal_form = true,
       .plugin = additions.plugin,
       .place = {"cleanup"}});
  return static_cast<uint32_t>(additions.passes.size() - 1);
}

void SetPassTrait(Session& session, uint32_t index, int trait, GraphoptValue value) {
  Pass& pass = In(session.additions, "a definition").passes.at(index);
  if (trait == GRAPHOPT_PASS_OPT_IN) {
    pass.is_opt_in = true;
    return;
  }
  const Arg given = session.Get(value);
  if (!given.is<std::string>()) Misuse("trait {} of a pass takes a string", trait);
  const auto& text = given.get<std::string>();
  if (trait == GRAPHOPT_PASS_STAGE) {
    pass.stages = {Stage(ParseChoice("stage", text, kStageNames))};
  } else if (trait == GRAPHOPT_PASS_NUMERICS) {
    pass.numerics = Numerics(ParseChoice("numerics class", text, kNumericsNames));
    pass.is_opt_in |= pass.numerics == Numerics::kLossy;
  } else {
    pass.place = {text, /*is_before=*/trait == GRAPHOPT_PASS_BEFORE};
  }
}

void AddOption(Session& session, uint32_t index, const char* name, GraphoptValue fallback,
               const char* help, GraphoptValue choices) {
  Pass& pass = In(session.additions, "a definition").passes.at(index);
  const std::string key = fmt::format("{}.{}", pass.name, name);
  if (!IsIdentifier(name)) Fail("the option '{}' is not named by an identifier", key);
  if (std::ranges::count(pass.options, name, &Option::name) > 0)
    Fail("duplicate name: there is already an option '{}'", key);
  Option option{.name = name, .help = help, .may_be_negative = true};
  const Arg value = session.Get(fallback);
  if (value.is<bool>()) {
    option.fallback = value.get<bool>();
  } else if (value.is<Size>()) {
    option.fallback = value.get<Size>().constant();
  } else if (value.is<Float>()) {
    option.fallback = value.get<Float>().value;
  } else if (value.is<std::string>()) {
    option.fallback = value.get<std::string>();
  } else {
    Fail("the default of '{}' is no bool, number or string", key);
  }
  const Args& allowed = session.Items(choices);
  if (!std::ranges::all_of(allowed, &Arg::is<std::string>) ||
      (!allowed.empty() && std::ranges::count(allowed, value) == 0)) {
    Fail("the choices of '{}' must be strings, with its default among them", key);
  }
  for (const Arg& choice : allowed) option.choices.push_back(choice.get<std::string>());
  pass.options.push_back(std::move(option));
}

GraphoptValue GetOption(Session& session, const char* name) {
  const PassContext& context = In(session.rewriter, "a pass").context();
  if (std::ranges::count(context.pass().options, name, &Option::name) == 0)
    Misuse("it has no option '{}'", name);
  return std::visit([&](const auto& value) { return session.Hold(value); },
                    context.settings().ValueOf(fmt::format("{}.{}", context.pass().name, name)));
}

GraphoptValue ListCalls(Session& session) {
  const Graph& graph = In(session.rewriter, "a pass").graph();
  Args calls;
  for (const NodeId id : graph.nodes()) {
    if (graph[id].is_call()) calls.emplace_back(id.index);
  }
  return session.Hold(Compound{Compound::Kind::kList, std::move(calls)});
}

}  // namespace

void AddPassFunctions(GraphoptApi& api) {
  api.add_pass = kEntry<AddPass>;
  api.set_pass_trait = kEntry<SetPassTrait>;
  api.add_option = kEntry<AddOption>;
  api.option = kEntry<GetOption>;
  api.list_calls = kEntry<ListCalls>;
}

}  // namespace graphopt::host
