#include "formats/whole_numbers.h"

#include "ops/binding.h"

namespace graphopt {
namespace {

bool IsWholeFloat(const Arg& leaf) { return leaf.is<Float>() && AsWholeNumber(leaf); }

// Positional arguments come first, then keywords.
auto& ArgumentAt(auto& syntax, size_t index) {
  const size_t positional = syntax.args.size();
  return index < positional ? syntax.args[index] : syntax.kwargs[index - positional].second;
}

}  // namespace

const Syntax* WithIntegers(const Syntax* syntax, const Call* call, const Types& operands,
                           Typer& typer, Pool& pool) {
  const auto bind = [&](const Syntax* candidate) -> const Call* {
    try {
      return typer.Bind(candidate, operands);
    } catch (const Invalid&) {
      return nullptr;
    }
  };
  for (size_t index = 0; index < syntax->args.size() + syntax->kwargs.size(); ++index) {
    bool is_suspect = false;
    ArgumentAt(*syntax, index).ForEachLeaf([&](const Arg& leaf) {
      is_suspect |= IsWholeFloat(leaf);
    });
    if (!is_suspect) continue;
    const auto with = [&](const auto& respell) {
      Syntax copy = *syntax;
      ArgumentAt(copy, index).ForEachLeaf([&](Arg& leaf) {
        if (IsWholeFloat(leaf)) leaf = respell(leaf);
      });
      return pool.Intern(std::move(copy));
    };
    if (bind(with([](const Arg&) { return 0.5; })) != nullptr) continue;
    const Syntax* integral = with([](const Arg& leaf) { return *AsWholeNumber(leaf); });
    if (bind(integral) == call) syntax = integral;
  }
  return syntax;
}

}  // namespace graphopt
