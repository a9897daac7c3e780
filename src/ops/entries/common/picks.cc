#include "ops/entries/common/picks.h"

#include <numeric>

namespace graphopt {

Tensor RowMajorPositions(const Shape& shape) {
  Tensor positions = Tensor::Allocate(Type::Tensor(DType::kInt64, shape));
  std::iota(positions.storage->begin(), positions.storage->end(), 0.0);
  return positions;
}

void CheckIndex(double index, int64_t low, int64_t length) {
  if (index < static_cast<double>(low) || index >= static_cast<double>(length)) {
    Fail("index {} is out of range for an axis of length {}", index, length);
  }
}

void CheckIndexDType(const Type& index) {
  if (index.dtype != DType::kInt64 && index.dtype != DType::kInt32) {
    Fail("an index must be int64 or int32, not {}", Name(index.dtype));
  }
}

void GatherPicks(const Evaluation& call, const Picks& picks, const Tensor& result) {
  const Elements source = call.data("self").Read();
  Elements gathered = picks.positions;
  for (double& element : gathered) element = source[static_cast<size_t>(element)];
  result.Write(gathered);
}

void ScatterPicks(const Evaluation& call, const Picks& picks, const Elements& values,
                  bool accumulate, const Tensor& result) {
  Elements elements = call.data("self").Read();
  for (size_t i = 0; i < values.size(); ++i) {
    double& element = elements[static_cast<size_t>(picks.positions[i])];
    element = accumulate ? element + values[i] : values[i];
  }
  result.Write(elements);
}

}  // namespace graphopt
