// A tiny compiler that has graphopt optimize its programs: tiny ranker.tiny
#include <graphopt/check.h>

#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <sstream>

#include "tiny.h"

namespace {

using namespace graphopt::plugin;

// "input NAME SIZE...", "NAME = OP OPERAND..." or "return OPERAND...".
std::vector<Statement> Parse(std::istream& file) {
  std::vector<Statement> source;
  std::string text;
  for (int line = 1; std::getline(file, text); ++line) {
    Statement statement{line, text, "result", "", {}};
    std::istringstream words(text);
    if (!(words >> statement.op)) continue;
    if (statement.op == "input") {
      words >> statement.name;
    } else if (std::string equals; statement.op != "return") {
      statement.name = statement.op;
      words >> equals >> statement.op;
    }
    statement.operands.assign(std::istream_iterator<std::string>(words), {});
    source.push_back(statement);
  }
  return source;
}

void AddOwnOps(Registry& registry) {
  registry.AddOp("tiny::squash(Tensor x) -> Tensor")
      .DefinedAs([](Builder& builder, const Call& call) {
        const Value bound = builder.Emit("add", {builder.Emit("abs", {call["x"]}), 1});
        return builder.Emit("div", {call["x"], bound});
      })
      .TakesAnyStrides()
      .Batched([](Builder& builder, const Siblings& siblings) {
        return builder.Emit("tiny.squash", {siblings.Stacked("x")});
      });
}

void PrintResult(const std::vector<Statement>& source, const graphopt::Program& program,
                 const graphopt::Report& report) {
  std::map<std::string, int> lines;
  for (const Statement& statement : source) lines[statement.name] = statement.line;
  for (const graphopt::NodeDescription& node : program.Describe().nodes) {
    if (node.op != "call_function") continue;
    std::cout << node.name << " = " << node.target << "  from line";
    for (const std::string& name : node.sources) std::cout << ' ' << lines.at(name);
    std::cout << '\n';
  }
  for (const graphopt::Report::Remark& remark : report.remarks) {
    if (remark.pass == "normalize" || remark.pass == "simplify_layout") continue;
    std::cout << remark.location.file << ':' << remark.location.line << ": " << remark.pass
              << (remark.applied ? " applied [" : " declined [") << remark.code << "]\n";
  }
}

absl::Status Compile(const std::string& file, const std::vector<Statement>& source) {
  graphopt::Context context;
  absl::Status status = context.Extend("tiny", AddOwnOps);
  status.Update(context.AddPipeline("tiny", {"normalize", "cleanup", "batch", "cleanup"}));
  if (!status.ok()) return status;

  const graphopt::ProgramDescription description = Convert(file, source);
  absl::StatusOr<graphopt::Program> program = graphopt::Program::Build(description, context);
  if (!program.ok()) return program.status();
  const absl::StatusOr<graphopt::Report> report = RunPasses(*program, {{"passes", "tiny"}});
  if (!report.ok()) return report.status();
  PrintResult(source, *program, *report);

  const auto verdict = Check(*graphopt::Program::Build(description, context), *program);
  if (!verdict.ok()) return verdict.status();
  std::cout << verdict->compared << " compared, " << verdict->differences.size() << " differ\n";
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  std::ifstream file(argc == 2 ? argv[1] : "");
  const absl::Status status =
      file ? Compile(argv[1], Parse(file)) : absl::NotFoundError("usage: tiny EXISTING_FILE");
  if (!status.ok()) std::cerr << "error: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
