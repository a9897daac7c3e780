#include "formats/stored_tensor.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>
#include <limits>

namespace graphopt {
namespace {

static_assert(std::endian::native == std::endian::little, "files of tensors are little-endian");

constexpr size_t kPieceBytes = 1 << 20;

struct NarrowFloat {
  int bits, mantissa_bits, min_exponent;
  bool has_infinity;

  uint32_t sign() const { return 1U << (bits - 1); }
  // The first code that is no finite number.
  uint32_t limit() const { return sign() - (has_infinity ? 1U << mantissa_bits : 1); }
};
constexpr NarrowFloat kHalf{16, 10, -14, true}, kE5M2{8, 2, -14, true}, kE4M3{8, 3, -6, false};

double Widen(const NarrowFloat& format, uint32_t code) {
  const uint32_t magnitude = code & (format.sign() - 1);
  double value = std::numeric_limits<double>::quiet_NaN();
  if (magnitude < format.limit()) {
    const int binade = std::max(static_cast<int>(magnitude >> format.mantissa_bits) - 1, 0);
    value = std::ldexp(magnitude - (binade << format.mantissa_bits),
                       binade + format.min_exponent - format.mantissa_bits);
  } else if (magnitude == format.limit() && format.has_infinity) {
    value = std::numeric_limits<double>::infinity();
  }
  return code == magnitude ? value : -value;
}

uint32_t Narrow(const NarrowFloat& format, double value) {
  if (std::isnan(value)) return format.sign() - 1;
  const uint32_t sign = std::signbit(value) ? format.sign() : 0;
  if (std::isinf(value)) return sign | format.limit();
  const int exponent = std::max(std::ilogb(value), format.min_exponent);
  const auto significand =
      static_cast<uint32_t>(std::ldexp(std::abs(value), format.mantissa_bits - exponent));
  return sign | (((exponent - format.min_exponent) << format.mantissa_bits) + significand);
}

template <class T>
T Load(const char* data, int64_t position) {
  T value;
  std::memcpy(&value, data + position * sizeof(T), sizeof(T));
  return value;
}

template <class T, class Convert = std::identity>
void StoreAll(absl::Span<const double> elements, char* to, const Convert& convert = {}) {
  for (const double element : elements) {
    const auto value = static_cast<T>(convert(element));
    std::memcpy(std::exchange(to, to + sizeof(T)), &value, sizeof(T));
  }
}

void ReleasePages(std::string_view mapped) {
  if (mapped.empty()) return;
  const size_t lead = reinterpret_cast<uintptr_t>(mapped.data()) % sysconf(_SC_PAGESIZE);
  madvise(const_cast<char*>(mapped.data() - lead), mapped.size() + lead, MADV_DONTNEED);
}

}  // namespace

std::pair<StoredTensor, char*> StoredTensor::Allocate(DType dtype, Dims shape) {
  StoredTensor tensor{dtype, std::move(shape)};
  const std::shared_ptr<char[]> block(new char[tensor.bytes().size()]);
  tensor.data = {block, block.get()};
  return {std::move(tensor), block.get()};
}

int64_t StoredTensor::count() const {
  if (std::ranges::count(shape, 0) > 0) return 0;
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
}

double StoredTensor::operator[](int64_t position) const {
  const char* at = data.get();
  switch (dtype) {
    case DType::kFloat32:
      return Load<float>(at, position);
    case DType::kFloat64:
      return Load<double>(at, position);
    case DType::kBFloat16:
      return std::bit_cast<float>(uint32_t{Load<uint16_t>(at, position)} << 16);
    case DType::kFloat16:
      return Widen(kHalf, Load<uint16_t>(at, position));
    case DType::kFloat8E5M2:
      return Widen(kE5M2, Load<uint8_t>(at, position));
    case DType::kFloat8E4M3Fn:
      return Widen(kE4M3, Load<uint8_t>(at, position));
    case DType::kBool:
      return at[position] != 0 ? 1 : 0;
    case DType::kUInt8:
      return Load<uint8_t>(at, position);
    case DType::kUInt16:
      return Load<uint16_t>(at, position);
    case DType::kUInt32:
      return Load<uint32_t>(at, position);
    case DType::kInt8:
      return Load<int8_t>(at, position);
    case DType::kInt16:
      return Load<int16_t>(at, position);
    case DType::kInt32:
      return Load<int32_t>(at, position);
    case DType::kInt64: {
      constexpr int64_t kExact = int64_t{1} << std::numeric_limits<double>::digits;
      const auto value = Load<int64_t>(at, position);
      if (value < -kExact || value > kExact)
        GiveUp("the integer {} is beyond the evaluator's range", value);
      return static_cast<double>(value);
    }
    default:
      GiveUp("the evaluator reads no {} tensors", Name(dtype));
  }
}

void EncodeElements(DType dtype, absl::Span<const double> elements, char* to) {
  switch (dtype) {
    case DType::kFloat32:
      return StoreAll<float>(elements, to);
    case DType::kFloat64:
      return StoreAll<double>(elements, to);
    case DType::kBFloat16:
      return StoreAll<uint16_t>(elements, to, [](double x) {
        return std::bit_cast<uint32_t>(static_cast<float>(x)) >> 16;
      });
    case DType::kFloat16:
      return StoreAll<uint16_t>(elements, to, std::bind_front(Narrow, kHalf));
    case DType::kFloat8E5M2:
      return StoreAll<uint8_t>(elements, to, std::bind_front(Narrow, kE5M2));
    case DType::kFloat8E4M3Fn:
      return StoreAll<uint8_t>(elements, to, std::bind_front(Narrow, kE4M3));
    case DType::kBool:
    case DType::kUInt8:
      return StoreAll<uint8_t>(elements, to);
    case DType::kUInt16:
      return StoreAll<uint16_t>(elements, to);
    case DType::kUInt32:
      return StoreAll<uint32_t>(elements, to);
    case DType::kInt8:
      return StoreAll<int8_t>(elements, to);
    case DType::kInt16:
      return StoreAll<int16_t>(elements, to);
    case DType::kInt32:
      return StoreAll<int32_t>(elements, to);
    case DType::kInt64:
      return StoreAll<int64_t>(elements, to);
    default:
      GiveUp("the evaluator writes no {} tensors", Name(dtype));
  }
}

StoredTensor StoredTensor::Aligned() const {
  if (reinterpret_cast<uintptr_t>(data.get()) % ByteWidth(dtype) == 0) return *this;
  return TensorStream::Of(*this).Collect();
}

void StoredTensor::Release() const {
  if (is_mapped) ReleasePages(bytes());
}

bool HaveEqualContents(const StoredTensor& a, const StoredTensor& b) {
  const bool are_equal =
      a.dtype == b.dtype && a.shape == b.shape && (a.data == b.data || a.bytes() == b.bytes());
  a.Release();
  b.Release();
  return are_equal;
}

TensorStream TensorStream::Of(const StoredTensor& tensor) {
  return {tensor.dtype, tensor.shape, [tensor](const ByteSink& sink) {
            const std::string_view bytes = tensor.bytes();
            for (size_t at = 0; at < bytes.size(); at += kPieceBytes) {
              sink(bytes.substr(at, kPieceBytes));
              if (tensor.is_mapped) ReleasePages(bytes.substr(at, kPieceBytes));
            }
            tensor.Release();  // Reading a page also brings in its neighbours.
          }};
}

StoredTensor TensorStream::Collect() const {
  auto allocated = StoredTensor::Allocate(dtype, shape);
  write([&next = allocated.second](std::string_view piece) {
    next = std::ranges::copy(piece, next).out;
  });
  return allocated.first;
}

TensorStreams AsStreams(const StoredTensors& tensors) {
  TensorStreams streams;
  for (const auto& [name, tensor] : tensors) streams.emplace(name, TensorStream::Of(tensor));
  return streams;
}

}  // namespace graphopt
