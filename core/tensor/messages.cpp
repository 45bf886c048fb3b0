#include "tensor/messages.hpp"

#include <ATen/ops/from_blob.h>

#include "config/document.hpp"
#include "drawbar/error.hpp"
#include "process/launcher_link.hpp"
#include "process/log.hpp"

namespace drawbar::tensor {
namespace {

at::Tensor bytes_of(std::string& text) { return at::from_blob(text.data(), {std::ssize(text)}, at::kByte); }

}  // namespace

int64_t largest_of(const ProcessGroup& group, int64_t number, const std::string& tag) {
  group.all_reduce(at::from_blob(&number, {}, at::kLong), Reduction::max, tag);
  return number;
}

std::string broadcast_text(const ProcessGroup& group, std::string text, const std::string& tag) {
  text.resize(static_cast<size_t>(largest_of(group, group.rank() == 0 ? std::ssize(text) : 0, tag)));
  group.broadcast(bytes_of(text), 0, tag);
  return text;
}

std::vector<std::string> gather_texts(const ProcessGroup& group, std::string text, const std::string& tag) {
  std::vector<std::string> texts;
  for (const at::Tensor& bytes : group.all_to_all(std::vector(static_cast<size_t>(group.size()), bytes_of(text)), tag))
    texts.emplace_back(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
  return texts;
}

void refuse_differences(const ProcessGroup& group, const config::Json& own, const std::string& what) {
  const config::Json first = config::Json::parse(broadcast_text(group, own.dump(), what));
  if (own == first) return;
  std::string key = config::Json::diff(first, own)[0]["path"];
  const auto shown = [pointer = config::Json::json_pointer(key)](const config::Json& json) {
    return json.contains(pointer) ? config::show(json[pointer]) : "missing";
  };
  std::ranges::replace(key, '/', '.');
  throw InputError("the ranks' " + what + " differ: " + process::quote(key.substr(1)) + " is " + shown(own) +
                   " on rank " + std::to_string(group.rank()) + " and " + shown(first) +
                   " on rank 0; give all ranks the same");
}

// Each answer begins with a letter: fine, bad input, or another failure.
std::vector<std::string> together(const ProcessGroup& group, const std::string& tag,
                                  const std::function<std::string()>& work) {
  std::string own;
  try {
    own = "f" + work();
  } catch (...) {
    const process::Failure failure = process::describe_failure(std::current_exception());
    own = (failure.exit_status == process::exit_bad_input ? "b" : "e") + failure.message;
  }
  std::vector<std::string> answers = gather_texts(group, own, tag);
  for (std::string& answer : answers) {
    if (answer[0] == 'b') throw InputError(answer.substr(1));
    if (answer[0] == 'e') throw Error(answer.substr(1));
    answer.erase(0, 1);
  }
  return answers;
}

}  // namespace drawbar::tensor
