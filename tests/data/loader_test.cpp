#include <ATen/ops/tensor.h>

#include <set>
#include <thread>

#include "data/permutation.hpp"
#include "support/check.hpp"
#include "support/models.hpp"

namespace drawbar::test::loader_test {
namespace {

using Numbers = std::vector<int64_t>;

struct Counting {
  size_t count;
  static int64_t get(size_t index) { return static_cast<int64_t>(index); }
  size_t size() const { return count; }
};

Numbers as_is(Numbers samples) { return samples; }

Engine engine_with_batch(int global, int accumulation = 1, const std::string& more = "") {
  Config config = Config::parse("optimizer: {type: 'Adam'}\n" + more);
  config.set("train_batch_size", std::to_string(global))
      .set("gradient_accumulation_steps", std::to_string(accumulation));
  return {make_parameters({{1}}), config};
}

// Returns the samples of one pass over the loader, from all ranks.
Numbers drawn(Engine& engine, size_t samples, const LoaderOptions& options) {
  Numbers all;
  for (const Numbers& batch : engine.loader(Counting{samples}, as_is, options)) {
    CHECK(std::ssize(batch) == engine.micro_batch_size());
    const at::Tensor gathered = engine.world().all_gather(at::tensor(batch, at::kLong));
    all.insert(all.end(), gathered.const_data_ptr<int64_t>(), gathered.const_data_ptr<int64_t>() + gathered.numel());
  }
  return all;
}

TEST_CASE("a permutation hits every value once, and each about equally often in each place") {
  for (const uint64_t size : {1U, 2U, 63U, 64U, 65U, 1000U}) {
    std::set<uint64_t> seen;
    for (uint64_t i = 0; i < size; ++i) seen.insert(data::Permutation(size, 1, 2)(i));
    CHECK(seen.size() == size);
    CHECK(*seen.rbegin() == size - 1);
  }
  std::array<int, 5> firsts{};
  for (uint64_t epoch = 0; epoch < 10000; ++epoch) ++firsts.at(data::Permutation(5, 0, epoch)(0));
  for (const int count : firsts) CHECK(std::abs(count - 2000) < 160);  // four standard deviations
}

TEST_CASE("without shuffling, a short last batch is filled from the next epoch, or dropped") {
  Engine filling = engine_with_batch(4);
  CHECK(drawn(filling, 6, {.shuffle = false}) == Numbers{0, 1, 2, 3, 4, 5, 0, 1});
  CHECK(drawn(filling, 6, {.shuffle = false}) == Numbers{2, 3, 4, 5});
  CHECK(drawn(filling, 3, {.shuffle = false}) == Numbers{0, 1, 2, 0});
  Engine dropping = engine_with_batch(4, 1, "dataloader_drop_last: true");
  CHECK(drawn(dropping, 6, {.shuffle = false, .epochs = 2}) == Numbers{0, 1, 2, 3, 0, 1, 2, 3});
  CHECK(message_of<InputError>([&] { drawn(dropping, 3, {}); }) == has("drops them all"));
  CHECK(message_of<InputError>([&] { drawn(filling, 0, {}); }) == has("the dataset is empty"));
}

TEST_CASE("each epoch has all samples in a new order, which depends on the seed and not on the ranks") {
  Engine alone = engine_with_batch(12);
  const Numbers first = drawn(alone, 48, {.seed = 5, .prefetch = 0});
  const Numbers second = drawn(alone, 48, {.seed = 5, .prefetch = 0});
  CHECK(std::set(first.begin(), first.end()).size() == 48);
  CHECK(std::ranges::is_permutation(first, second));
  CHECK(first != second);
  on_ranks(3, [&] {
    Engine engine = engine_with_batch(12, 2);
    CHECK(drawn(engine, 48, {.seed = 5}) == first);
    CHECK(drawn(engine, 48, {.seed = 6}) != second);
  });
}

TEST_CASE("after a loop breaks early, the batches that were only prefetched are not lost") {
  Engine engine = engine_with_batch(2);
  for (const Numbers& batch : engine.loader(Counting{8}, as_is, {.shuffle = false, .prefetch = 3})) {
    if (batch[0] == 2) break;
  }
  CHECK(drawn(engine, 8, {.shuffle = false}) == Numbers{4, 5, 6, 7});
}

TEST_CASE("two datasets of one size keep their own positions by name, and are not mixed up without one") {
  const auto nested = [](const std::string& inner_name) {
    Engine engine = engine_with_batch(2);
    Numbers outer;
    for (const Numbers& batch : engine.loader(Counting{6}, as_is, {.shuffle = false})) {
      outer.push_back(batch[0]);
      CHECK(drawn(engine, 6, {.name = inner_name}).size() >= 4);
    }
    return outer;
  };
  CHECK(nested("validation") == Numbers{0, 2, 4});
  CHECK(message_of<Error>([&] { nested(""); }) == has("give each loader its own name"));
}

TEST_CASE("prefetching runs on another thread, and its exceptions reach the loop") {
  Engine engine = engine_with_batch(2);
  const auto collate = [](const Numbers& samples) {
    if (samples[0] == 2) throw Error("sample 2 is damaged");
    return std::this_thread::get_id();
  };
  int batches = 0;
  CHECK(message_of<Error>([&] {
          for (const auto& thread : engine.loader(Counting{8}, collate, {.shuffle = false}))
            batches += thread != std::this_thread::get_id() ? 1 : 0;
        }) == "sample 2 is damaged");
  CHECK(batches == 1);
}

TEST_CASE("evaluation counts each sample once, even when a rank is left without any") {
  on_ranks(3, [] {
    Engine engine = engine_with_batch(6);
    const auto mean_square = [](const Numbers& batch) { return at::tensor(batch, at::kDouble).square().mean(); };
    CHECK(engine.evaluate(Counting{9}, mean_square, as_is) == near(204.0 / 9, 1e-12));
  });
}

}  // namespace
}  // namespace drawbar::test::loader_test
