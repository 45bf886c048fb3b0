#include "distributed/agreement.hpp"

#include "distributed/launcher_link.hpp"
#include "drawbar/util/json.hpp"
#include "drawbar/util/log.hpp"
#include "tensor/messages.hpp"

namespace drawbar {

void util::refuse_differences(const ProcessGroup& group, const Json& own, const std::string& what) {
  const Json first = Json::parse(tensor::broadcast_text(group, own.dump(), what));
  if (own == first) return;
  std::string key = Json::diff(first, own)[0]["path"];
  const auto shown = [pointer = Json::json_pointer(key)](const Json& json) {
    return json.contains(pointer) ? show(json[pointer]) : "missing";
  };
  std::ranges::replace(key, '/', '.');
  throw InputError("the ranks' " + what + " differ: " + quote(key.substr(1)) + " is " + shown(own) + " on rank " +
                   std::to_string(group.rank()) + " and " + shown(first) + " on rank 0; give all ranks the same");
}

// Each rank's answer begins with a letter: 'f' for fine, 'b' for bad input, or 'e' for another error.
std::vector<std::string> distributed::run_and_gather(const ProcessGroup& group, const std::string& tag,
                                                     const std::function<std::string()>& work) {
  std::string own;
  try {
    own = "f" + work();
  } catch (...) {
    const Failure failure = describe_failure(std::current_exception());
    own = (failure.exit_status == util::exit_bad_input ? "b" : "e") + failure.message;
  }
  std::vector<std::string> answers = tensor::gather_texts(group, own, tag);
  for (std::string& answer : answers) {
    if (answer[0] == 'b') throw InputError(answer.substr(1));
    if (answer[0] == 'e') throw Error(answer.substr(1));
    answer.erase(0, 1);
  }
  return answers;
}

std::string distributed::run_on_first(const ProcessGroup& group, const std::string& tag,
                                      const std::function<std::string()>& work) {
  return run_and_gather(group, tag, [&] { return group.rank() == 0 ? work() : ""; })[0];
}

}  // namespace drawbar
