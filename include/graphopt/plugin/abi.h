// All that graphopt and a plugin know of each other, in C. Write plugins with graphopt/plugin.h.
//
// A later release only appends, to GraphoptApi, GraphoptPlugin and the enums, and counts the
// version up. No exception and no allocation crosses this boundary. Strings are UTF-8 and end with
// a zero; the host copies those that it is given, and those that it returns live as long as their
// session.
#ifndef GRAPHOPT_PLUGIN_ABI_H
#define GRAPHOPT_PLUGIN_ABI_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GRAPHOPT_ABI_VERSION 1

// One visit of the host to a plugin: to define it, to run a pass, or to run one of an op's rules.
typedef struct GraphoptSession GraphoptSession;
typedef struct GraphoptApi GraphoptApi;

// An argument, valid within its session. Zero is None.
typedef uint64_t GraphoptValue;
// In a pass, a call of the graph. In an op's rule, the call that the rule is asked about.
typedef uint32_t GraphoptCall;

typedef enum GraphoptKind {
  GRAPHOPT_NONE,
  GRAPHOPT_BOOL,
  GRAPHOPT_INT,
  GRAPHOPT_FLOAT,
  GRAPHOPT_STRING,
  GRAPHOPT_DTYPE,
  GRAPHOPT_DEVICE,
  GRAPHOPT_LAYOUT,
  GRAPHOPT_MEMORY_FORMAT,
  GRAPHOPT_LIST,
  GRAPHOPT_SYMBOLIC_SIZE,
  GRAPHOPT_TENSOR,
  GRAPHOPT_OTHER,  // It can be passed on, but not looked into. So can any kind of a later release.
} GraphoptKind;

typedef enum GraphoptFailure {
  GRAPHOPT_INVALID,    // PyTorch would raise.
  GRAPHOPT_UNDECIDED,  // The rule cannot tell.
  GRAPHOPT_FAULT,      // The plugin went wrong.
} GraphoptFailure;

typedef enum GraphoptValueFact {
  GRAPHOPT_VALUE_DTYPE,
  GRAPHOPT_VALUE_SHAPE,
  GRAPHOPT_VALUE_STRIDES,
  GRAPHOPT_VALUE_DEVICE,
  GRAPHOPT_VALUE_REQUIRES_GRAD,
  GRAPHOPT_VALUE_IS_FLOATING,
  GRAPHOPT_VALUE_ESTIMATE,  // Of a size, a float.
  // Only in a pass. A call is an int.
  GRAPHOPT_VALUE_PRODUCER,  // None for an input.
  GRAPHOPT_VALUE_USERS,
  GRAPHOPT_VALUE_IS_RETURNED,
  GRAPHOPT_VALUE_IS_WRITTEN,
} GraphoptValueFact;

typedef enum GraphoptCallFact {
  GRAPHOPT_CALL_TARGET,
  GRAPHOPT_CALL_ARGUMENTS,
  // Only in a pass.
  GRAPHOPT_CALL_RESULTS,
  GRAPHOPT_CALL_IS_PURE,
  GRAPHOPT_CALL_PLACE,
} GraphoptCallFact;

typedef enum GraphoptOperation {
  GRAPHOPT_ADD,
  GRAPHOPT_SUBTRACT,
  GRAPHOPT_MULTIPLY,
  GRAPHOPT_FLOOR_DIVIDE,
  GRAPHOPT_SURELY_EQUAL,  // The only one that takes more than sizes.
  GRAPHOPT_SURELY_AT_MOST,
  GRAPHOPT_SURELY_UNEQUAL,
} GraphoptOperation;

typedef enum GraphoptOpRule {
  GRAPHOPT_TYPE_RULE,
  GRAPHOPT_KERNEL,
  GRAPHOPT_BATCH_RULE,
  GRAPHOPT_DEFINITION,
} GraphoptOpRule;

typedef enum GraphoptOpTrait {
  GRAPHOPT_OP_RANDOM,
  GRAPHOPT_OP_ORDERED,
  GRAPHOPT_OP_BARRIER,
  GRAPHOPT_OP_CHECKS_DATA,
  GRAPHOPT_OP_TAKES_ANY_STRIDES,
} GraphoptOpTrait;

// Each takes a string, but the last.
typedef enum GraphoptPassTrait {
  GRAPHOPT_PASS_BEFORE,
  GRAPHOPT_PASS_AFTER,
  GRAPHOPT_PASS_STAGE,
  GRAPHOPT_PASS_NUMERICS,
  GRAPHOPT_PASS_OPT_IN,
} GraphoptPassTrait;

// `run` may be called on several threads at once. The host calls `release`, if there is one, when
// it has no more use for `data`.
typedef struct GraphoptCallback {
  void (*run)(const GraphoptApi* api, GraphoptSession* session, void* data, GraphoptCall call);
  void* data;
  void (*release)(void* data);
} GraphoptCallback;

