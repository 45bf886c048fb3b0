#include "drawbar/safetensors.hpp"

#include "support/check.hpp"
#include "support/models.hpp"
#include "support/scratch.hpp"

namespace drawbar::test::safetensors_test {
namespace {

std::string with_header(const std::string& header, const std::string& data) {
  return std::string(1, static_cast<char>(header.size())) + std::string(7, '\0') + header + data;
}

TEST_CASE("safetensors files are read as the format lays them out") {
  const Scratch scratch;
  const SafetensorsFile file(scratch.write(
      "f",
      with_header(
          R"({"a": {"dtype": "BF16", "shape": [2], "data_offsets": [1, 5]}, "b": {"dtype": "U8", "shape": [], "data_offsets": [0, 1]}}  )",
          std::string("\x07\x80\x3F\x00\xC0", 5))));
  CHECK(file.read("a")[0].item<double>() == 1);
  CHECK(file.read("a")[1].item<double>() == -2);
  CHECK(file.read("b").item<int>() == 7);
}

TEST_CASE("a damaged safetensors file is refused by name") {
  const Scratch scratch;
  const auto refusal = [&](const std::string& bytes) {
    return message_of<InputError>([&] { const SafetensorsFile file(scratch.write("model.safetensors", bytes)); });
  };
  const std::string whole = safetensors_bytes({{"w", noise({4, 4}, 0)}});
  CHECK(refusal(whole.substr(0, whole.size() - 1)) == has("model.safetensors: the tensor \"w\" lies beyond the end"));
  CHECK(refusal(whole.substr(0, 20)) == has("it is cut short"));
  CHECK(refusal("") == has("is empty"));
  CHECK(refusal("version https://git-lfs") == has("it is no safetensors file"));
  CHECK(refusal(with_header(std::string(100, '['), "")) == has("nested too deeply"));
  CHECK(refusal(with_header(R"({"w": 1})", "")) == has("no valid shape"));
  CHECK(refusal(with_header(R"({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}})", "1234")) ==
        has("does not fit its bytes"));
  CHECK(refusal(with_header(R"({"w": {"dtype": "F32", "shape": [4611686018427387904], "data_offsets": [0, 0]}})",
                            "")) == has("impossible shape"));
}

}  // namespace
}  // namespace drawbar::test::safetensors_test
