// What rules need of Python: the ops that only PyTorch knows become entries of the op table, whose
// type rule, kernel and derivative call back. _custom_ops.py is the other side.
#include "python/rules.h"

#include <absl/strings/str_join.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "api/boundary.h"
#include "formats/record.h"
#include "rules/load.h"
#include "rules/tape.h"

namespace graphopt {
namespace {

namespace nb = nanobind;

// Dtype, shape, strides, device, requires_grad, and the elements if there are any.
using Operand = std::tuple<std::string, Dims, Dims, std::string, bool, std::optional<Elements>>;

// The Refs in `args` index `operands`.
struct Request {
  Args args;
  std::vector<Operand> operands;
};

nb::object Encode(const Arg& arg) {
  const auto tagged = [](std::string_view tag, const auto& content) {
    nb::dict tagged_content;
    tagged_content[nb::cast(tag)] = content;
    return tagged_content;
  };
  if (arg.is_none()) return nb::none();
  if (arg.is<bool>()) return nb::cast(arg.get<bool>());
  if (arg.is<Size>()) return nb::cast(arg.get<Size>().constant());
  if (arg.is<Float>()) return nb::cast(arg.get<Float>().value);
  if (arg.is<std::string>()) return nb::cast(arg.get<std::string>());
  if (arg.is<DType>()) return tagged("dtype", Name(arg.get<DType>()));
  if (arg.is<Ref>()) return tagged("node", std::to_string(arg.get<Ref>().index));
  if (arg.is<Named>() && !arg.is(Named::Kind::kEllipsis))
    return tagged(kNamedKindNames[static_cast<size_t>(arg.get<Named>().kind)],
                  arg.get<Named>().name);
  if (!arg.is_sequence()) GiveUp("PyTorch is not asked about such an argument");
  nb::list items;
  for (const Arg& item : arg.items()) items.append(Encode(item));
  return items;
}

// `data` gives a tensor's elements, or nothing for a question about types.
Request RequestFor(const Invocation& call, const std::function<int64_t(const Size&)>& value_of,
                   const std::function<std::optional<Elements>(Ref)>& data) {
  Request request{Args(call.args().begin(), call.args().end())};
  const auto dims = [&](const Shape& sizes) {
    Dims values;
    std::ranges::transform(sizes, std::back_inserter(values), value_of);
    return values;
  };
  for (Arg& arg : request.args) {
    arg.ForEachLeaf([&](Arg& leaf) {
      if (leaf.is<Size>() || (leaf.is<Ref>() && call.scope().type(leaf.get<Ref>()).value))
        leaf = value_of(call.scope().size(leaf));
      if (!leaf.is<Ref>()) return;
      const Type& type = call.scope().tensor(leaf);
      request.operands.emplace_back(Name(type.dtype), dims(type.shape), dims(type.strides),
                                    type.device, type.requires_grad, data(leaf.get<Ref>()));
      leaf = Ref{static_cast<uint32_t>(request.operands.size() - 1)};
    });
  }
  return request;
}

class PyTorchOp {
 public:
  explicit PyTorchOp(nb::handle run) : run_(run) {}

  // Symbolic sizes are given two sets of values, and a result's size must follow an operand's.
  Results TypesOf(const Invocation& call) const {
    std::vector<std::string> names;
    std::map<std::pair<int64_t, int64_t>, Size> known;
    const auto value_in = [&](int64_t round, const Size& size) {
      const std::optional<int64_t> value = size.Evaluate([&](const Symbol& symbol) {
        if (std::ranges::count(names, symbol.name) == 0) names.push_back(symbol.name);
        const int64_t position = std::ranges::find(names, symbol.name) - names.begin();
        return std::max({symbol.example.value_or(2), symbol.min, int64_t{2}}) *
               (1 + round * (1 + position));
      });
      if (!value) GiveUp("the size {} has no example", size);
      return *value;
    };
    const auto ask = [&](int64_t round) {
      const auto value_of = [&](const Size& size) {
        known.emplace(std::pair(value_in(0, size), value_in(1, size)), size);
        return value_in(round, size);
      };
      return Ask(call, RequestFor(call, value_of, [](Ref) { return std::nullopt; }));
    };
    const auto first = ask(0), second = names.empty() ? first : ask(1);
    Results results;
    for (size_t i = 0; i < first.size(); ++i) {
      const auto& [dtype, shape, strides, device, requires_grad, elements] = first[i].value();
      Type type = Type::Tensor(ParseDType(dtype), {shape.begin(), shape.end()}, device);
      type.strides = {strides.begin(), strides.end()};
      const Dims& other = std::get<1>(second.at(i).value());
      const std::optional<std::vector<int>> order = DenseOrder(type);
      if (other != shape && (!order || other.size() != shape.size()))
        GiveUp("its result's layout depends on its sizes");
      for (size_t axis = 0; other != shape && axis < shape.size(); ++axis) {
        if (shape[axis] == other[axis]) continue;
        const auto size = known.find({shape[axis], other[axis]});
        if (size == known.end()) GiveUp("a symbolic size of its result is none of its operands'");
        type.shape[axis] = size->second;
      }
      if (other != shape) type.strides = StridesInOrder(type.shape, *order);
      results.push_back(std::move(type));
    }
    return results;
  }

