// Recurrent layers and their cells. PyTorch's fused kernels beat any unrolled graph, so they are
// broken up only for training.
#include <algorithm>
#include <ranges>

#include "ops/entries/common/definitions.h"
#include "ops/entries/entries.h"

namespace graphopt {
namespace {

// The hidden state, and for an LSTM the cell state.
using State = std::vector<Term>;
// The next state, from the linear maps of the input and of the hidden state.
using Cell = State (*)(const Term& of_input, const Term& of_hidden, const State& state);

std::vector<Term> Gates(const Term& all, int count) { return Unpack(all.Call("chunk", count, -1)); }

State LstmCell(const Term& of_input, const Term& of_hidden, const State& state) {
  const std::vector<Term> gates = Gates(of_input + of_hidden, 4);
  const Term cell =
      gates[1].Call("sigmoid") * state.at(1) + gates[0].Call("sigmoid") * gates[2].Call("tanh");
  return {gates[3].Call("sigmoid") * cell.Call("tanh"), cell};
}

State GruCell(const Term& of_input, const Term& of_hidden, const State& state) {
  const std::vector<Term> x = Gates(of_input, 3), h = Gates(of_hidden, 3);
  const Term reset = (x[0] + h[0]).Call("sigmoid"), update = (x[1] + h[1]).Call("sigmoid");
  const Term candidate = (x[2] + reset * h[2]).Call("tanh");
  return {(state[0] - candidate) * update + candidate};
}

State TanhCell(const Term& of_input, const Term& of_hidden, const State& /*state*/) {
  return {(of_input + of_hidden).Call("tanh")};
}

State ReluCell(const Term& of_input, const Term& of_hidden, const State& /*state*/) {
  return {(of_input + of_hidden).Call("relu")};
}

Args InitialState(const Invocation& call) {
  if (call.mode().autocast) GiveUp("what autocast does to it depends on the kernel");
  if (!call["hx"].is_sequence()) return {call["hx"]};
  if (call["hx"].items().size() != 2) Fail("it takes a hidden state and a cell state");
  return call["hx"].items();
}

Term Step(const Term& input, const Invocation& call, Cell cell) {
  State state = Unpack({input.builder(), Arg::List(InitialState(call))});
  state = cell(input.Call("linear", call["w_ih"], call["b_ih"]),
               state[0].Call("linear", call["w_hh"], call["b_hh"]), state);
  return state.size() == 1 ? state[0] : ListOf(state);
}

int CountDirections(const Invocation& call) { return call.flag("bidirectional") ? 2 : 1; }

Results LayersType(const Invocation& call) {
  const Type& input = call.tensor("input");
  if (input.rank() != 3) GiveUp("the input is not a batch of sequences");
  const bool is_batch_first = call.flag("batch_first");
  const Size runs = call.size("num_layers") * CountDirections(call);
  Results results = {call.Fresh(input.dtype, input.shape)};
  for (const Arg& state : InitialState(call)) {
    const Shape& shape = call.scope().tensor(state).shape;
    if (shape.size() != 3 || !AssumeEqual(shape[0], runs) ||
        !AssumeEqual(shape[1], input.shape[is_batch_first ? 0 : 1])) {
      GiveUp("a state of {} does not fit an input of {}", ToString(shape), ToString(input.shape));
    }
    results.push_back(call.Fresh(input.dtype, shape));
  }
  Type& output = results.front();
  output.shape.back() = results[1].shape.back() * CountDirections(call);
  output.strides =
      StridesInOrder(output.shape, {is_batch_first ? 1 : 0, is_batch_first ? 0 : 1, 2});
  return results;
}

// Of one layer in one direction. Those that it lacks are None.
struct Weights {
  Arg input, hidden, input_bias, hidden_bias, projection;
};

Weights WeightsOf(const Invocation& call, size_t run, size_t runs) {
  const Args& all = call["params"].items();
  const size_t count = all.size() / runs, plain = call.flag("has_biases") ? 4 : 2;
  if (all.size() % runs != 0 || count < plain || count > plain + 1)
    Fail("{} weights do not fit its layers", all.size());
  const absl::Span<const Arg> own = absl::MakeSpan(all).subspan(run * count, count);
  return {own[0], own[1], plain == 4 ? own[2] : Arg(), plain == 4 ? own[3] : Arg(),
          count > plain ? own.back() : Arg()};
}

// Returns the hidden state at each step, and leaves the last state in `state`.
Term Scan(const Term& sequence, const Weights& weights, Cell cell, bool is_reversed, State& state) {
  std::vector<Term> steps =
      Unpack(sequence.Call("linear", weights.input, weights.input_bias).Call("unbind.int", 0));
  if (steps.empty()) Fail("the sequence is empty");
  for (size_t i = 0; i < steps.size(); ++i) {
    Term& step = steps[is_reversed ? steps.size() - 1 - i : i];
    state = cell(step, state[0].Call("linear", weights.hidden, weights.hidden_bias), state);
    if (!weights.projection.is_none()) state[0] = state[0].Call("linear", weights.projection);
    step = state[0];
  }
  return ListOf(steps).Call("stack", 0);
}

Term RunLayers(const Term& input, const Invocation& call, Cell cell) {
  LayersType(call);
  const int64_t directions = CountDirections(call), runs = call.integer("num_layers") * directions;
  if (runs < 1) Fail("it has no layers");
  const State initial = Unpack({input.builder(), Arg::List(InitialState(call))});
  std::vector<State> finals(initial.size());
  const int time = call.flag("batch_first") ? 1 : 0;
  Term x = Moved(input, time, 0);
  for (int64_t first = 0; first < runs; first += directions) {
    if (first > 0) x = x.Call("dropout", call["dropout"], call["train"]);
    std::vector<Term> outputs;
    for (int64_t run = first; run < first + directions; ++run) {
      State state;
      for (const Term& all : initial) state.push_back(all.Call("select.int", 0, run));
      outputs.push_back(Scan(x, WeightsOf(call, run, runs), cell, run > first, state));
      for (size_t i = 0; i < state.size(); ++i) finals[i].push_back(state[i]);
    }
    x = directions == 1 ? outputs[0] : ListOf(outputs).Call("cat", 2);
  }
  std::vector<Term> results = {Moved(x, 0, time)};
  for (const State& each : finals) results.push_back(ListOf(each).Call("stack", 0));
  return ListOf(results);
}

double LayersCost(const Invocation& call, const Type& result) {
  Size weights;
  for (const Arg& each : call["params"].items()) weights += call.scope().tensor(each).numel();
  return 2 * (weights * result.shape[0] * result.shape[1]).Estimate();
}

void AddRecurrence(OpTable& table, std::string_view name, Cell cell) {
  const bool is_lstm = cell == LstmCell;
  const std::string_view state = is_lstm ? "Tensor[]" : "Tensor";
  Define(table,
         fmt::format("aten.{}_cell(Tensor input, {} hx, Tensor w_ih, Tensor w_hh, "
                     "Tensor? b_ih=None, Tensor? b_hh=None) -> {}",
                     name, state, is_lstm ? "(Tensor, Tensor)" : "Tensor"),
         [cell](const Term& x, const Invocation& call) { return Step(x, call, cell); });
  Define(table,
         fmt::format("aten.{}.input(Tensor input, {} hx, Tensor[] params, bool has_biases, "
                     "int num_layers, float dropout, bool train, bool bidirectional, "
                     "bool batch_first) -> (Tensor, Tensor{})",
                     name, state, is_lstm ? ", Tensor" : ""),
         [cell](const Term& x, const Invocation& call) { return RunLayers(x, call, cell); })
      .Typed(LayersType, StrideUse::kObserved)
      .Costing(LayersCost)
      .WithEffects([](const Invocation& call, Effects& effects) {
        effects.random = call.flag("train") && call.flag("dropout");
      });
}

}  // namespace

void AddRecurrentOps(OpTable& table) {
  AddRecurrence(table, "lstm", LstmCell);
  AddRecurrence(table, "gru", GruCell);
  AddRecurrence(table, "rnn_tanh", TanhCell);
  AddRecurrence(table, "rnn_relu", ReluCell);
}

}  // namespace graphopt
