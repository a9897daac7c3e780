#include "passes/quantize/round_trip.h"

#include "passes/quantize/centring.h"
#include "passes/quantize/channel_centring.h"

namespace graphopt {

Arg RoundTrip::Plain(const Term& wide) const {
  Args received;
  for (const Arg& part : codec.Encode(wide)) received.push_back(editor.Save(part));
  editor.backward().InsertBefore(reader);
  return codec.Decode(editor.backward(), received, wide.type());
}

Arg RoundTrip::Centred(const Term& wide) const {
  const auto [rest, lengths, centre] = Centre(wide);
  return Uncentre(editor.backward(),
                  {Plain({editor.forward(), rest}), editor.Save(lengths), editor.Save(centre)},
                  wide.type().dtype);
}

Arg RoundTrip::ChannelCentred(const Term& wide, int axis, bool is_rectified) const {
  const auto [rest, means] = CentreChannels(wide, axis, is_rectified);
  return UncentreChannels(editor.backward(), {Plain({editor.forward(), rest}), editor.Save(means)},
                          wide.type().dtype, is_rectified);
}

Arg RoundTrip::KeepingSums(const Term& wide, int axis) const {
  const auto sums_of = [&](const Term& x) {
    return x.Call("sum.dim_IntList", Arg::List({axis}), true, DType::kFloat32);
  };
  const Term sums(editor.backward(), editor.Save(sums_of(wide)));
  const Term rounded(editor.backward(), Plain(wide));
  const Term factors = (sums / sums_of(rounded)).Call("nan_to_num", 1.0, 1.0, 1.0);
  return (rounded * factors).Cast(wide.type().dtype);
}

Arg RoundTrip::KeepingMeans(const Term& wide) const {
  const auto means_of = [](const Term& x) {
    return x.Transposed().Call("mean.dim", Arg::List({1}), true, DType::kFloat32);
  };
  const Term means(editor.backward(), editor.Save(means_of(wide)));
  const Term rounded(editor.backward(), Plain(wide));
  const Term shifts = (means - means_of(rounded)).Call("nan_to_num", 0.0, 0.0, 0.0);
  return (rounded + shifts.Transposed()).Cast(wide.type().dtype);
}

}  // namespace graphopt
