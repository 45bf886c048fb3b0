// Boost.DLL's library_info is not used, since it lists the static symbol table too, and trusts the sizes in the file.
#include "plugins/elf.hpp"

#include <elf.h>

#include <cstring>
#include <fstream>

#include "drawbar/error.hpp"

namespace drawbar::plugins {
namespace {

class ElfFile {
 public:
  explicit ElfFile(const std::filesystem::path& file) {
    std::error_code error;
    size_ = std::filesystem::file_size(file, error);
    if (!error) stream_.open(file, std::ios::binary);
    if (!stream_.is_open()) throw InputError("cannot read it: " + (error ? error.message() : std::strerror(errno)));
  }

  uint64_t size() const { return size_; }

  template <class T>
  std::vector<T> read(uint64_t offset, uint64_t count) {
    if (offset > size_ || count > (size_ - offset) / sizeof(T))
      throw InputError("it is cut short; build or copy it again");
    std::vector<T> items(count);
    stream_.seekg(static_cast<std::streamoff>(offset));
    stream_.read(reinterpret_cast<char*>(items.data()), static_cast<std::streamsize>(count * sizeof(T)));
    return items;
  }

 private:
  std::ifstream stream_;
  uint64_t size_ = 0;
};

}  // namespace

std::vector<std::string> exported_symbols(const std::filesystem::path& file) {
  ElfFile elf(file);
  const Elf64_Ehdr header = elf.size() >= sizeof(Elf64_Ehdr) ? elf.read<Elf64_Ehdr>(0, 1)[0] : Elf64_Ehdr{};
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
      header.e_type != ET_DYN) {
    throw InputError("it is no Drawbar plugin: it is not a 64-bit shared library");
  }
  std::vector<std::string> names;
  const auto sections = elf.read<Elf64_Shdr>(header.e_shoff, header.e_shnum);
  for (const Elf64_Shdr& section : sections) {
    if (section.sh_type != SHT_DYNSYM || section.sh_link >= sections.size()) continue;
    auto strings = elf.read<char>(sections[section.sh_link].sh_offset, sections[section.sh_link].sh_size);
    strings.push_back('\0');
    for (const Elf64_Sym& symbol : elf.read<Elf64_Sym>(section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
      const bool is_exported = symbol.st_shndx != SHN_UNDEF && ELF64_ST_BIND(symbol.st_info) != STB_LOCAL;
      if (is_exported && symbol.st_name < strings.size()) names.emplace_back(&strings[symbol.st_name]);
    }
  }
  return names;
}

}  // namespace drawbar::plugins
