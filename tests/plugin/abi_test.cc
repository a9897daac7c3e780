// The C table's layout as each version of the ABI released it. These lists only ever grow.
#include "graphopt/plugin/abi.h"

#include <gmock/gmock.h>

#include <type_traits>

namespace {

using S = GraphoptSession*;
using Text = const char*;
using Texts = const char* const*;
using U32 = uint32_t;
using V = uint64_t;
using Callback = GraphoptCallback;

#define SLOT(index, member, ...)                                                                 \
  static_assert(std::is_same_v<decltype(GraphoptApi::member), std::add_pointer_t<__VA_ARGS__>>); \
  EXPECT_EQ(offsetof(GraphoptApi, member), (index) * sizeof(void*))

TEST(AbiTest, TheTableIsOnlyAppendedTo) {
  static_assert(std::is_same_v<decltype(GraphoptApi::version), U32>);
  EXPECT_EQ(offsetof(GraphoptApi, version), 0U);
  SLOT(1, has_failed, int(S));
  SLOT(2, fail, void(S, int, Text));
  SLOT(3, make_bool, V(S, int));
  SLOT(4, make_int, V(S, int64_t));
  SLOT(5, make_float, V(S, double));
  SLOT(6, make_text, V(S, int, Text));
  SLOT(7, make_list, V(S, const V*, size_t));
  SLOT(8, kind_of, int(S, V));
  SLOT(9, integer_of, int64_t(S, V));
  SLOT(10, number_of, double(S, V));
  SLOT(11, text_of, Text(S, V));
  SLOT(12, count_items, size_t(S, V));
  SLOT(13, item_of, V(S, V, size_t));
  SLOT(14, value_fact, V(S, V, int));
  SLOT(15, compute, V(S, int, V, V));
  SLOT(16, call_fact, V(S, U32, int));
  SLOT(17, argument_of, V(S, U32, Text));
  SLOT(18, is_call_of, int(S, U32, Text));
  SLOT(19, emit, V(S, Text, V, Texts, size_t));
  SLOT(20, add_op, U32(S, Text));
  SLOT(21, set_op_rule, void(S, U32, int, Callback));
  SLOT(22, set_op_trait, void(S, U32, int));
  SLOT(23, add_pass, U32(S, Text, Text, Callback));
  SLOT(24, set_pass_trait, void(S, U32, int, V));
  SLOT(25, add_option, void(S, U32, Text, V, Text, V));
  SLOT(26, add_result_type, void(S, Text, V, V, V, V));
  SLOT(27, set_returned, void(S, V));
  SLOT(28, count_siblings, int64_t(S));
  SLOT(29, siblings_share, int(S, Text));
  SLOT(30, join_siblings, V(S, Text, V));
  SLOT(31, read_tensor, void(S, V, double*, size_t));
  SLOT(32, write_tensor, void(S, V, const double*, size_t));
  SLOT(33, write_result, void(S, size_t, const double*, size_t));
  SLOT(34, option, V(S, Text));
  SLOT(35, list_calls, V(S));
  SLOT(36, sweep, void(S, Texts, const Callback*, size_t));
  SLOT(37, replace, void(S, V, V));
  SLOT(38, remove, void(S, U32));
  SLOT(39, why_unprofitable, Text(S));
  SLOT(40, set_outcome, void(S, int, Text, Text));

  // A plugin that uses a new slot must be refused by the releases that lack it.
  constexpr size_t kSlotsInVersion[] = {0, 41};
  ASSERT_LT(GRAPHOPT_ABI_VERSION, std::ssize(kSlotsInVersion));
  EXPECT_EQ(sizeof(GraphoptApi), kSlotsInVersion[GRAPHOPT_ABI_VERSION] * sizeof(void*));
}

TEST(AbiTest, TheOtherStructsKeepTheirFields) {
  constexpr size_t kWord = sizeof(void*);
  static_assert(
      std::is_same_v<decltype(Callback::run), void (*)(const GraphoptApi*, S, void*, U32)>);
  static_assert(std::is_same_v<decltype(Callback::release), void (*)(void*)>);
  EXPECT_THAT((std::vector{offsetof(Callback, run), offsetof(Callback, data),
                           offsetof(Callback, release), sizeof(Callback)}),
              testing::ElementsAre(0, kWord, 2 * kWord, 3 * kWord));
  EXPECT_THAT((std::vector{offsetof(GraphoptPlugin, abi_version), offsetof(GraphoptPlugin, name),
                           offsetof(GraphoptPlugin, define)}),
              testing::ElementsAre(0, kWord, 2 * kWord));
  EXPECT_STREQ(GRAPHOPT_PLUGIN_ENTRY, "graphopt_plugin");
}

TEST(AbiTest, EnumeratorsKeepTheirNumbers) {
  const std::vector<std::vector<int>> enums = {
      {GRAPHOPT_NONE, GRAPHOPT_BOOL, GRAPHOPT_INT, GRAPHOPT_FLOAT, GRAPHOPT_STRING, GRAPHOPT_DTYPE,
       GRAPHOPT_DEVICE, GRAPHOPT_LAYOUT, GRAPHOPT_MEMORY_FORMAT, GRAPHOPT_LIST,
       GRAPHOPT_SYMBOLIC_SIZE, GRAPHOPT_TENSOR, GRAPHOPT_OTHER},
      {GRAPHOPT_INVALID, GRAPHOPT_UNDECIDED, GRAPHOPT_FAULT},
      {GRAPHOPT_VALUE_DTYPE, GRAPHOPT_VALUE_SHAPE, GRAPHOPT_VALUE_STRIDES, GRAPHOPT_VALUE_DEVICE,
       GRAPHOPT_VALUE_REQUIRES_GRAD, GRAPHOPT_VALUE_IS_FLOATING, GRAPHOPT_VALUE_ESTIMATE,
       GRAPHOPT_VALUE_PRODUCER, GRAPHOPT_VALUE_USERS, GRAPHOPT_VALUE_IS_RETURNED,
       GRAPHOPT_VALUE_IS_WRITTEN},
      {GRAPHOPT_CALL_TARGET, GRAPHOPT_CALL_ARGUMENTS, GRAPHOPT_CALL_RESULTS, GRAPHOPT_CALL_IS_PURE,
       GRAPHOPT_CALL_PLACE},
      {GRAPHOPT_ADD, GRAPHOPT_SUBTRACT, GRAPHOPT_MULTIPLY, GRAPHOPT_FLOOR_DIVIDE,
       GRAPHOPT_SURELY_EQUAL, GRAPHOPT_SURELY_AT_MOST, GRAPHOPT_SURELY_UNEQUAL},
      {GRAPHOPT_TYPE_RULE, GRAPHOPT_KERNEL, GRAPHOPT_BATCH_RULE, GRAPHOPT_DEFINITION},
      {GRAPHOPT_OP_RANDOM, GRAPHOPT_OP_ORDERED, GRAPHOPT_OP_BARRIER, GRAPHOPT_OP_CHECKS_DATA,
       GRAPHOPT_OP_TAKES_ANY_STRIDES},
      {GRAPHOPT_PASS_BEFORE, GRAPHOPT_PASS_AFTER, GRAPHOPT_PASS_STAGE, GRAPHOPT_PASS_NUMERICS,
       GRAPHOPT_PASS_OPT_IN},
  };
  for (const std::vector<int>& enumerators : enums) {
    for (int i = 0; i < std::ssize(enumerators); ++i) EXPECT_EQ(enumerators[i], i);
  }
}

}  // namespace
