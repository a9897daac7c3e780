// The table must know the vocabulary of real models.
#include <gmock/gmock.h>

#include <sstream>

#include "ops/op_table.h"

namespace graphopt {
namespace {

// What Dynamo, torch.export and AOTAutograd record for a sample of transformers, convolutional
// networks and ranking models. Methods start with a dot.
constexpr const char* kTargets = R"(
    .add_ .chunk .clamp_ .contiguous .cos .cumsum .expand .flatten .float .masked_fill_ .mean
    .new_ones .permute .pow .repeat .reshape .sin .split .sum .to .transpose .type_as .unbind
    .unsqueeze .view aten.__and__.Tensor aten._assert_tensor_metadata.default
    aten._embedding_bag.default aten._embedding_bag_backward.default aten._grouped_mm.default
    aten._scaled_dot_product_flash_attention_for_cpu.default
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    aten._unsafe_masked_index_put_accumulate.default aten.abs.default
    aten.adaptive_avg_pool2d.default aten.add.Tensor aten.add_.Tensor aten.addmm.default
    aten.alias.default aten.amax.default aten.any.dim aten.arange.default aten.arange.start_step
    aten.batch_norm.default aten.bitwise_and.Tensor aten.bmm.default aten.cat.default
    aten.chunk.default aten.clamp_.default aten.clamp_max.default aten.clone.default
    aten.contiguous.default aten.conv1d.default aten.conv2d.default aten.convolution.default
    aten.convolution_backward.default aten.copy.default aten.copy_.default aten.cos.default
    aten.cumsum.default aten.detach_.default aten.diff.default aten.div.Scalar aten.div.Tensor
    aten.div.Tensor_mode aten.div_.Tensor aten.dropout.default aten.embedding.default
    aten.embedding_bag.padding_idx aten.empty.memory_format aten.empty_like.default
    aten.eq.Scalar aten.eq.Tensor aten.erf.default aten.exp.default aten.expand.default
    aten.flatten.using_ints aten.floor_divide.default aten.full.default aten.full_like.default
    aten.gather.default aten.ge.Scalar aten.gelu.default aten.gt.Scalar aten.histc.default
    aten.index.Tensor aten.index_put.default aten.index_put_.default aten.isnan.default
    aten.layer_norm.default aten.le.Scalar aten.le.Tensor aten.lift_fresh_copy.default
    aten.linear.default aten.log.default aten.logical_not.default aten.lt.Scalar
    aten.masked_fill_.Scalar aten.matmul.default aten.max_pool2d.default aten.mean.dim
    aten.min.other aten.minimum.default aten.mm.default aten.mul.Scalar aten.mul.Tensor
    aten.nan_to_num.default aten.ne.Scalar aten.neg.default aten.new_empty_strided.default
    aten.new_ones.default aten.permute.default aten.pow.Tensor_Scalar aten.rand.default
    aten.relu.default aten.repeat.default aten.reshape.default aten.rsqrt.default
    aten.scalar_tensor.default aten.scaled_dot_product_attention.default aten.scatter.src
    aten.scatter_add.default aten.select.int aten.sigmoid.default aten.silu.default
    aten.sin.default aten.slice.Tensor aten.slice_scatter.default aten.softmax.int
    aten.sort.default aten.split.Tensor aten.squeeze.dim aten.squeeze.dims aten.stack.default
    aten.sub.Tensor aten.sum.dim_IntList aten.sym_numel.default aten.sym_size.int
    aten.sym_stride.int aten.tanh.default aten.to.device aten.to.dtype aten.to.dtype_layout
    aten.topk.default aten.transpose.int aten.type_as.default aten.unbind.int
    aten.unsqueeze.default aten.var_mean.correction aten.view.default aten.where.ScalarOther
    aten.where.self aten.zeros.default aten.zeros_like.default operator.add operator.and_
    operator.eq operator.floordiv operator.ge operator.getitem operator.gt operator.iadd
    operator.itruediv operator.le operator.lt operator.matmul operator.mul operator.ne
    operator.neg operator.setitem operator.sub operator.truediv
    prims._low_memory_max_pool_offsets_to_indices.default
    prims._low_memory_max_pool_with_offsets.default prims.convert_element_type.default
    prims.fma.default prims.iota.default torch.Size torch._C._log_api_usage_once
    torch._C._nn.gelu torch._C._nn.linear torch._C._nn.scaled_dot_product_attention
    torch._C._set_grad_enabled torch._grouped_mm torch.abs torch.addmm torch.arange torch.bmm
    torch.cat torch.conv1d torch.conv2d torch.cumsum torch.diff torch.empty_like torch.full_like
    torch.gather torch.histc torch.log torch.matmul torch.min torch.nan_to_num
    torch.nn.functional.adaptive_avg_pool2d torch.nn.functional.batch_norm
    torch.nn.functional.dropout torch.nn.functional.embedding torch.nn.functional.embedding_bag
    torch.nn.functional.layer_norm torch.nn.functional.max_pool2d torch.nn.functional.relu
    torch.nn.functional.silu torch.nn.functional.softmax torch.pow torch.relu torch.rsqrt
    torch.sigmoid torch.sort torch.stack torch.tanh torch.tensor torch.topk torch.where
    torch.zeros torch.zeros_like
)";

TEST(CensusTest, KnowsEveryTarget) {
  std::istringstream targets(kTargets);
  for (std::string target; targets >> target;) {
    const Syntax syntax = target.starts_with('.')
                              ? Syntax{.kind = NodeKind::kCallMethod, .target = target.substr(1)}
                              : Syntax{.target = target};
    EXPECT_TRUE(OpTable::BuiltIn().Knows(syntax)) << target;
  }
}

}  // namespace
}  // namespace graphopt