// A function that fails returns zero, and from then on `has_failed` is true. The callback should
// then return; the host knows the cause. An `int` stands for the enum that its comment names.
struct GraphoptApi {
  uint32_t version;
  int (*has_failed)(GraphoptSession*);
  void (*fail)(GraphoptSession*, int /* Failure */, const char* message);

  // Values.
  GraphoptValue (*make_bool)(GraphoptSession*, int flag);
  GraphoptValue (*make_int)(GraphoptSession*, int64_t integer);
  GraphoptValue (*make_float)(GraphoptSession*, double number);
  GraphoptValue (*make_text)(GraphoptSession*, int /* Kind */, const char* text);
  GraphoptValue (*make_list)(GraphoptSession*, const GraphoptValue* items, size_t count);
  int /* Kind */ (*kind_of)(GraphoptSession*, GraphoptValue);
  int64_t (*integer_of)(GraphoptSession*, GraphoptValue);
  double (*number_of)(GraphoptSession*, GraphoptValue);
  const char* (*text_of)(GraphoptSession*, GraphoptValue);
  size_t (*count_items)(GraphoptSession*, GraphoptValue list);
  GraphoptValue (*item_of)(GraphoptSession*, GraphoptValue list, size_t index);
  GraphoptValue (*value_fact)(GraphoptSession*, GraphoptValue, int /* ValueFact */);
  GraphoptValue (*compute)(GraphoptSession*, int /* Operation */, GraphoptValue, GraphoptValue);

  // Calls. In `emit`, the last `keyword_count` arguments are passed by name.
  GraphoptValue (*call_fact)(GraphoptSession*, GraphoptCall, int /* CallFact */);
  GraphoptValue (*argument_of)(GraphoptSession*, GraphoptCall, const char* parameter);
  int (*is_call_of)(GraphoptSession*, GraphoptCall, const char* op);
  GraphoptValue (*emit)(GraphoptSession*, const char* op, GraphoptValue arguments,
                        const char* const* keywords, size_t keyword_count);

  // Defining. Ops and passes are numbered from zero.
  uint32_t (*add_op)(GraphoptSession*, const char* schema);
  void (*set_op_rule)(GraphoptSession*, uint32_t op, int /* OpRule */, GraphoptCallback);
  void (*set_op_trait)(GraphoptSession*, uint32_t op, int /* OpTrait */);
  uint32_t (*add_pass)(GraphoptSession*, const char* name, const char* summary, GraphoptCallback);
  void (*set_pass_trait)(GraphoptSession*, uint32_t pass, int /* PassTrait */, GraphoptValue);
  void (*add_option)(GraphoptSession*, uint32_t pass, const char* name, GraphoptValue fallback,
                     const char* help, GraphoptValue choices);

  // An op's rules. A type's strides and device that are None follow `like`, if that is not.
  void (*add_result_type)(GraphoptSession*, const char* dtype, GraphoptValue shape,
                          GraphoptValue like, GraphoptValue strides, GraphoptValue device);
  void (*set_returned)(GraphoptSession*, GraphoptValue results);
  int64_t (*count_siblings)(GraphoptSession*);
  int (*siblings_share)(GraphoptSession*, const char* parameter);
  // Stacks if `axis` is None.
  GraphoptValue (*join_siblings)(GraphoptSession*, const char* parameter, GraphoptValue axis);
  // Elements are in row-major order, and `count` is how many the tensor has.
  void (*read_tensor)(GraphoptSession*, GraphoptValue, double* elements, size_t count);
  void (*write_tensor)(GraphoptSession*, GraphoptValue, const double* elements, size_t count);
  void (*write_result)(GraphoptSession*, size_t index, const double* elements, size_t count);

  // A pass. `sweep` tries `rules[i]` on each call of `ops[i]`, or of any op if that is empty.
  GraphoptValue (*option)(GraphoptSession*, const char* name);
  GraphoptValue (*list_calls)(GraphoptSession*);
  void (*sweep)(GraphoptSession*, const char* const* ops, const GraphoptCallback* rules,
                size_t count);

  // A rule of a sweep.
  void (*replace)(GraphoptSession*, GraphoptValue old_value, GraphoptValue new_value);
  void (*remove)(GraphoptSession*, GraphoptCall);
  // Both estimates if the rewrite would not pay and cost matters, or else null.
  const char* (*why_unprofitable)(GraphoptSession*);
  void (*set_outcome)(GraphoptSession*, int applied, const char* code, const char* message);
};

typedef struct GraphoptPlugin {
  uint32_t abi_version;  // That it was built against.
  const char* name;
  GraphoptCallback define;
} GraphoptPlugin;

// What a plugin's library exports under this name.
#define GRAPHOPT_PLUGIN_ENTRY "graphopt_plugin"
typedef const GraphoptPlugin* (*GraphoptPluginEntry)(void);

#ifdef __cplusplus
}
#endif

#endif
