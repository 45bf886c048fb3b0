// Compares an optimizer with reference values that its author supplies.
#include <numeric>

#include "config/hjson.hpp"
#include "config/reader.hpp"
#include "conformance/check.hpp"
#include "conformance/optimizer_rig.hpp"

namespace drawbar::conformance {
namespace {

struct Vectors {
  Json params;
  std::string name;
  std::vector<int64_t> shape;
  std::vector<float> weights;
  Values gradients;  // one list for each step
  Values expected;   // the weights after each step, or only after the last
  double tolerance = 0;
};

bool is_numbers(const Json& list) {
  return list.is_array() && !list.empty() && std::ranges::all_of(list, &Json::is_number);
}

// Reads one list of `count` numbers, or a list of such lists.
Values read_lists(config::Reader& reader, const std::string& key, size_t count) {
  const Json& given = reader.value(key);
  const Json lists = is_numbers(given) ? Json::array({given}) : given;
  const auto fits = [&](const Json& list) { return is_numbers(list) && list.size() == count; };
  if (lists.is_array() && !lists.empty() && std::ranges::all_of(lists, fits)) return lists;
  reader.error(key, "\"" + key + "\" must hold a list of " + std::to_string(count) +
                        " numbers, as many as \"weights\", for each step");
  return {};
}

std::vector<int64_t> read_shape(config::Reader& reader, size_t count) {
  const Json& given = reader.value("shape");
  if (given.is_null()) return {static_cast<int64_t>(count)};
  const bool is_sizes = is_numbers(given) && std::ranges::all_of(given, &Json::is_number_unsigned);
  const std::vector<double> sizes = is_sizes ? given.get<std::vector<double>>() : std::vector<double>{0};
  if (std::reduce(sizes.begin(), sizes.end(), 1.0, std::multiplies()) == static_cast<double>(count)) return given;
  reader.error("shape", "\"shape\" must be a list of sizes whose product is the " + std::to_string(count) + " weights");
  return {};
}

Vectors read_vectors(const std::filesystem::path& file) {
  const config::Document document = config::load_hjson(file, "vectors");
  config::Reader reader(document);
  if (!is_numbers(reader.value("weights"))) reader.error("weights", "\"weights\" must be a flat list of numbers");
  reader.diagnostics().report();

  Vectors vectors;
  vectors.weights = reader.value("weights").get<std::vector<float>>();
  vectors.name = reader.given<std::string>("name", nullptr).value_or("p0");
  vectors.shape = read_shape(reader, vectors.weights.size());
  vectors.gradients = read_lists(reader, "gradients", vectors.weights.size());
  vectors.expected = read_lists(reader, "expected", vectors.weights.size());
  vectors.tolerance = reader.given<double>("tolerance", "[0, inf)").value_or(1e-6);
  vectors.params = reader.value("params").is_null() ? Json::object() : reader.value("params");
  if (!vectors.params.is_object()) reader.error("params", "\"params\" must be a block of the optimizer's options");
  if (vectors.expected.size() > 1 && vectors.expected.size() != vectors.gradients.size()) {
    reader.error("expected", R"("expected" must have one list for each of "gradients", or only the last)");
  }
  reader.finish();
  reader.diagnostics().report(true);
  return vectors;
}

}  // namespace

Check vectors_check(const Subject& subject, const std::filesystem::path& vectors) {
  const auto run = [subject, given = read_vectors(vectors)] {
    OptimizerRig rig(subject.choice(given.params), {given.shape}, {}, Values{given.weights}, {given.name});
    const size_t unchecked = given.gradients.size() - given.expected.size();
    for (size_t step = 0; step < given.gradients.size(); ++step) {
      rig.load_gradients({given.gradients[step]});
      rig.step();
      if (step >= unchecked)
        expect_close(rig.masters(), {given.expected[step - unchecked]}, given.tolerance,
                     "in step " + std::to_string(step + 1));
    }
    return std::to_string(given.gradients.size()) + " steps";
  };
  return {"vectors", "it gives the file's reference values",
          "compare the formula and the file's params with those of your reference", run};
}

}  // namespace drawbar::conformance
