#include <unistd.h>

#include "cli/commands.hpp"
#include "drawbar/util/files.hpp"
#include "drawbar/util/log.hpp"
#include "train/tokens.hpp"

namespace drawbar::cli {

int tokenize(const TokenizeRequest& request) {
  if (request.out.extension() != ".bin" || std::filesystem::exists(std::filesystem::symlink_status(request.out)))
    throw InputError(request.out.string() + ": give --out a new file whose name ends in .bin");
  if (access(std::filesystem::absolute(request.out).parent_path().c_str(), W_OK) != 0)
    throw InputError(request.out.string() + ": cannot write there; give --out a file in a folder that exists");
  const train::ModelSource model = train::find_model(request.model, std::nullopt);
  const train::Tokens tokens(request.data.value(), "--data", request, model);
  const size_t width = model.shape.vocabulary <= 65536 ? 2 : 4;
  util::NewFile file(request.out);
  std::vector<int64_t> block;
  for (size_t first = 0; first < tokens.size(); first += block.size()) {
    block.resize(std::min(tokens.size() - first, size_t{1} << 20U));
    tokens.read(first, block);
    std::string bytes;
    for (const int64_t& token : block) bytes.append(reinterpret_cast<const char*>(&token), width);
    file.write(bytes);
  }
  file.publish();
  util::print("wrote " + std::to_string(tokens.size()) + " uint" + std::to_string(8 * width) + " tokens to " +
              request.out.string());
  return 0;
}

}  // namespace drawbar::cli
