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
         ")\n\n# `pip install .` puts the plugin into the package that pyproject.toml names.\ninstall(TARGETS " + kind +
         "_" + name + " DESTINATION drawbar_" + name + ")\n";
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
  if (kind == "layer") return "by making a drawbar::Layer(config, " + quote(name) + ")";
  return "with " + quote(kind) + R"(: {"type": )" + quote(name) + "}";
}

// Turns "my_name" into "MyName".
std::string class_name_for(const std::string& name) {
  std::string joined;
  for (char previous = '_'; const char c : name) {
    if (c != '_') joined += previous == '_' ? static_cast<char>(std::toupper(static_cast<unsigned char>(c))) : c;
    previous = c;
  }
  const bool is_usable = std::isalpha(static_cast<unsigned char>(joined[0])) != 0 && joined != "None" &&
                         joined != "True" && joined != "False";
  return is_usable ? joined : "Optimizer" + joined;
}

std::string read_from_sdk(const fs::path& file) {
  return util::read_file(util::shared_folder() / "sdk" / file, "SDK's file", size_t{1} << 20U);
}

// Returns each file's name and text, the plugin's source first.
std::vector<std::pair<std::string, std::string>> project_files(const NewPluginRequest& request) {
  const std::string& name = request.name;
  const auto filled = [&](const char* file) {
    std::string text = read_from_sdk(fs::path("project") / file);
    for (const auto& [mark, value] :
         {std::pair{"@NAME@", name}, {"@KIND@", request.kind}, {"@CLASS@", class_name_for(name)}})
      boost::replace_all(text, mark, value);
    return text;
  };
  const std::pair test{"test_" + name + ".py", filled("test.py")};
  if (request.is_python) {
    const std::string example = read_from_sdk("examples/optimizer.py");
    return {{"drawbar_" + name + ".py", boost::replace_all_copy(example, "Example", class_name_for(name))},
            {"pyproject.toml", filled("python.toml")},
            test};
  }
  const std::string extension = request.is_cuda ? ".cu" : ".c";
  const std::string example = read_from_sdk(fs::path("examples") / (request.kind + extension));
  return {{name + extension, boost::replace_all_copy(example, "\"example", "\"" + name)},
          {"CMakeLists.txt", cmake_project(request.kind, name, name + extension)},
          {"pyproject.toml", filled("c.toml")},
          test};
}

std::string next_steps(const NewPluginRequest& request, const std::string& file_name) {
  const fs::path folder = request.folder;
  // pip would take a bare name for a package to download.
  std::string installed = "Install and check it with:\n  pip install " +
                          for_shell(folder.is_relative() ? "." / folder : folder) + "\n  drawbar conform " +
                          request.name + "\nThen use it " + how_to_name(request.kind, request.name) + ".";
  if (request.is_python) return installed;
  const std::string build = for_shell(folder / "build");
  return installed + " Without pip, add its build folder to \"plugin_paths\" in a config, after:\n  cmake -S " +
         for_shell(folder) + " -B " + build + " && cmake --build " + build + "\n  drawbar conform " +
         for_shell(folder / "build" / file_name);
}

}  // namespace

int new_plugin(const NewPluginRequest& request) {
  const std::string file_name = plugin_file_name(request.kind, request.name);
  if ((request.is_cuda || request.is_python) && request.kind != "optimizer")
    throw InputError(std::string(request.is_cuda ? "--cuda" : "--python") + " is for an optimizer; leave it out");
  const fs::path folder = request.folder;
  const auto files = project_files(request);
  const auto refuse_existing = [&](const fs::path& target) {
    if (std::error_code absent; fs::exists(fs::symlink_status(target, absent)))
      throw InputError(target.string() + " exists already; choose another folder, or remove it");
  };
  for (const auto& file : files) refuse_existing(folder / file.first);
  if (!request.is_python) refuse_existing(folder / sdk_copy);
  std::error_code error;
  fs::create_directories(request.is_python ? folder : folder / sdk_copy, error);
  if (error) throw InputError(folder.string() + ": cannot make this folder: " + error.message());
  // The project gets its own copy of the SDK, so that it builds anywhere, and against a fixed version of the ABI.
  for (const char* part : {"include", "cmake"}) {
    if (!request.is_python)
      fs::copy(util::shared_folder() / "sdk" / part, folder / sdk_copy / part, fs::copy_options::recursive);
  }
  for (const auto& [name, text] : files) write_file(folder / name, text);
  const auto is_same = [&](const fs::path& other) { return other.filename() == file_name; };
  if (std::ranges::any_of(plugin_files(), is_same))
    util::warn("there is a plugin " + quote(request.name) +
               " already, whose place this one takes once it is installed");
  util::print("Wrote " + (folder / files[0].first).string() + ". " + next_steps(request, file_name));
  return 0;
}

}  // namespace drawbar::cli
