#include "plugin/catalog.h"

#include <dlfcn.h>

#include <algorithm>

#include "formats/file_guard.h"
#include "plugin/session.h"

namespace graphopt {
namespace {

void Define(const GraphoptPlugin& plugin, host::Additions& additions, Registry& registry) {
  host::Session session(additions.plugin);
  session.additions = &additions;
  session.Run(*host::Adopt(plugin.define));
  for (const Op* op : additions.ops) {
    if ((op->kernel || op->batch_rule) && !op->type_rule && !op->definition())
      Fail("{} needs a type rule or a definition, to be evaluated or batched", op->name);
  }
  additions.table.IndexSpellings();
  for (Pass& pass : additions.passes) registry.Add(std::move(pass));
}

}  // namespace

Catalog WithPlugin(Catalog catalog, const GraphoptPlugin& plugin, const std::string& library) {
  const std::string description =
      fmt::format("plugin '{}'{}", plugin.name, library.empty() ? "" : " (" + library + ")");
  if (plugin.abi_version > GRAPHOPT_ABI_VERSION) {
    Fail(
        "{} was built for version {} of the plugin ABI, but this graphopt has version {}; upgrade "
        "it",
        description, plugin.abi_version, GRAPHOPT_ABI_VERSION);
  }
  const auto duplicate = std::ranges::find(catalog.plugins, plugin.name, &Catalog::Plugin::name);
  if (duplicate != catalog.plugins.end())
    Fail("{}: duplicate name: {} is already loaded", description, duplicate->description);

  const std::shared_ptr<OpTable> ops = OpTable::Extending(catalog.ops);
  host::Additions additions{description, *ops};
  At([&] { return std::string_view(description); },
     [&] { Define(plugin, additions, catalog.registry); });
  catalog.ops = ops;
  catalog.plugins.push_back({plugin.name, description, std::move(additions.schemas)});
  return catalog;
}

Catalog WithLibrary(const Catalog& catalog, const std::filesystem::path& library) {
  FileGuard::Reads(library, "a plugin");
  // A bare name would be looked for among the system's libraries. It is never closed, since its
  // exceptions and thread-local objects may outlive any catalog.
  void* handle = dlopen((std::filesystem::current_path() / library).c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) Fail("cannot load the plugin {}: {}", library.string(), dlerror());
  const auto entry = reinterpret_cast<GraphoptPluginEntry>(dlsym(handle, GRAPHOPT_PLUGIN_ENTRY));
  const GraphoptPlugin* plugin = entry != nullptr ? entry() : nullptr;
  if (plugin == nullptr || plugin->name == nullptr) {
    Fail("{} is no graphopt plugin: it does not export {}, which GRAPHOPT_PLUGIN defines",
         library.string(), GRAPHOPT_PLUGIN_ENTRY);
  }
  return WithPlugin(catalog, *plugin, library.string());
}

}  // namespace graphopt
