// Tensors cross as a dtype's name, a shape, and a vector of bytes.
#include "python/tensors.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "api/job.h"
#include "eval/binding.h"
#include "formats/files.h"
#include "formats/json.h"
#include "formats/json_text.h"
#include "formats/safetensors.h"

namespace graphopt {
namespace {

namespace nb = nanobind;
using Path = std::optional<std::filesystem::path>;
using GivenBytes = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using GivenTensors = std::map<std::string, std::tuple<std::string, Dims, GivenBytes>>;
using MappedBytes = nb::ndarray<nb::pytorch, uint8_t, nb::ndim<1>>;
using MappedTensors = std::map<std::string, std::tuple<std::string_view, Dims, MappedBytes>>;

// nanobind turns it into a ValueError, which takes only UTF-8.
template <class Work>
auto Translating(const Work& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw std::invalid_argument(Unquote(Quote(error.what())));
  }
}

StoredTensors Borrow(const GivenTensors& given) {
  StoredTensors tensors;
  for (const auto& [name, parts] : given) {
    const auto& [dtype, shape, bytes] = parts;
    const auto* data = reinterpret_cast<const char*>(bytes.data());
    tensors[name] = {ParseDType(dtype), shape, {std::shared_ptr<void>(), data}};
    if (tensors[name].bytes().size() != bytes.size()) Fail("'{}' does not fill its shape", name);
  }
  return tensors;
}

void Lend(const StoredTensors& tensors, MappedTensors& lent) {
  for (const auto& [name, tensor] : tensors) {
    auto* held = new StoredTensor(tensor.Aligned());
    const nb::capsule owner(held, [](void* p) noexcept { delete static_cast<StoredTensor*>(p); });
    lent.emplace(name, std::tuple(Name(tensor.dtype), tensor.shape,
                                  MappedBytes(const_cast<char*>(held->data.get()),
                                              {held->bytes().size()}, owner)));
  }
}

MappedTensors LoadBound(std::string_view graph, const Path& weights, const Path& inputs,
                        bool allows_extra) {
  const Module module = ReadJson(graph, *BuiltInCatalog().ops);
  MappedTensors lent;
  if (weights) {
    const StoredTensors file = LoadSafetensors(*weights, kWeightsFile, Mapping::kCopyOnWrite);
    const ExtraWeights extras = allows_extra ? ExtraWeights::kAllowed : ExtraWeights::kFail;
    At([&] { return weights->string(); }, [&] { Lend(BindWeights(module, file, extras), lent); });
  }
  if (inputs) {
    const StoredTensors file = LoadSafetensors(*inputs, kInputsFile, Mapping::kCopyOnWrite);
    At([&] { return inputs->string(); },
       [&] {
         const StoredTensors bound = BindInputs(module, file);
         SizeBinding sizes;
         FitSizes(module, bound, sizes);
         Lend(bound, lent);
       });
  }
  return lent;
}

void SaveBound(std::string_view graph, const std::filesystem::path& path, const GivenTensors& given,
               const Path& weights, const Path& inputs) {
  const Module module = ReadJson(graph, *BuiltInCatalog().ops);
  StoredTensors bound = Borrow(given);
  SizeBinding sizes;
  FitSizes(module, bound, sizes);
  const FileGuard guard;
  std::vector<StreamedFile> files;
  const auto add = [&](const std::filesystem::path& file, std::string_view role, ByteSource bytes) {
    FileGuard::WillWrite(file, role);
    files.push_back({file, std::move(bytes)});
  };
  if (weights) {
    const StoredTensors file = KeyWeights(module, bound);
    At([] { return "the program lacks a tensor"; }, [&] { BindWeights(module, file); });
    add(*weights, kWeightsFile, WriteSafetensors(AsStreams(file)));
  }
  if (inputs) {
    for (const NodeId id : module.graph.nodes()) {
      if (IsWeight(module.graph, id)) bound.erase(std::string(module.graph[id].label.name));
    }
    At([] { return "the program lacks a tensor"; }, [&] { BindInputs(module, bound); });
    add(*inputs, kInputsFile, WriteSafetensors(AsStreams(bound)));
  }
  const std::string text = WriteJson(module);
  add(path, kGraphFile, SourceOf(text));
  ReplaceStreamedFiles(files);
}

}  // namespace

void DefineTensorFiles(nb::module_& module) {
  module.def("replace_file", [](const std::filesystem::path& path, const nb::bytes& contents) {
    Translating([&] { ReplaceFile(path, {contents.c_str(), contents.size()}); });
  });
  module.def(
      "load_tensors",
      [](std::string_view graph, const Path& weights, const Path& inputs, bool allows_extra) {
        return Translating([&] { return LoadBound(graph, weights, inputs, allows_extra); });
      },
      nb::arg("graph"), nb::arg("weights").none(), nb::arg("inputs").none(),
      nb::arg("allows_extra"));
  module.def(
      "save_with_tensors",
      [](std::string_view graph, const std::filesystem::path& path, const GivenTensors& tensors,
         const Path& weights, const Path& inputs) {
        const nb::gil_scoped_release unlocked;
        Translating([&] { SaveBound(graph, path, tensors, weights, inputs); });
      },
      nb::arg("graph"), nb::arg("path"), nb::arg("tensors"), nb::arg("weights").none(),
      nb::arg("inputs").none());
}

}  // namespace graphopt
