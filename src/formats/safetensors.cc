#include "formats/safetensors.h"

#include <absl/cleanup/cleanup.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <set>

#include "formats/files.h"
#include "formats/json_text.h"
#include "ir/limits.h"

namespace graphopt {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLengthBytes = sizeof(uint64_t);
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr std::string_view kMetadata = "__metadata__";

using DTypeName = std::pair<DType, std::string_view>;
constexpr auto kDTypeNames = std::to_array<DTypeName>({
    {DType::kBool, "BOOL"},
    {DType::kUInt8, "U8"},
    {DType::kUInt16, "U16"},
    {DType::kUInt32, "U32"},
    {DType::kUInt64, "U64"},
    {DType::kInt8, "I8"},
    {DType::kInt16, "I16"},
    {DType::kInt32, "I32"},
    {DType::kInt64, "I64"},
    {DType::kFloat8E4M3Fn, "F8_E4M3"},
    {DType::kFloat8E5M2, "F8_E5M2"},
    {DType::kFloat8E4M3Fnuz, "F8_E4M3FNUZ"},
    {DType::kFloat8E5M2Fnuz, "F8_E5M2FNUZ"},
    {DType::kFloat8E8M0Fnu, "F8_E8M0"},
    {DType::kFloat16, "F16"},
    {DType::kBFloat16, "BF16"},
    {DType::kFloat32, "F32"},
    {DType::kFloat64, "F64"},
    {DType::kComplex64, "C64"},
});

// The name of the last tensor that a header which does not parse has begun to describe.
std::string LastTensorIn(std::string_view header) {
  const size_t end = header.rfind("\":{");
  const size_t quote = end == header.npos || end == 0 ? header.npos : header.rfind('"', end - 1);
  if (quote == header.npos) return "";
  const std::string name(header.substr(quote + 1, std::min<size_t>(end - quote - 1, 200)));
  return fmt::format(", at the tensor '{}'", Unquote(Quote(name)));
}

std::string_view FindHeader(std::string_view file) {
  if (file.starts_with("version https://git-lfs"))
    Fail("it is a Git LFS pointer, and not the file that it points to");
  if (file.size() < kLengthBytes)
    Fail("it has {} bytes, which are too few for a safetensors header", file.size());
  uint64_t length = 0;
  std::memcpy(&length, file.data(), kLengthBytes);
  const std::string_view rest = file.substr(kLengthBytes);
  if (!rest.starts_with('{') && (file.starts_with("PK\x03\x04") || file.starts_with("\x80\x02")))
    Fail("it is an archive from torch.save, and not a safetensors file");
  if (length > kMaxHeaderBytes) {
    Fail("{}its header would have {} bytes, over the limit of {}",
         rest.starts_with('{') ? "" : "it is no safetensors file: ", length, kMaxHeaderBytes);
  }
  if (length > rest.size()) {
    Fail("it is cut short: its header has {} bytes, but the file ends after {} of them{}", length,
         rest.size(), LastTensorIn(rest));
  }
  return rest.substr(0, length);
}

struct Extent {
  int64_t begin, end;
  std::string_view name;
  auto operator<=>(const Extent&) const = default;
};

Extent ReadEntry(Json entry, size_t available, StoredTensor& tensor) {
  const auto field = [&](std::string_view key) {
    const std::optional<Json> found = entry.Find(key);
    if (!found) Fail("it has no '{}'", key);
    return *found;
  };
  const std::string_view dtype = field("dtype").string();
  const auto* known = std::ranges::find(kDTypeNames, dtype, &DTypeName::second);
  if (known == kDTypeNames.end()) Fail("unknown dtype '{}'", dtype);
  tensor.dtype = known->first;
  for (const Json size : field("shape").items()) {
    if (tensor.shape.size() == kMaxRank) Fail("it has over {} axes", kMaxRank);
    if (tensor.shape.emplace_back(size.integer()) < 0) Fail("a size is negative");
  }
  int64_t bytes = ByteWidth(tensor.dtype);
  for (const int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(size, 1), &bytes))
      Fail("the shape [{}] is too large", fmt::join(tensor.shape, ", "));
  }
  const auto offsets = field("data_offsets").items();
  if (offsets.size() != 2) Fail("'data_offsets' must be a beginning and an end");
  const int64_t begin = offsets[0].integer(), end = offsets[1].integer();
  if (begin < 0 || end < begin) Fail("the offsets {} to {} are no range", begin, end);
  if (std::cmp_greater(end, available)) {
    Fail("its offsets {} to {} lie past the end of the file, which has {} bytes of data", begin,
         end, available);
  }
  if (std::cmp_not_equal(end - begin, tensor.bytes().size())) {
    Fail("{}[{}] takes {} bytes, but its offsets span {}", ShortName(tensor.dtype),
         fmt::join(tensor.shape, ", "), tensor.bytes().size(), end - begin);
  }
  return {begin, end};
}

// The format leaves no room to hide anything in.
void CheckCoverage(std::vector<Extent> extents, size_t available) {
  std::ranges::sort(extents);
  Extent last{};
  for (const Extent& extent : extents) {
    if (extent.begin < last.end) Fail("the tensors '{}' and '{}' overlap", last.name, extent.name);
    if (extent.begin > last.end)
      Fail("{} bytes before the tensor '{}' belong to none", extent.begin - last.end, extent.name);
    last = extent;
  }
  if (std::cmp_less(last.end, available))
    Fail("its last {} bytes belong to no tensor", available - last.end);
}

