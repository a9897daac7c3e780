// The ops and passes that a run may use, and adding a plugin's.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "graphopt/plugin/abi.h"
#include "pipeline/pipeline.h"

namespace graphopt {

// Modules point into its ops, and remarks into its passes, so once it is used it does not change.
struct Catalog {
  std::shared_ptr<const OpTable> ops;
  Registry registry;

  struct Plugin {
    std::string name;
    std::string description;  // "plugin 'acme' (libacme.so)"
    std::vector<std::string> schemas;
  };
  std::vector<Plugin> plugins;
};

// These throw Invalid, naming the plugin. `library` is empty for one that the host links itself.
Catalog WithPlugin(Catalog catalog, const GraphoptPlugin& plugin, const std::string& library = "");
Catalog WithLibrary(const Catalog& catalog, const std::filesystem::path& library);

}  // namespace graphopt
