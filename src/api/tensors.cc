#include "api/boundary.h"
#include "api/folding.h"
#include "api/host_tensors.h"
#include "eval/binding.h"
#include "formats/file_guard.h"
#include "formats/safetensors.h"

namespace graphopt {
namespace {

StoredTensor FromHost(const HostTensor& given) {
  const StoredTensor tensor{ParseDType(given.dtype), given.shape,
                            std::static_pointer_cast<const char>(given.data)};
  if (std::ranges::any_of(given.shape, [](int64_t size) { return size < 0; }))
    Fail("a size is negative");
  const Shape shape(given.shape.begin(), given.shape.end());
  const Size bytes = Product(shape) * ByteWidth(tensor.dtype);
  const size_t held = given.data == nullptr ? 0 : given.bytes;
  if (std::cmp_not_equal(bytes.constant(), held))
    Fail("{}{} takes {} bytes, but it has {}", given.dtype, ToString(shape), bytes, held);
  return tensor;
}

}  // namespace

StoredTensors FromHost(const HostTensors& tensors) {
  StoredTensors stored;
  for (const auto& named : tensors) {
    stored.emplace(named.first, At([&] { return fmt::format("the tensor '{}'", named.first); },
                                   [&] { return FromHost(named.second); }));
  }
  return stored;
}

HostTensors ToHost(const StoredTensors& tensors) {
  HostTensors host;
  for (const auto& [name, tensor] : tensors) {
    host[name] = {std::string(Name(tensor.dtype)), tensor.shape, tensor.Aligned().data,
                  tensor.bytes().size()};
  }
  return host;
}

absl::StatusOr<HostTensors> LoadTensors(const std::filesystem::path& path) {
  return Guarded<absl::StatusOr<HostTensors>>(
      [&] { return ToHost(LoadSafetensors(path, kWeightsFile)); });
}

absl::Status SaveTensors(const HostTensors& tensors, const std::filesystem::path& path) {
  return Guarded<absl::Status>([&] {
    ReplaceStreamedFiles({{path, WriteSafetensors(AsStreams(FromHost(tensors)))}});
    return absl::OkStatus();
  });
}

absl::StatusOr<Report> RunPassesAndFold(Program& program, HostTensors& weights,
                                        const Options& options, const std::stop_token& stop) {
  return Guarded<absl::StatusOr<Report>>([&] {
    Module module = ProgramAccess::Unwrap(program);
    const Catalog& catalog = ProgramAccess::CatalogOf(program);
    Assignments assignments = FoldingDefaults();
    std::ranges::copy(options, std::back_inserter(assignments));
    Folding folding(catalog, BindWeights(module, FromHost(weights)));
    Report report =
        ToReport(folding.Run(module, Configure(catalog.registry, assignments), {}, stop), module);
    weights = ToHost(KeyWeights(module, folding.BindAll(module)));
    ProgramAccess::Unwrap(program) = std::move(module);
    return report;
  });
}

absl::Status SaveWithWeights(const Program& program, const std::filesystem::path& path,
                             const HostTensors& weights,
                             const std::filesystem::path& weights_path) {
  return Guarded<absl::Status>([&] {
    const FileGuard guard;
    FileGuard::WillWrite(path, kGraphFile);
    FileGuard::WillWrite(weights_path, kWeightsFile);
    const Module& module = ProgramAccess::Unwrap(program);
    const StoredTensors file = KeyWeights(module, BindWeights(module, FromHost(weights)));
    const std::string graph = program.ToJson();
    ReplaceStreamedFiles(
        {{weights_path, WriteSafetensors(AsStreams(file))}, {path, SourceOf(graph)}});
    return absl::OkStatus();
  });
}

}  // namespace graphopt