std::pair<std::shared_ptr<const char>, size_t> MapFile(const fs::path& path, Mapping mapping) {
  const auto require = [&](bool succeeded) {
    if (!succeeded)
      Fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  };
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  require(descriptor >= 0);
  const absl::Cleanup closer = [&] { close(descriptor); };
  struct stat status{};
  require(fstat(descriptor, &status) == 0);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  const int access = mapping == Mapping::kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE;
  void* start = mmap(nullptr, size, access, MAP_PRIVATE | MAP_NORESERVE, descriptor, 0);
  require(start != MAP_FAILED);
  return {{static_cast<const char*>(start), [=](const char*) { munmap(start, size); }}, size};
}

StoredTensors LoadOneFile(const fs::path& path, std::string_view role, Mapping mapping) {
  std::error_code ignored;
  const bool can_map = fs::is_regular_file(path, ignored);
  std::pair<std::shared_ptr<const char>, size_t> file;
  if (can_map) {
    FileGuard::Reads(path, role);
    file = MapFile(path, mapping);
  } else {
    const auto piped = std::make_shared<std::string>(ReadFile(path, role));
    file = {{piped, piped->data()}, piped->size()};
  }
  StoredTensors tensors =
      At([&] { return path.string(); }, [&] { return ParseSafetensors(file.first, file.second); });
  for (auto& [name, tensor] : tensors) tensor.is_mapped = can_map && mapping == Mapping::kReadOnly;
  return tensors;
}

std::set<fs::path> ListShards(std::string_view index) {
  const JsonTape tape = ParseJson(index);
  const std::optional<Json> places = Json(tape, 0).Find("weight_map");
  if (!places) Fail("it has no 'weight_map'");
  std::set<fs::path> shards;
  for (const auto& [name, place] : places->members()) {
    if (shards.emplace(place.string()).first->has_parent_path())
      Fail("the tensor '{}' is in '{}', which is not beside it", name, place.string());
  }
  return shards;
}

}  // namespace

StoredTensors ParseSafetensors(const std::shared_ptr<const char>& file, size_t size) {
  const std::string_view header = FindHeader({file.get(), size});
  const size_t available = size - kLengthBytes - header.size();
  const auto in_header = [] { return "its header"; };
  const JsonTape tape = At(in_header, [&] { return ParseJson(header); });
  StoredTensors tensors;
  std::vector<Extent> extents;
  for (const auto& member : At(in_header, [&] { return Json(tape, 0).members(); })) {
    if (member.first == kMetadata) continue;
    StoredTensor& tensor = tensors[std::string(member.first)];
    Extent extent = At([&] { return fmt::format("the tensor '{}'", member.first); },
                       [&] { return ReadEntry(member.second, available, tensor); });
    tensor.data = {file, header.data() + header.size() + extent.begin};
    extent.name = member.first;
    extents.push_back(extent);
  }
  CheckCoverage(std::move(extents), available);
  return tensors;
}

StoredTensors LoadSafetensors(const fs::path& path, std::string_view role, Mapping mapping) {
  if (!path.string().ends_with(".index.json")) return LoadOneFile(path, role, mapping);
  const std::string index = ReadFile(path, "the index of the shards");
  StoredTensors tensors;
  for (const fs::path& name :
       At([&] { return path.string(); }, [&] { return ListShards(index); })) {
    StoredTensors shard = LoadOneFile(path.parent_path() / name, "a shard", mapping);
    tensors.merge(shard);
    if (!shard.empty())
      Fail("{}: the tensor '{}' is in two shards", path.string(), shard.begin()->first);
  }
  return tensors;
}

ByteSource WriteSafetensors(TensorStreams tensors) {
  // With the widest first, each is aligned.
  std::vector<std::pair<std::string, TensorStream>> ordered(tensors.begin(), tensors.end());
  std::ranges::stable_sort(ordered, {}, [](const auto& t) { return -ByteWidth(t.second.dtype); });
  std::string header = fmt::format(R"({{"{}":{{"format":"pt"}})", kMetadata);
  size_t offset = 0;
  for (const auto& [name, tensor] : ordered) {
    const auto* known = std::ranges::find(kDTypeNames, tensor.dtype, &DTypeName::first);
    if (known == kDTypeNames.end())
      Fail("the tensor '{}' is {}, which safetensors lacks", name, Name(tensor.dtype));
    if (name == kMetadata) Fail("no tensor may be named '{}'", name);
    const size_t begin = offset;
    offset += StoredTensor{tensor.dtype, tensor.shape}.bytes().size();
    header += fmt::format(R"(,{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                          Quote(name), known->second, fmt::join(tensor.shape, ","), begin, offset);
  }
  header += '}';
  header.append(-header.size() % kLengthBytes, ' ');
  const uint64_t length = header.size();
  header.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
  return [header = std::move(header), ordered = std::move(ordered)](const ByteSink& sink) {
    sink(header);
    for (const auto& named : ordered) named.second.write(sink);
  };
}

}  // namespace graphopt
