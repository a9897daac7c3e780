#include "rules/parser.h"

#include <algorithm>
#include <array>

#include "formats/record.h"
#include "ir/limits.h"
#include "rules/expression_parser.h"

namespace graphopt::rules {
namespace {

using enum DType;

constexpr size_t kMaxResults = 16;
constexpr auto kSortNames =
    std::to_array<std::pair<std::string_view, Sort>>({{"float", Sort::kNumber},
                                                      {"int", Sort::kInteger},
                                                      {"axis", Sort::kAxis},
                                                      {"axes", Sort::kAxes},
                                                      {"sizes", Sort::kSizes},
                                                      {"bool", Sort::kFlag},
                                                      {"dtype", Sort::kDType}});

std::vector<DType> DTypesNamed(std::string_view word) {
  if (word == "floating" || word == "tensor") return {kFloat32, kFloat64, kBFloat16, kFloat16};
  if (word == "integer") return {kInt64, kInt32, kInt16, kInt8, kUInt8};
  if (word == "any")
    return {kFloat32, kInt64, kFloat64, kBool, kBFloat16, kInt32, kFloat16, kInt16, kInt8, kUInt8};
  if (const std::optional<DType> dtype = FindDType(word)) return {*dtype};
  return {};
}

class Parser final : ExpressionParser {
 public:
  explicit Parser(const std::shared_ptr<const Source>& source)
      : ExpressionParser(source->text), source_(source) {}

  std::vector<Rule> Parse() {
    return At([&] { return source_->Place(in_.TokenStart()); },
              [&] {
                if (in_.Take("graphopt")) ParseVersion();
                std::vector<Rule> rules;
                while (!in_.AtEnd()) rules.push_back(ParseRule());
                return rules;
              });
  }

 private:
  void ParseVersion() {
    in_.Expect("rules");
    if (const int64_t version = in_.Integer(); version != kVersion)
      Fail("the file has version {} of the format of rules, but this graphopt reads version {}",
           version, kVersion);
  }

  // A failure then points at the word, and not past it.
  size_t TakeChoice(std::string_view what, absl::Span<const std::string_view> choices) {
    if (in_.PeekIdentifier().empty()) in_.Expected(fmt::format("'{}'", choices.front()));
    const size_t choice = ParseChoice(what, Scanner(in_).Identifier(), choices);
    in_.Identifier();
    return choice;
  }

  Rule ParseRule() {
    rule_ = {.source = source_, .offset = in_.TokenStart()};
    names_.clear();
    hidden_names_.clear();
    TakeChoice("word", {"rule"});
    rule_.name = in_.Identifier();
    ParseBlock(rule_.signature, [&] { ParenthesizedList([&] { ParseVariable(); }); });
    ParseAnnotations();
    const auto variables = names_;
    ParseBlock(rule_.conditions, [&] {
      if (in_.PeekIdentifier().empty()) return;
      TakeChoice("word", {"where"});
      do {
        rule_.conditions.results.push_back(ParseResult("a condition must depend on a variable"));
      } while (in_.Take(",") || in_.Take("and"));
    });
    ParseBlock(rule_.pattern, [&] { ParseBody(rule_.pattern); });
    in_.Expect("->");
    hidden_names_ = std::exchange(names_, variables);
    ParseBlock(rule_.replacement, [&] { ParseBody(rule_.replacement); });
    return std::move(rule_);
  }

  template <class Parse>
  void ParseBlock(Block& block, const Parse& parse) {
    block.begin = block_begin_ = static_cast<StepId>(rule_.steps.size());
    parse();
    block.end = static_cast<StepId>(rule_.steps.size());
  }

  void ParseAnnotations() {
    for (Once seen("annotation"); in_.Take("@");) {
      const std::string_view word = in_.PeekIdentifier();
      const size_t choice = TakeChoice("annotation", {"trusted", "finite", "if_profitable",
                                                      "bit_exact", "reassociating", "lossy"});
      rule_.is_trusted |= word == "trusted";
      rule_.assumes_finite |= word == "finite";
      rule_.asks_profit |= word == "if_profitable";
      seen(choice < 3 ? word : "numerics class");
      if (choice >= 3) rule_.numerics = Numerics(ParseChoice("class", word, kNumericsNames));
    }
  }

  std::string TakeNewName() {
    const std::string_view name = in_.PeekIdentifier();
    if (names_.contains(name)) Fail("duplicate name: '{}' is already defined", name);
    if (name == "None" || name == "True" || name == "False" || name == "inf" || name == "nan")
      Fail("'{}' is a value, and cannot be a name", name);
    return std::string(in_.Identifier());
  }

  void ParseVariable() {
    Step variable{.kind = Step::Kind::kVariable, .is_repeated = in_.Take("*")};
    variable.offset = in_.TokenStart();
    variable.text = TakeNewName();
    const StepId id = (names_[variable.text] = AddStep(variable)).get<Ref>().index;
    rule_.signature.results.push_back(id);
    if (in_.Take(":")) ParseType(variable);
    rule_.steps[id] = std::move(variable);
  }

