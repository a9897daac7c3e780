// For a host that takes less than Core ATen, or spells it otherwise. Forms may lead in a circle.
#include "passes/lower/forms.h"

namespace graphopt {
namespace {

constexpr int64_t kMaxUnrolledBatch = 256;

Arg AsReshape(const FormCall& c) { return c["self"].Call("reshape", Arg::List(c.result().shape)); }

Arg SplitBySlicing(const FormCall& c) {
  Args parts;
  Size start = 0;
  for (const Size& length : c.sizes("split_sizes")) {
    parts.push_back(c["self"].Call("slice.Tensor", c["dim"], start, start + length));
    start += length;
  }
  return Arg::List(parts);
}

Arg SelectBySlicing(const FormCall& c) {
  const Size index = c.size("index");
  const Size start = index.constant() < 0 ? index + c.input().shape[c.axis("dim")] : index;
  return c["self"]
      .Call("slice.Tensor", c["dim"], start, start + 1)
      .Call("squeeze.dims", ReducedAxes(c));
}

Arg PermuteBySwapping(const FormCall& c) {
  const std::vector<int> wanted = c.axes("dims");
  std::vector<int> order(wanted.size());
  std::iota(order.begin(), order.end(), 0);
  Term x = c["self"];
  for (size_t axis = 0; axis < order.size(); ++axis) {
    const size_t other = std::ranges::find(order, wanted[axis]) - order.begin();
    if (other != axis) x = x.Call("transpose.int", axis, other);
    std::swap(order[axis], order[other]);
  }
  return x;
}

Arg MultiplyEachMatrix(const FormCall& c) {
  const int64_t count = c.input().shape.front().constant();
  if (count < 1 || count > kMaxUnrolledBatch) GiveUp("its batch is too long to unroll");
  Args products;
  for (int64_t i = 0; i < count; ++i)
    products.push_back(
        c["self"].Call("select.int", 0, i).Call("mm", c["mat2"].Call("select.int", 0, i)));
  return c.Emit("stack", {Arg::List(products), 0});
}

Arg Mean(const FormCall& c) {
  if (c.has("dtype")) GiveUp("it casts its operand");
  Size count = 1;
  for (const Arg axes = ReducedAxes(c); const Arg& axis : axes.items())
    count = count * c.input().shape[WrapAxis(axis.get<Size>().constant(), c.input().rank())];
  return c["self"].Call("sum.dim_IntList", ReducedAxes(c), c.flag("keepdim")) / count;
}

Term BelowPeak(const FormCall& c) {
  return c["self"] - c["self"].Call("amax", ReducedAxes(c), true);
}

void AddLayouts(FormTable& table) {
  table.Add("view unsqueeze squeeze.dims alias", AsReshape);
  table.Add("split_with_sizes", SplitBySlicing);
  table.Add("select.int", SelectBySlicing);
  table.Add("permute", PermuteBySwapping);
  table.Add("scalar_tensor", [](const FormCall& c) {
    return c.Emit("full", {Arg::List({}), c["s"], c.result().dtype, Arg(), c.device()});
  });
}

void AddProducts(FormTable& table) {
  table.Add("mm bmm", [](const FormCall& c) { return c["self"].Call("matmul", c["mat2"]); });
  table.Add("mm", [](const FormCall& c) {
    const Term batch = c["self"].Call("unsqueeze", 0).Call("bmm", c["mat2"].Call("unsqueeze", 0));
    return batch.Reshape(c.result().shape);
  });
  table.Add("bmm", MultiplyEachMatrix);
}

void AddFunctions(FormTable& table) {
  table.Add("relu", [](const FormCall& c) { return c["self"].Call("clamp", 0); });
  table.Add("relu", [](const FormCall& c) {
    return c["self"].Call("maximum", c.Number(0, c.input().dtype));
  });
  table.Add("hardtanh",
            [](const FormCall& c) { return c["self"].Call("clamp", c["min_val"], c["max_val"]); });
  table.Add("neg", [](const FormCall& c) { return c["self"] * -1; });
  table.AddFormula("sub.Tensor", [](const FormCall& c) -> Arg {
    if (!c.is_tensor("self")) return -(c["other"] * c["alpha"]) + c["self"];
    if (c.is_tensor("other")) return c["self"] + -(c["other"] * c["alpha"]).Cast(c.result().dtype);
    if (!IsFloat(c.result().dtype)) return c["self"] + c.size("other") * c.size("alpha") * -1;
    return c["self"] + -c.number("other") * c.number("alpha");
  });
  table.AddFormula("rsqrt",
                   [](const FormCall& c) { return c["self"].Call("sqrt").Call("reciprocal"); });
  table.AddFormula("reciprocal",
                   [](const FormCall& c) { return c.Number(1, c.result().dtype) / c["self"]; });
  table.AddFormula("sigmoid", [](const FormCall& c) {
    const Term x = c["self"].Cast(std::max(c.result().dtype, DType::kFloat32));
    return ((-x).Call("exp") + 1).Call("reciprocal");
  });
  table.AddFormula("mean mean.dim", Mean);
  table.AddFormula("_softmax", [](const FormCall& c) {
    const Term powers = BelowPeak(c).Call("exp");
    return powers / powers.Call("sum.dim_IntList", ReducedAxes(c), true);
  });
  table.AddFormula("_log_softmax", [](const FormCall& c) {
    const Term x = BelowPeak(c);
    return x - x.Call("exp").Call("sum.dim_IntList", ReducedAxes(c), true).Call("log");
  });
}

}  // namespace

void AddSimplerForms(FormTable& table) {
  AddLayouts(table);
  AddProducts(table);
  AddFunctions(table);
}

}  // namespace graphopt
