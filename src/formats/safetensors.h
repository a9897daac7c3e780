// The safetensors format: the length of a JSON header, the header, and the tensors' bytes.
// A failure throws Invalid, naming the tensor and the cause.
#pragma once

#include <filesystem>

#include "formats/stored_tensor.h"

namespace graphopt {

// What a file is taken for, as in file_guard.h.
inline constexpr std::string_view kWeightsFile = "the weights", kInputsFile = "the inputs";

// The tensors point into the `size` bytes of `file`, and keep them alive.
StoredTensors ParseSafetensors(const std::shared_ptr<const char>& file, size_t size);

enum class Mapping : uint8_t { kReadOnly, kCopyOnWrite };
// Maps the file, and reads only its header. It may also be the `.index.json` of several shards.
StoredTensors LoadSafetensors(const std::filesystem::path& path, std::string_view role,
                              Mapping mapping = Mapping::kReadOnly);

// The same tensors always give the same bytes.
ByteSource WriteSafetensors(TensorStreams tensors);

}  // namespace graphopt
