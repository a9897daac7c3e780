// Core ATen's forms of the ops that make, view or rearrange tensors.
#include "passes/lower/forms.h"

namespace graphopt {
namespace {

Arg AsView(const FormCall& c) { return c["self"].Call("view", c.args()[1]); }

Arg AsViewOfCopy(const FormCall& c) {
  return c["self"].Call("clone", Arg::MemoryFormat("contiguous_format")).Call("view", c.args()[1]);
}

Arg Unbind(const FormCall& c) {
  Args parts;
  for (int64_t i = 0; i < c.input().shape[c.axis("dim")].constant(); ++i)
    parts.push_back(c["self"].Call("select.int", c["dim"], i));
  return Arg::List(parts);
}

Arg Stack(const FormCall& c) {
  Args parts = c["tensors"].items();
  for (Arg& part : parts) part = c.Emit("unsqueeze", {part, c["dim"]});
  return c.Emit("cat", {Arg::List(parts), c["dim"]});
}

Arg Full(const FormCall& c, const Arg& value) {
  const Type type = c.result();
  return c.Emit("full", {Arg::List(type.shape), value, type.dtype, Arg(), c.device()});
}

// `op` takes a shape, and then the tensor options.
Form Sized(const char* op) {
  return [op](const FormCall& c) {
    const Type type = c.result();
    return c.Emit(op, {Arg::List(type.shape), type.dtype, Arg(), c.device()});
  };
}

// Draws fill a tensor in the order of its memory.
Form Drawn(const char* op) {
  return [op](const FormCall& c) {
    if (!c.result().is_contiguous()) GiveUp("it would draw in another order");
    return Sized(op)(c);
  };
}

Arg Count(const FormCall& c) {
  const Arg start = c.has("start") ? Arg(c["start"]) : 0, step = c.has("step") ? Arg(c["step"]) : 1;
  const Arg end =
      c.has("end") ? Arg(c["end"]) : c.size("start") + c.size("length") * c.size("step");
  return c.Emit("arange.start_step", {start, end, step, c.result().dtype, Arg(), c.device()});
}

// `keeps` compares an element's distance above the main diagonal with `diagonal`.
Form Triangle(const char* keeps) {
  return [keeps](const FormCall& c) {
    const Shape shape = c.input().shape;
    const Term above = c.Range(shape.back()) - c.Range(shape.end()[-2]).Call("unsqueeze", 1);
    return above.Call(keeps, c["diagonal"])
        .Call("where.self", c["self"], c.Number(0, c.input().dtype));
  };
}

Form IntoZeros(const char* scatter) {
  return [scatter](const FormCall& c) {
    Args args(c.args().begin(), c.args().end());
    args[0] = Full(c, 0);
    args[1] = c["grad_output"];
    return c.Emit(scatter, std::move(args));
  };
}

// Each count ends where the next owner begins. Counts beyond the length still raise.
Arg RepeatInterleave(const FormCall& c) {
  const Size length = c.size("output_size");
  const Term ends = c["repeats"].Call("cumsum", 0, DType::kInt64);
  const Term steps = ends.Call("new_zeros", Arg::List({length + 1}))
                         .Call("scatter_add", 0, ends, ends.Call("ones_like"));
  return steps.Call("slice.Tensor", 0, 0, length).Call("cumsum", 0, c.input().dtype);
}

// Core ATen's sort need not be stable, so a second one orders the indices in each run of equals.
Arg StableSort(const FormCall& c) {
  const Term sorted = c["self"].Call("sort", c["dim"], c["descending"]);
  if (!c.flag("stable") || c.input().rank() == 0) return sorted;
  const int axis = c.axis("dim");
  const Size length = c.input().shape[axis];
  const Term values(c.builder(), sorted.items()[0]);
  const Term previous = values.Call("index_select", axis, (c.Range(length) - 1).Call("clamp", 0));
  Term starts_run = values.Call("ne.Tensor", previous);
  if (IsFloat(c.input().dtype)) {
    const Term are_nans = values.Call("isnan").Call("logical_and", previous.Call("isnan"));
    starts_run = starts_run.Call("logical_xor", are_nans);
  }
  const Term runs = starts_run.Call("cumsum", axis, DType::kInt64) * length;
  const Term keys(c.builder(), (runs + sorted.items()[1]).Call("sort", axis).items()[0]);
  const Term indices = keys - runs;
  return Arg::List({c["self"].Call("gather", axis, indices), indices});
}

}  // namespace

void AddMovementForms(FormTable& table) {
  table.Add("reshape _unsafe_view", AsView);
  table.Add("reshape", AsViewOfCopy);
  // No gradients flow by now: the graph is for inference, or has its backward.
  table.Add("detach detach_", [](const FormCall& c) { return c["self"].Call("alias"); });
  table.Add("lift_fresh_copy", [](const FormCall& c) { return c["self"].Call("clone"); });
  table.Add("item", [](const FormCall& c) { return c["self"].Call("_local_scalar_dense"); });
  table.Add("unbind.int", Unbind);
  table.Add("stack", Stack);

  table.Add("zeros new_zeros zeros_like zero", [](const FormCall& c) { return Full(c, 0); });
  table.Add("ones new_ones ones_like", [](const FormCall& c) { return Full(c, 1); });
  table.Add("new_full full_like", [](const FormCall& c) { return Full(c, c["fill_value"]); });
  table.Add("new_empty empty_like", Sized("empty.memory_format"));
  table.Add("new_empty_strided", [](const FormCall& c) {
    return c.Emit("empty_strided", {c["size"], c["stride"], c.result().dtype, Arg(), c.device()});
  });
  table.Add("rand_like", Drawn("rand"));
  table.Add("randn_like", Drawn("randn"));
  table.Add("arange arange.start prims.iota", Count);
  table.Add("fill.Tensor", [](const FormCall& c) { return c["self"].Call("copy", c["value"]); });

  table.Add("triu", Triangle("ge.Scalar"));
  table.Add("tril", Triangle("le.Scalar"));
  table.Add("slice_backward", IntoZeros("slice_scatter"));
  table.Add("select_backward", IntoZeros("select_scatter"));
  table.Add("repeat_interleave.Tensor", RepeatInterleave);
  table.Add("_embedding_bag_forward_only", [](const FormCall& c) {
    return c.Emit("_embedding_bag", Args(c.args().begin(), c.args().end()));
  });
  table.Add("sort.stable", StableSort);
  // The first restates its operand's type, and the second is for PyTorch's statistics.
  table.Add("_assert_tensor_metadata torch._C._log_api_usage_once",
            [](const FormCall&) { return Arg(); });
}

}  // namespace graphopt
