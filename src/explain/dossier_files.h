// A dossier as three files of an artifacts folder: docs/provenance.md.
#pragma once

#include "explain/dossier.h"
#include "explain/folder.h"

namespace graphopt {

void AddDossierFiles(const Dossier& dossier, Files& files);
// Throws Invalid, naming the file and the cause.
Dossier LoadDossier(const std::filesystem::path& folder);

}  // namespace graphopt
