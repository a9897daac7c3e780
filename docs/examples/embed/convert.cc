#include "tiny.h"

using graphopt::Argument;

graphopt::ProgramDescription Convert(const std::string& file,
                                     const std::vector<Statement>& source) {
  graphopt::ProgramDescription program;
  for (const Statement& statement : source) {
    graphopt::NodeDescription node{.name = statement.name,
                                   .location = {file, statement.line, statement.text}};
    std::vector<Argument> operands;
    for (const std::string& word : statement.operands) {
      operands.push_back(statement.op == "input" ? Argument::Size(word) : Argument::Node(word));
    }
    if (statement.op == "input") {
      node.op = "placeholder";
      node.types = {{.dtype = "float32", .shape = operands}};
    } else if (statement.op == "return") {
      node.op = "output";
      node.args = {Argument::List(operands)};
    } else if (statement.op == "concat") {
      node.target = "aten.cat";
      node.args = {Argument::List(operands), -1};
    } else {
      node.target = (statement.op == "squash" ? "tiny." : "aten.") + statement.op;
      node.args = operands;
    }
    program.nodes.push_back(node);
  }
  return program;
}
