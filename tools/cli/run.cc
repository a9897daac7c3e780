// `graphopt run`.
#include <unistd.h>

#include <thread>

#include "api/running.h"
#include "formats/safetensors.h"
#include "tools/cli/tensor_files.h"

namespace graphopt::cli {
namespace {

void RunOnThreads(int parts, const std::function<void(int)>& part) {
  std::vector<std::jthread> threads;
  for (int i = 1; i < parts; ++i) threads.emplace_back(part, i);
  part(0);
}

}  // namespace

int Commands::Run(const RunArguments& arguments) {
  const Settings settings = SettingsFor(arguments.flags, RunningDefaults());
  const bool is_piped = arguments.output == "-";
  if (is_piped && isatty(STDOUT_FILENO) == 1) Fail("the results are binary; name a file with -o");
  WillWrite(arguments.output, "the results");
  WillWrite(arguments.written, "the written tensors");
  Progress progress(logs_.is_quiet());
  progress.Show("reading");
  Module module = Read(arguments.input);
  GivenData given = ReadTensorFiles(module, arguments.tensors);
  if (arguments.tensors.weights.empty())
    given.weights =
        At([] { return "--weights is not given"; }, [&] { return BindWeights(module, {}); });
  if (!given.inputs)
    given.inputs =
        At([] { return "--inputs is not given"; }, [&] { return BindInputs(module, {}); });

  progress.Show("running");
  const std::span<const tiles::Kernels> kernels = tiles::SupportedKernels();
  const ModuleRunner runner = PrepareToRun(std::move(module), catalog_, settings, given.weights,
                                           kernels.empty() ? nullptr : kernels.data());
  RunResults run = runner.Run(*given.inputs, arguments.seed, {arguments.threads, RunOnThreads});
  progress.End();

  for (const auto& [name, gradient] : run.gradients) run.results.emplace("grad." + name, gradient);
  std::vector<StreamedFile> files;
  const auto add = [&](const std::string& path, const StoredTensors& tensors) {
    files.push_back({path == "-" ? "/dev/stdout" : path, WriteSafetensors(AsStreams(tensors))});
  };
  add(arguments.output, run.results);
  if (!arguments.written.empty()) add(arguments.written, run.written);
  ReplaceStreamedFiles(files);
  return kSuccess;
}

}  // namespace graphopt::cli
