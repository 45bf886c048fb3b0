#include <boost/algorithm/string/replace.hpp>
#include <fstream>

#include "cli/commands.hpp"
#include "drawbar/error.hpp"
#include "drawbar/plugins.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"

namespace drawbar::cli {
namespace {

namespace fs = std::filesystem;
using util::quote;

constexpr const char* sdk_copy = "drawbar-sdk";

std::string cmake_project(const std::string& kind, const std::string& name, const fs::path& source) {
  const bool is_cuda = source.extension() == ".cu";
  return std::string("cmake_minimum_required(VERSION 3.18)\n") +
         (is_cuda ? "set(CMAKE_CUDA_ARCHITECTURES 80 90 CACHE STRING \"The GPUs to build "
                    "for\")\nstring(APPEND CMAKE_CUDA_FLAGS_INIT \" -std=c++20\")\n"
                  : "") +
         "project(" + kind + "_" + name + " LANGUAGES " + (is_cuda ? "CUDA" : "C") + ")\n\n" +
         "if(NOT CMAKE_BUILD_TYPE)\n  set(CMAKE_BUILD_TYPE Release)\nendif()\n\n" + "include(" + sdk_copy +
         "/cmake/DrawbarPlugin.cmake)\ndrawbar_add_plugin(" + kind + " " + name + " " + source.filename().string() +
         ")\n";
}

void write_file(const fs::path& file, const std::string& text) {
  if (!(std::ofstream(file) << text << std::flush))
    throw InputError(file.string() + ": cannot write it; choose another folder");
}

std::string for_shell(const fs::path& path) {
  const std::string text = path.string().starts_with('-') ? "./" + path.string() : path.string();
  const bool is_plain = std::ranges::all_of(text, [](unsigned char c) {
    return std::isalnum(c) != 0 || std::string_view("_-./").find(static_cast<char>(c)) != std::string_view::npos;
  });
  return is_plain ? text : "'" + boost::replace_all_copy(text, "'", R"('\'')") + "'";
}

std::string how_to_name(const std::string& kind, const std::string& name) {
  if (kind == "curriculum") return R"(with "schedule_type": )" + quote(name);
  if (kind == "layer") return "and make a drawbar::Layer(config, " + quote(name) + ")";
  return "with " + quote(kind) + R"(: {"type": )" + quote(name) + "}";
}

}  // namespace

int new_plugin(const std::string& kind, const std::string& name, const fs::path& folder, bool has_kernel) {
  const std::string file_name = plugin_file_name(kind, name);
  if (has_kernel && kind != "optimizer") throw InputError("--cuda is for an optimizer; leave it out");
  const std::string extension = has_kernel ? ".cu" : ".c";
  const fs::path sdk = util::shared_folder() / "sdk";
  const std::string example = util::read_file(sdk / "examples" / (kind + extension), "SDK's example", size_t{1} << 20U);
  const fs::path source = folder / (name + extension);
  for (const fs::path& target : {source, folder / "CMakeLists.txt", folder / sdk_copy}) {
    if (std::error_code absent; fs::exists(fs::symlink_status(target, absent))) {
      throw InputError(target.string() + " exists already; choose another folder, or remove it");
    }
  }
  if (std::error_code error; !fs::create_directories(folder / sdk_copy, error)) {
    throw InputError(folder.string() + ": cannot make this folder: " + error.message());
  }
  // The project gets its own copy of the SDK, so that it builds anywhere, and against a fixed version of the ABI.
  for (const char* part : {"include", "cmake"})
    fs::copy(sdk / part, folder / sdk_copy / part, fs::copy_options::recursive);
  write_file(source, boost::replace_all_copy(example, "\"example", "\"" + name));
  write_file(folder / "CMakeLists.txt", cmake_project(kind, name, source));

  const std::string build = for_shell(folder / "build");
  util::print("Wrote " + source.string() + ". Build and check it with:\n  cmake -S " + for_shell(folder) + " -B " +
              build + " && cmake --build " + build + "\n  drawbar conform " + for_shell(folder / "build" / file_name) +
              "\nThen add its build folder to \"plugin_paths\" in a config, " + how_to_name(kind, name) + ".");
  return 0;
}

}  // namespace drawbar::cli