  // As in a graph, `float` is a number and `float[...]` a tensor.
  void ParseType(Step& variable) {
    if (in_.Peek() != '[') {
      Scanner ahead = in_;
      const auto* sort = std::ranges::find(kSortNames, ahead.Identifier(),
                                           &decltype(kSortNames)::value_type::first);
      if (sort != kSortNames.end() && ahead.Peek() != '[' && ahead.Peek() != '|') {
        in_ = ahead;
        variable.sort = sort->second;
        return;
      }
      do {
        std::ranges::copy(TakeDTypes(), std::back_inserter(variable.dtypes));
      } while (in_.Take("|"));
    }
    variable.sort = Sort::kTensor;
    if (!in_.Take("[")) return;
    std::vector<Extent>& shape = variable.shape.emplace();
    in_.ListUntil("]", [&] {
      shape.push_back(ParseExtent());
      if (shape.size() > kMaxRank) Fail("the rank is over the limit of {}", kMaxRank);
      if (std::ranges::count(shape, true, &Extent::is_run) > 1)
        Fail("a shape can have only one run of any length");
    });
  }

  std::vector<DType> TakeDTypes() {
    if (in_.Take("torch")) in_.Expect(".");
    const std::string_view word = Scanner(in_).Identifier();
    std::vector<DType> dtypes = DTypesNamed(word);
    if (dtypes.empty()) {
      std::vector<std::string> known = {"floating", "integer", "any", "f16", "bf16",
                                        "f32",      "f64",     "i32", "i64", "float32"};
      for (const auto& [name, sort] : kSortNames) known.emplace_back(name);
      Fail("unknown type '{}'{}", word, Suggest(word, known));
    }
    in_.Identifier();
    return dtypes;
  }

  Extent ParseExtent() {
    if (in_.Take("...")) return {.is_run = true};
    if (in_.Take("_")) return {};
    const bool is_run = in_.Take("*");
    if (!is_run && in_.PeekIdentifier().empty()) {
      const int64_t size = in_.Integer();
      if (size < 0 || size > kMaxElements) Fail("a size must be from 0 to {}", kMaxElements);
      return {.size = size};
    }
    const Sort sort = is_run ? Sort::kSizes : Sort::kInteger;
    if (const auto known = names_.find(in_.PeekIdentifier()); known != names_.end()) {
      const StepId id = known->second.get<Ref>().index;
      if (rule_[id].kind == Step::Kind::kSymbol && rule_[id].sort == sort && in_.Take(known->first))
        return {.is_run = is_run, .symbol = id};
    }
    Step symbol{.kind = Step::Kind::kSymbol,
                .offset = in_.TokenStart(),
                .text = TakeNewName(),
                .sort = sort};
    return {.is_run = is_run, .symbol = (names_[symbol.text] = AddStep(symbol)).get<Ref>().index};
  }

  StepId ParseResult(std::string_view otherwise) {
    const Scanner start = in_;
    const Arg result = ParseArg();
    if (result.is<Ref>()) return result.get<Ref>().index;
    in_ = start;
    Fail("{}", otherwise);
  }

  Arg Pick(size_t offset, const Arg& results, size_t index) {
    return AddCall(offset, {.target = std::string(kGetItem), .args = {results, index}});
  }

  void ParseBody(Block& block) {
    in_.Expect("{");
    while (!in_.Take("return")) {
      if (in_.PeekIdentifier().empty()) in_.Expected("a statement or 'return'");
      ParseAssignment();
    }
    const size_t offset = in_.TokenStart();
    do {
      block.results.push_back(ParseResult("a rule returns tensors, with commas between them"));
      if (block.results.size() > kMaxResults) Fail("a rule has over {} results", kMaxResults);
    } while (in_.Take(","));
    // A replacement may return a call's results whole.
    const size_t count = rule_.pattern.results.size();
    if (block.results.size() == 1 && count > 1 && block.results.front() >= block.begin) {
      const Ref whole{std::exchange(block.results, {}).front()};
      for (size_t i = 0; i < count; ++i)
        block.results.push_back(Pick(offset, whole, i).get<Ref>().index);
    }
    in_.Expect("}");
  }

  void ParseAssignment() {
    const Scanner start = in_;
    const size_t offset = in_.TokenStart();
    std::vector<std::string> names = {TakeNewName()};
    const bool unpacks = in_.Peek() == ',';
    while (in_.Take(",") && in_.Peek() != '=') names.push_back(TakeNewName());
    if (!unpacks && in_.Peek() != '=' && Suggest(names.front(), {"return"}).ends_with('?')) {
      in_ = start;
      TakeChoice("word", {"return"});
    }
    in_.Expect("=");
    const Arg value = ParseArg();
    for (size_t i = 0; i < names.size(); ++i) {
      if (names[i] == "_") continue;
      if (names_.contains(names[i])) Fail("duplicate name: '{}' is already defined", names[i]);
      names_[names[i]] = unpacks ? Pick(offset, value, i) : value;
    }
  }

  std::shared_ptr<const Source> source_;
};

}  // namespace

std::vector<Rule> ParseRules(Source source) {
  source.text = std::string(WithoutByteOrderMark(source.text));
  if (const size_t zero = source.text.find('\0'); zero != std::string::npos)
    Fail("{}: there is a zero byte; save the file as UTF-8, not UTF-16", source.Place(zero));
  return Parser(std::make_shared<Source>(std::move(source))).Parse();
}

}  // namespace graphopt::rules
