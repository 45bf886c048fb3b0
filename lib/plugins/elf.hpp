// Reads a plugin file's symbol table, so that a wrong file is refused before its code runs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace drawbar::plugins {

// Lists the symbols that a shared library exports, without loading it. Throws InputError if the file is no whole 64-bit
// ELF library.
std::vector<std::string> exported_symbols(const std::filesystem::path& file);

}  // namespace drawbar::plugins
