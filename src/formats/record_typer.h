// Types the nodes of a file, from the ops' rules and from what the file states.
#pragma once

#include "analysis/typer.h"
#include "formats/record.h"

namespace graphopt {

class RecordTyper {
 public:
  RecordTyper(Typer& typer, Pool& pool, bool is_traced)
      : typer_(typer), pool_(pool), is_traced_(is_traced) {}

  Types StatedTypes(const NodeRecord& record);

  // Also binds `node` to its op. A traced call that the op's rule rejects stays unbound.
  Types TypeCall(const NodeRecord& record, const Types& operands, Node& node);

  // The inferred type, unless the file knows better.
  const Type* Reconcile(const StatedType& stated, const Type* inferred, Mode mode);

 private:
  Types TypeAsStated(const NodeRecord& record, Node& node);
  Types TypeByRule(const NodeRecord& record, const Types& operands, Node& node);

  Typer& typer_;
  Pool& pool_;
  bool is_traced_;
};

}  // namespace graphopt