  void Evaluate(const Evaluation& call, absl::Span<Tensor> results) const {
    const auto answers = Ask(
        call, RequestFor(call, &Size::constant, [&](Ref ref) { return call.data(ref).Read(); }));
    for (size_t i = 0; i < results.size(); ++i) {
      if (answers.size() != results.size() || std::get<1>(answers[i].value()) != results[i].shape ||
          ParseDType(std::get<0>(*answers[i])) != results[i].dtype)
        Fail("its kernel and its fake implementation give different types");
      results[i].Write(std::get<5>(*answers[i]).value());
    }
  }

  // Only a check has data to differentiate with.
  Arg Differentiate(const Pullback& call) const {
    auto* tape = dynamic_cast<rules::Tape*>(&call.builder());
    if (tape == nullptr) GiveUp("it has no derivative rule");
    std::vector<Elements> tangents;
    const Term all = call.AllGradients();
    for (const Arg& gradient : all.items())
      tangents.push_back(tape->data(gradient.get<Ref>()).Read());
    const auto answers = Ask(
        call, RequestFor(call, &Size::constant, [&](Ref ref) { return tape->data(ref).Read(); }),
        tangents);
    Args gradients(call.args().begin(), call.args().end());
    size_t next = 0;
    for (Arg& gradient : gradients) {
      gradient.ReplaceRefs([&](Ref ref) -> Arg {
        const std::optional<Operand>& answer = answers.at(next++);
        const Type& type = tape->type(ref);
        return answer ? tape->Add(Type::Tensor(type.dtype, type.shape, type.device),
                                  std::get<5>(*answer).value())
                      : Arg();
      });
    }
    return gradients.size() == 1 ? gradients.front() : Arg::List(gradients);
  }

 private:
  std::vector<std::optional<Operand>> Ask(
      const Invocation& call, const Request& request,
      const std::optional<std::vector<Elements>>& tangents = {}) const {
    const nb::gil_scoped_acquire locked;
    const std::optional<DType> autocast = call.mode().autocast;
    try {
      return nb::cast<std::vector<std::optional<Operand>>>(
          run_(call.op().schema.target, Encode(Arg::List(request.args)), request.operands,
               autocast ? Name(*autocast) : "", tangents));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw Cancelled();
      const std::string why = nb::str(error.value()).c_str();
      if (error.matches(PyExc_NotImplementedError)) throw Undecided(why);
      throw Invalid(why);
    }
  }

  nb::handle run_;  // A module's function, which outlives any context.
};

Context WithPyTorchOps(const Context& context, const std::vector<std::string>& schemas,
                       nb::handle run) {
  Catalog catalog = ProgramAccess::Unwrap(context);
  const std::shared_ptr<OpTable> ops = OpTable::Extending(catalog.ops);
  const PyTorchOp host(run);
  for (const std::string& schema : schemas) {
    Op& op = At([&] { return fmt::format("the schema '{}'", schema); },
                [&]() -> Op& { return ops->Add(schema); });
    const auto append_name = [](std::string* out, const Parameter& each) { *out += each.name; };
    op.Is(Trait::kCustom)
        .Typed(std::bind_front(&PyTorchOp::TypesOf, host), StrideUse::kObserved)
        .Evaluated(std::bind_front(&PyTorchOp::Evaluate, host))
        .Derived(absl::StrJoin(op.schema.parameters, " ", append_name),
                 std::bind_front(&PyTorchOp::Differentiate, host))
        .family = Family::kCustom;
  }
  ops->IndexSpellings();
  catalog.ops = ops;
  return ProgramAccess::Wrap(std::move(catalog));
}

}  // namespace

void DefineRules(nb::module_& module) {
  module.def("join_list", JoinList);
  module.def("with_pytorch_ops", WithPyTorchOps);
  module.def("read_rules", [](std::string_view list) {
    std::vector<nb::bytes> texts;
    for (const rules::Source& source : rules::ReadSources(SplitList(list)))
      texts.emplace_back(source.text.data(), source.text.size());
    return texts;
  });
  module.def("unknown_targets", [](const Context& context, std::string_view list) {
    return FindUnknownTargets(rules::ReadSources(SplitList(list)),
                              *ProgramAccess::Unwrap(context).ops);
  });
}

}  // namespace graphopt
