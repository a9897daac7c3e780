// Loads a model and its weights, optimizes it and runs it, with no Python.
//   serve GRAPH WEIGHTS INPUTS RESULTS [REPEATS]
#include <graphopt/runner.h>

#include <chrono>
#include <cstdlib>
#include <iostream>

namespace {

absl::StatusOr<graphopt::Runner> Prepare(const char* graph_file, const char* weights_file) {
  absl::StatusOr<graphopt::Program> program = graphopt::Program::Load(graph_file);
  if (!program.ok()) return program.status();
  absl::StatusOr<graphopt::HostTensors> weights = graphopt::LoadTensors(weights_file);
  if (!weights.ok()) return weights.status();
  const absl::StatusOr<graphopt::Report> report =
      RunPassesAndFold(*program, *weights, {{"fuse_tiles", "true"}});
  if (!report.ok()) return report.status();
  std::cerr << report->summary;
  return graphopt::Runner::Create(*program, *weights);
}

absl::Status Serve(char** files, int repeats) {
  const absl::StatusOr<graphopt::Runner> runner = Prepare(files[0], files[1]);
  if (!runner.ok()) return runner.status();
  const absl::StatusOr<graphopt::HostTensors> inputs = graphopt::LoadTensors(files[2]);
  if (!inputs.ok()) return inputs.status();
  absl::StatusOr<graphopt::Outputs> outputs = runner->Run(*inputs);
  if (!outputs.ok()) return outputs.status();

  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < repeats && outputs.ok(); ++i) outputs = runner->Run(*inputs);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  if (repeats > 0) std::cout << elapsed.count() / repeats << " seconds for each run\n";
  return outputs.ok() ? graphopt::SaveTensors(outputs->results, files[3]) : outputs.status();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status =
      argc == 5 || argc == 6
          ? Serve(argv + 1, argc == 6 ? std::atoi(argv[5]) : 0)
          : absl::InvalidArgumentError("usage: serve GRAPH WEIGHTS INPUTS RESULTS [REPEATS]");
  if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
